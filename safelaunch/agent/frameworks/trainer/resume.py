"""What the Trainer's own resume leaves out: an epoch's end, stopping on time, and the end state.

It calls private methods, whose signatures differ between versions and subclasses.
"""

import inspect
import json
import logging
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from safelaunch.agent import patches
from safelaunch.agent.hooks import patched
from safelaunch.agent.sharding.costs import checkpoint_bytes
from safelaunch.protocol.debug import log_swallowed
from safelaunch.protocol.training import TrainPlan

SAVE_ARGUMENTS = ("model", "trial")
EPOCH_END_ARGUMENTS = (
    "tr_loss",
    "grad_norm",
    "model",
    "trial",
    "epoch",
    "ignore_keys_for_eval",
    "start_time",
)
_STATE_FILE = "trainer_state.json"
_ADAM_BYTES_PER_WEIGHT = 8


def _required(method_name: str) -> list[str]:
    from transformers import Trainer

    parameters = list(inspect.signature(getattr(Trainer, method_name)).parameters.values())[1:]
    named = (
        each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    )
    return [each.name for each in named if each.default is each.empty]


def why_not_callable(trainer: Any, method_name: str, available: tuple[str, ...]) -> str | None:
    """Known beforehand, and alike on every rank, so that no collective is left half done."""
    required = _required(method_name)
    if unknown := [name for name in required if name not in available]:
        return f"this Trainer's {method_name} takes {', '.join(unknown)}, which we do not know"
    try:
        inspect.signature(getattr(trainer, method_name)).bind(*required)
    except TypeError as error:
        log_swallowed()
        return f"this Trainer's {method_name} takes other arguments ({error})"
    return None


def can_replay_epoch_end(trainer: Any) -> bool:
    return not why_not_callable(trainer, "_maybe_log_save_evaluate", EPOCH_END_ARGUMENTS)


def call_by_name(trainer: Any, method_name: str, **available: Any) -> Any:
    """Call a method with those of the arguments that the base Trainer's version of it takes."""
    return getattr(trainer, method_name)(*(available[name] for name in _required(method_name)))


@contextmanager
def set_for_now(owner: Any, **values: Any) -> Iterator[None]:
    """Attributes that this version lacks are left out."""
    before = {name: getattr(owner, name) for name in values if hasattr(owner, name)}
    for name in before:
        setattr(owner, name, values[name])
    try:
        yield
    finally:
        for name, value in before.items():
            setattr(owner, name, value)


def _is_not_about_empty_data(record: logging.LogRecord) -> bool:
    return "a single sample in your epoch_iterator" not in str(record.msg)


def load_onto_plain_cpu(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """With several ranks on the CPU, older Trainers ask `torch.load` for `cpu:0`, and it fails."""
    if getattr(kwargs.get("map_location"), "type", None) == "cpu":
        kwargs["map_location"] = "cpu"
    return original(*args, **kwargs)


def _load_optimizer(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with patched(patches.TRAINER_TORCH_LOAD, load_onto_plain_cpu):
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
        self._has_random_state = False
        # An undisturbed run evaluates "on start" once, and not at each resume.
        self._arguments_for_now = {"eval_on_start": False}
        call_stack.enter_context(patched(patches.TRAINER_LOAD_RANDOM, self._load_random, trainer))
        call_stack.enter_context(patched(patches.TRAINER_LOAD_OPTIMIZER, _load_optimizer, trainer))

    def _load_random(
        self, original: Callable[..., None], checkpoint: Any, *args: Any, **kwargs: Any
    ) -> None:
        is_planned = checkpoint == self._plan.checkpoint
        if not (is_planned and self._has_random_state):
            original(self._random_state_folder if is_planned else checkpoint, *args, **kwargs)

    def load_random_state(self) -> None:
        """Now, and not again: the Trainer loads it only after callbacks and fetches have drawn."""
        self._trainer._load_rng_state(self._plan.checkpoint)
        self._has_random_state = True

    def keep_from_winding_on(self) -> None:
        """Older Trainers go through the sampler once for each earlier epoch, before the first."""
        self._arguments_for_now["ignore_data_skip"] = True

    def after_train_begin(self, ignore_keys_for_eval: Any) -> None:
        trainer = self._trainer
        control = trainer.control
        control.should_log = control.should_evaluate = control.should_save = False
        control.should_training_stop = self._plan.takes_no_step
        if self._plan.epoch_end_pending and can_replay_epoch_end(trainer):
            self._replay_epoch_end(ignore_keys_for_eval)
        self.takes_no_step = trainer.control.should_training_stop
        # Not before the replay, whose `on_epoch_end` would undo it.
        self._until_next_event.enter_context(set_for_now(trainer.args, **self._arguments_for_now))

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
        stack.enter_context(patched(patches.TRAINER_BATCHES, lambda *_: iter(()), loader_class))
        logger = logging.getLogger("transformers.trainer")
        logger.addFilter(_is_not_about_empty_data)
        stack.callback(logger.removeFilter, _is_not_about_empty_data)


def state_bytes(model: Any, optimizer_bytes_per_weight: int = _ADAM_BYTES_PER_WEIGHT) -> int:
    """About what a checkpoint takes on disk."""
    saved = (x for x in model.parameters() if x.requires_grad or not hasattr(model, "peft_config"))
    return checkpoint_bytes(saved, model.modules(), optimizer_bytes_per_weight) or 1


def save_private_checkpoint(trainer: Any, folder: str) -> None:
    """A full checkpoint of our own, which rotates nothing and goes to no hub."""
    with (
        set_for_now(trainer.args, output_dir=folder, save_total_limit=None),
        set_for_now(trainer.args, save_only_model=False, push_to_hub=False),
        # With any other, the Trainer may take this folder for the best checkpoint.
        set_for_now(trainer.args, save_strategy=type(trainer.args.save_strategy)("no")),
    ):
        call_by_name(trainer, "_save_checkpoint", model=trainer.model_wrapped, trial=None)


def record_end(trainer: Any, output: Any, end_folder: str) -> dict[str, Any]:
    """Write what a checkpoint lacks of the moment when `train()` returns."""
    os.makedirs(end_folder, exist_ok=True)
    trainer._save_rng_state(end_folder)
    if trainer.args.local_process_index == 0:
        trainer.state.save_to_json(os.path.join(end_folder, _STATE_FILE))
    # As text, since a loss may be NaN, which the journal's JSON has no word for.
    return {"output": json.dumps(list(output)), "training_mode": trainer.model.training}


def prepare_to_restore_end(trainer: Any, plan: TrainPlan, stack: ExitStack) -> None:
    """Keep the Trainer's own ending from logging again, or deleting a later call's saves."""

    def load_best(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if plan.best_checkpoint:  # otherwise the checkpoint holds the best weights already
            with set_for_now(trainer.state, best_model_checkpoint=plan.best_checkpoint):
                original(*args, **kwargs)

    stack.enter_context(patched(patches.TRAINER_LOAD_BEST, load_best, on=trainer))
    stack.enter_context(patched(patches.TRAINER_LOG, lambda *_, **__: None, on=trainer))
    stack.enter_context(set_for_now(trainer.args, save_total_limit=None))


def restore_end_state(trainer: Any, end_folder: str) -> None:
    with open(os.path.join(end_folder, _STATE_FILE), encoding="utf-8") as file:
        for name, value in json.load(file).items():
            if not name.endswith("_process_zero"):
                setattr(trainer.state, name, value)


def restore_result(trainer: Any, plan: TrainPlan, end_folder: str, output: Any) -> Any:
    restore_end_state(trainer, end_folder)
    trainer._load_rng_state(end_folder)
    if trainer.model.training != plan.result["training_mode"]:
        trainer.model.train(plan.result["training_mode"])
    return type(output)(*json.loads(plan.result["output"]))
