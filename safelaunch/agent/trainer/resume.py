"""What the Trainer's own resume leaves out: the rest of an epoch's end, and stopping on time."""

import logging
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from safelaunch.agent.hooks import wrapped_for_now
from safelaunch.agent.trainer.internals import call_by_name, set_for_now
from safelaunch.protocol.training import TrainPlan


def _is_not_about_empty_data(record: logging.LogRecord) -> bool:
    return "a single sample in your epoch_iterator" not in str(record.msg)


def load_onto_plain_cpu(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """With several ranks on the CPU, older Trainers ask `torch.load` for `cpu:0`, and it fails."""
    if getattr(kwargs.get("map_location"), "type", None) == "cpu":
        kwargs["map_location"] = "cpu"
    return original(*args, **kwargs)


def _load_optimizer(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    import torch

    with wrapped_for_now(torch, "load", load_onto_plain_cpu):
        return original(*args, **kwargs)


class Resume:
    """Steers one `train()` call from a checkpoint of this run's until its first epoch begins."""

    def __init__(self, trainer: Any, plan: TrainPlan, call_stack: ExitStack) -> None:
        self._trainer = trainer
        self._plan = plan
        self._call_stack = call_stack
        self._until_next_event = call_stack.enter_context(ExitStack())
        self._random_state_folder = plan.checkpoint
        self.takes_no_step = False
        call_stack.enter_context(wrapped_for_now(trainer, "_load_rng_state", self._load_random))
        call_stack.enter_context(
            wrapped_for_now(trainer, "_load_optimizer_and_scheduler", _load_optimizer)
        )

    def _load_random(self, original: Callable[[Any], None], checkpoint: Any) -> None:
        original(self._random_state_folder if checkpoint == self._plan.checkpoint else checkpoint)

    def after_train_begin(self, ignore_keys_for_eval: Any) -> None:
        trainer = self._trainer
        control = trainer.control
        control.should_log = control.should_evaluate = control.should_save = False
        control.should_training_stop = self._plan.takes_no_step
        if self._plan.epoch_end_pending:
            self._replay_epoch_end(ignore_keys_for_eval)
        self.takes_no_step = trainer.control.should_training_stop
        # An undisturbed run evaluates "on start" once, and not at each resume.
        self._until_next_event.enter_context(set_for_now(trainer.args, eval_on_start=False))

    def _replay_epoch_end(self, ignore_keys_for_eval: Any) -> None:
        """The checkpoint was saved at an epoch's last step, before that epoch's evaluation."""
        import torch

        trainer = self._trainer
        trainer._load_rng_state(self._plan.checkpoint)
        handler = trainer.callback_handler
        trainer.control = handler.on_epoch_end(trainer.args, trainer.state, trainer.control)
        call_by_name(
            trainer,
            "_maybe_log_save_evaluate",
            tr_loss=torch.zeros((), device=trainer.args.device),
            grad_norm=None,
            model=trainer.model_wrapped,
            trial=None,
            epoch=max(0, round(trainer.state.epoch) - 1),
            ignore_keys_for_eval=ignore_keys_for_eval,
            start_time=time.time(),
        )
        # Evaluating draws random numbers, and the Trainer has yet to load its random state.
        folder = self._call_stack.enter_context(tempfile.TemporaryDirectory())
        trainer._save_rng_state(folder)
        self._random_state_folder = folder

    def mutes(self, event: str) -> bool:
        """Called at each event after `on_train_begin`. True: the callbacks must not see it."""
        if event in ("on_epoch_begin", "on_epoch_end", "on_train_end"):
            self._until_next_event.close()
        if not self.takes_no_step:
            return False
        if event == "on_step_begin":
            raise RuntimeError("safelaunch cannot keep this Trainer from training past its end")
        if event == "on_epoch_begin":
            self._empty_the_epoch()
        elif event == "on_train_end":
            self._trainer._load_rng_state(self._plan.checkpoint)
        return event in ("on_epoch_begin", "on_epoch_end")

    def _empty_the_epoch(self) -> None:
        """The Trainer looks at `should_training_stop` only after a step, so it gets no batch."""
        loader_class = type(self._trainer.callback_handler.train_dataloader)
        stack = self._until_next_event
        stack.enter_context(wrapped_for_now(loader_class, "__iter__", lambda *_: iter(())))
        logger = logging.getLogger("transformers.trainer")
        logger.addFilter(_is_not_about_empty_data)
        stack.callback(logger.removeFilter, _is_not_about_empty_data)
