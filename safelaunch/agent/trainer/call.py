"""One `Trainer.train()` call: ask how to start it, then report its steps and saves."""

import inspect
import os
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

from safelaunch.agent.hooks import all_or_none, stepping_aside, wrapped_for_now
from safelaunch.agent.link import link
from safelaunch.agent.outputs import absolute, report_output_folder
from safelaunch.agent.trainer import describe, ending
from safelaunch.agent.trainer.callbacks import CallbackStates
from safelaunch.agent.trainer.internals import rotation_of
from safelaunch.agent.trainer.rescue import RescuePoints
from safelaunch.agent.trainer.resume import Resume
from safelaunch.agent.trainer.sampler import SamplerState
from safelaunch.protocol import Phase, Proceed
from safelaunch.protocol.rescue import RESCUE_FEATURE
from safelaunch.protocol.training import (
    AboutToRotate,
    EndPlan,
    SaveBegins,
    SaveEnded,
    SaveSealed,
    TrainBegins,
    TrainEnded,
    TrainEnding,
    TrainPlan,
    Trait,
)

_RESUME = "resume_from_checkpoint"
_asked_by_earlier_calls: list[object] = []


def _resolve(asked: object, output_folder: str) -> str | None:
    from transformers.trainer_utils import get_last_checkpoint

    if asked is True:
        with suppress(OSError):
            asked = get_last_checkpoint(output_folder)
    return absolute(asked) if isinstance(asked, str | os.PathLike) else None


class TrainCall:
    def __init__(self, trainer: Any, bound: inspect.BoundArguments) -> None:
        self._trainer = trainer
        self._bound = bound
        self._plan = TrainPlan()
        self._resume: Resume | None = None
        self._callbacks: CallbackStates | None = None
        self._end_plan: EndPlan | None = None
        self._stack = ExitStack()  # undoes our patches when train() returns
        self._saves = 0
        self._saved_step: int | None = None
        self._in_epoch = self._in_step = self._is_unsealed = False
        self._sampler: SamplerState | None = None
        self._rescue_points: RescuePoints | None = None
        self._is_rescuing = False

    def run(self, original: Callable[..., Any]) -> Any:
        trainer = self._trainer
        plan = self._plan = self._ask_for_plan()
        if plan.overrides:
            self._bound.arguments[_RESUME] = plan.checkpoint
        link.enter(Phase.RESUME if self._bound.arguments.get(_RESUME) else Phase.SETUP)
        with self._stack as stack:
            stack.enter_context(wrapped_for_now(trainer, "_save_checkpoint", self._save))
            stack.enter_context(
                wrapped_for_now(trainer.callback_handler, "call_event", self._event)
            )
            stack.enter_context(
                wrapped_for_now(trainer, "_maybe_log_save_evaluate", self._between_steps)
            )
            owner, name = rotation_of(trainer)
            if owner:
                stack.enter_context(wrapped_for_now(owner, name, self._rotate))
            if plan.is_ours:
                self._resume = Resume(trainer, plan, stack)
            if plan.end_folder:
                ending.prepare_to_restore(trainer, plan, stack)
            output = original(*self._bound.args, **self._bound.kwargs)
        if plan.end_folder:
            self._restore_callbacks()
            return ending.restore_result(trainer, plan, plan.end_folder, output)
        with stepping_aside("a record of how train() ended"):
            self._report_end(output)
        return output

    def _ask_for_plan(self) -> TrainPlan:
        arguments = self._trainer.args
        link.claim_rank()
        link.enter(Phase.SETUP)
        report_output_folder(arguments.output_dir)
        description: dict[str, str] = {}
        traits = [Trait.UNPROBED_DATA]
        with stepping_aside("comparing this job with its earlier attempts"):
            description, traits = describe.describe(self._trainer)
        asked = self._bound.arguments.get(_RESUME)
        # By identity: a path that the script looked up once, at its start, is stale on a retry.
        same = (call for call, value in enumerate(_asked_by_earlier_calls) if value is asked)
        request = TrainBegins(
            asked_checkpoint=_resolve(asked, arguments.output_dir),
            asked_as_call=next(same, None) if isinstance(asked, str | os.PathLike) else None,
            output_folder=absolute(arguments.output_dir),
            description=description,
            traits=traits,
            cannot_resume=describe.why_not_resumable(arguments),
        )
        _asked_by_earlier_calls.append(asked)
        return link.ask(request, TrainPlan) or TrainPlan()

    def _event(self, original: Callable[..., Any], event: str, /, *args: Any, **kwargs: Any) -> Any:
        trainer = self._trainer
        if self._resume and self._resume.mutes(event):
            return trainer.control
        if event in ("on_step_begin", "on_step_end"):
            self._in_step = event == "on_step_begin"
        elif event in ("on_epoch_begin", "on_epoch_end"):
            self._in_epoch = event == "on_epoch_begin"
        if event == "on_step_end":
            link.enter(Phase.TRAIN, trainer.state.global_step)
        elif event == "on_train_end":
            self._before_train_end()
        elif event == "on_substep_end":
            link.beat()
        control = original(event, *args, **kwargs)
        if self._is_unsealed:  # after on_save, or after a callback that saved by itself
            self._seal()
        if event == "on_epoch_begin" and self._sampler:
            self._sampler.epoch_begins()
        elif event == "on_train_begin":
            trainer.control = control
            self._after_train_begin()
            return trainer.control
        return control

    def _after_train_begin(self) -> None:
        can_rescue = not (self._plan.takes_no_step or link.is_off(RESCUE_FEATURE))
        rescue_points = RescuePoints(self._trainer, self._save_rescue) if can_rescue else None
        link.enter(Phase.TRAIN, self._trainer.state.global_step)
        with stepping_aside("saving the callbacks' state"):
            self._callbacks = CallbackStates(self._trainer)
        with stepping_aside("saving the sampler's state"):
            self._sampler = SamplerState(self._trainer, self._plan.sampler, self._stack)
        if self._plan.end_folder:
            ending.restore_state(self._trainer, self._plan.end_folder)
        if self._resume:
            self._saved_step = self._trainer.state.global_step
            self._restore_callbacks()
            self._resume.after_train_begin(self._bound.arguments.get("ignore_keys_for_eval"))
        self._rescue_points = rescue_points  # not during the replay of an epoch's end

    def _between_steps(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        if self._rescue_points:
            has_checkpoint = self._saved_step == self._trainer.state.global_step
            self._rescue_points.after_evaluation_and_save(has_checkpoint)
        return result

    def _save_rescue(self, folder: str) -> None:
        self._is_rescuing = True
        with all_or_none(RESCUE_FEATURE):
            ending.save_private_checkpoint(self._trainer, folder)
        self._is_rescuing = False
        self._seal()

    def _restore_callbacks(self) -> None:
        if self._callbacks:
            self._callbacks.restore(self._plan.callbacks)

    def _callback_states(self) -> tuple[dict[str, Any], bool]:
        with stepping_aside("saving the callbacks' state"):
            if self._callbacks:
                return self._callbacks.capture()
        return {}, False

    def _save(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        trainer = self._trainer
        step = trainer.state.global_step
        self._saves += 1
        path = absolute(os.path.join(trainer.args.output_dir, f"checkpoint-{step}"))
        with link.during(Phase.SAVE):
            is_private = self._is_rescuing or self._end_plan is not None
            link.ask(
                SaveBegins(str(self._saves), path, step, is_private, self._is_rescuing), Proceed
            )
            result = original(*args, **kwargs)
            with stepping_aside("resuming from this save"):
                self._report_saved()
        if not getattr(trainer.args, "save_only_model", False):
            self._saved_step = step
        return result

    def _rotate(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._trainer.args.save_total_limit:
            link.ask(AboutToRotate(str(self._saves)), Proceed)
        return original(*args, **kwargs)

    def _report_saved(self) -> None:
        trainer = self._trainer
        state = trainer.state
        is_last = trainer.control.should_training_stop or state.global_step >= state.max_steps
        callbacks, is_whole = self._callback_states()
        traits = {
            Trait.CALLBACK_STATE: not is_whole,
            Trait.MODEL_CHANGED: self._callbacks and self._callbacks.model_has_changed(),
            Trait.OWN_SAMPLER: not (self._sampler and self._sampler.is_replayable),
            Trait.MID_STEP: self._in_step,
        }
        report = SaveEnded(
            key=str(self._saves),
            traits=describe.traits_of_this_step(trainer)
            + [name for name in traits if traits[name]],
            is_last=is_last,
            epoch_end_pending=self._in_epoch and (is_last or not describe.is_mid_epoch(state)),
            callbacks=callbacks,
            sampler=self._sampler.capture() if self._sampler else {},
        )
        link.ask(report, Proceed)
        self._is_unsealed = True

    def _seal(self) -> None:
        self._is_unsealed = False
        link.ask(SaveSealed(str(self._saves), callbacks=self._callback_states()[0]), Proceed)

    def _before_train_end(self) -> None:
        trainer = self._trainer
        link.enter(Phase.FINAL)
        if self._plan.end_folder:
            return
        with stepping_aside("a checkpoint of the end state"):
            has_checkpoint = self._saved_step == trainer.state.global_step
            request = TrainEnding(has_checkpoint, ending.state_bytes(trainer.model))
            self._end_plan = link.ask(request, EndPlan)
            if self._end_plan and self._end_plan.checkpoint_folder:
                ending.save_private_checkpoint(trainer, self._end_plan.checkpoint_folder)
                self._seal()

    def _report_end(self, output: Any) -> None:
        if self._end_plan is None:
            return
        trainer = self._trainer
        best = trainer.args.load_best_model_at_end and trainer.state.best_model_checkpoint
        report = TrainEnded(
            step=trainer.state.global_step,
            best_checkpoint=absolute(best) if best else None,
            result=ending.record(trainer, output, self._end_plan.end_folder),
            callbacks=self._callback_states()[0],
        )
        link.ask(report, Proceed)
