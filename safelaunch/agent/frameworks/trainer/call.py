"""One `Trainer.train()` call: ask how to start it, then report its steps and saves."""

import inspect
import os
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from safelaunch.agent import patches
from safelaunch.agent.data import samples
from safelaunch.agent.evaluation import settings as evaluation
from safelaunch.agent.evaluation.loop import note_earlier_shortage
from safelaunch.agent.features import (
    Feature,
    all_or_none,
    best_effort,
    is_off,
    say_going_on_without,
)
from safelaunch.agent.files import absolute, report_output_folder, tracker
from safelaunch.agent.frameworks.adapter import Adapter
from safelaunch.agent.frameworks.trainer import describe, released, resume
from safelaunch.agent.frameworks.trainer.keeper import StateKeeper
from safelaunch.agent.frameworks.trainer.resume import SAVE_ARGUMENTS, Resume, why_not_callable
from safelaunch.agent.hooks import patched
from safelaunch.agent.link import link
from safelaunch.agent.process import signals
from safelaunch.agent.state.redone import StepLog
from safelaunch.protocol import Phase, Proceed
from safelaunch.protocol.debug import suppress
from safelaunch.protocol.emergency import CanSave, EmergencyPlan
from safelaunch.protocol.memory import AskHeadroom, Headroom
from safelaunch.protocol.safety import AtSafetyPoint, EvaluationAhead
from safelaunch.protocol.training import (
    AboutToRotate,
    EndPlan,
    SaveEnded,
    TrainBegins,
    TrainEnded,
    TrainEnding,
    TrainPlan,
    TrainStarted,
    Trait,
    WhichData,
)

_MOST_STEPS_SKIPPED = 64  # in search of one from which a resume is exact
# After the first step these need the least work, which keeps a step cheap.
_OF_EACH_STEP = frozenset(
    ("on_step_begin", "on_substep_end", "on_pre_optimizer_step", "on_optimizer_step", "on_step_end")
)
_SAVING_BEFORE_EVALUATION = "saving before an evaluation"
_RESUME = "resume_from_checkpoint"
_asked_by_earlier_calls: list[object] = []


def _resolve(asked: object, output_folder: str) -> str | None:
    from transformers.trainer_utils import get_last_checkpoint

    if asked is True:
        with suppress(OSError):
            asked = get_last_checkpoint(output_folder)
    return absolute(asked) if isinstance(asked, str | os.PathLike) else None


class TrainerAdapter(Adapter):
    def __init__(self, trainer: Any, bound: inspect.BoundArguments) -> None:
        super().__init__()
        self._trainer = trainer
        self._bound = bound
        self._plan = TrainPlan()
        self._resume: Resume | None = None
        self._step_log: StepLog | None = None
        self._end_plan: EndPlan | None = None
        self._stack = ExitStack()  # undoes our patches when train() returns
        self._saves = 0
        self._saved_step: int | None = None
        self._in_epoch = self._in_step = False
        self._is_saving = self._saves_on_demand = False
        self._most_growth_bytes: int | None = None
        self._traits = [Trait.UNPROBED_DATA]
        self._is_emergency = self._is_private = False
        self._steps = self._last_step = self._steps_skipped = self._tokens = 0
        self._has_announced_evaluation = False

    @property
    def step(self) -> int:
        return int(self._trainer.state.global_step)

    def describe(self) -> dict[str, str]:
        description, self._traits = describe.describe(self._trainer)
        return description

    def dataset(self) -> Any:
        return self._trainer.train_dataset

    def data_request(self) -> tuple[WhichData, Callable[[], Any]]:
        request = WhichData(absolute(self._trainer.args.output_dir))
        return request, lambda: self._trainer.get_train_dataloader().dataset

    def fetched_dataset(self) -> Any:
        return getattr(self._trainer.callback_handler.train_dataloader, "dataset", None)

    def run(self, original: Callable[..., Any]) -> Any:
        with self.running():
            link.claim_rank()
            link.enter(Phase.SETUP)
            report_output_folder(self._trainer.args.output_dir)
            self.begin()
            return self._train(original)

    def _train(self, original: Callable[..., Any]) -> Any:
        trainer, plan = self._trainer, self._plan
        with self._stack as stack:
            for patch, wrapper, owner in (
                (patches.TRAINER_SAVE, self._save, trainer),
                (patches.TRAINER_EVENT, self._event, trainer.callback_handler),
                (patches.TRAINER_BETWEEN_STEPS, self._log_save_evaluate, trainer),
                (patches.TRAINER_ROTATE, self._rotate, trainer),
                (patches.TRAINER_SAVE_RANDOM, self._save_random_state, trainer),
                (patches.TRAINER_STEP, self._take_step, trainer),
            ):
                stack.enter_context(patched(patch, wrapper, on=owner))
            if plan.is_ours:
                self._resume = Resume(trainer, plan, stack)
            self._state = StateKeeper(trainer, plan, self._resume, stack)
            if plan.end_folder:
                resume.prepare_to_restore_end(trainer, plan, stack)
            output = original(*self._bound.args, **self._bound.kwargs)
        if plan.end_folder:
            released.restore_callbacks(trainer, plan.callbacks)
            return resume.restore_result(trainer, plan, plan.end_folder, output)
        with best_effort("a record of how train() ended"):
            self._report_end(output)
        return output

    def resume(self, description: dict[str, str], data_check: str) -> None:
        arguments = self._trainer.args
        asked = self._bound.arguments.get(_RESUME)
        # By identity: a path that the script looked up once, at its start, is stale on a retry.
        same = (call for call, value in enumerate(_asked_by_earlier_calls) if value is asked)
        may_be_stale = isinstance(asked, str | os.PathLike) and not os.path.islink(asked)
        request = TrainBegins(
            asked_checkpoint=_resolve(asked, arguments.output_dir),
            asked_as_call=next(same, None) if may_be_stale else None,
            output_folder=absolute(arguments.output_dir),
            description=description,
            traits=self._traits,
            cannot_resume=describe.why_not_resumable(arguments),
            data_check=data_check,
        )
        _asked_by_earlier_calls.append(asked)
        self._plan = link.ask(request, TrainPlan) or TrainPlan()
        if self._plan.ran_out_evaluating:
            note_earlier_shortage()
        if self._plan.overrides:
            self._bound.arguments[_RESUME] = self._plan.checkpoint
        link.enter(Phase.RESUME if self._bound.arguments.get(_RESUME) else Phase.SETUP)

    def _event(self, original: Callable[..., Any], event: str, /, *args: Any, **kwargs: Any) -> Any:
        is_routine = self._steps and event in _OF_EACH_STEP
        if not is_routine:
            if self._resume and self._resume.mutes(event):
                return self._trainer.control
            self._state.before(event)
        if event == "on_step_begin":
            self._in_step = True
        elif event == "on_step_end":
            self._end_step()
        elif event == "on_substep_end":
            link.beat()
        elif event in ("on_epoch_begin", "on_epoch_end"):
            self._in_epoch = event == "on_epoch_begin"
        elif event == "on_train_end":
            self._before_train_end()
        control = original(event, *args, **kwargs)
        if self._unsealed_keys:
            self._complete_save(is_by_a_callback=event != "on_save")
        if not is_routine:
            self._state.after(event)
            if event == "on_step_end" and (saver := self._state.saver):
                saver.after_first_step()
        if event != "on_train_begin":
            return control
        self._trainer.control = control
        self._after_train_begin()
        return self._trainer.control

    def _end_step(self) -> None:
        self._in_step = False
        self.step_ended()
        if self._step_log:
            self._step_log.step_ended(self.step)
        self._steps += 1
        if self._steps == 1:
            self.report_data()

    def _take_step(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not self._steps:
            with best_effort(_SAVING_BEFORE_EVALUATION):
                self._tokens = evaluation.tokens_in_a_row(*args, *kwargs.values())
        loss = original(*args, **kwargs)
        if self._step_log:
            passes = self._state.passes
            self._step_log.add(passes.take_checksum() if passes else None, loss)
        return loss

    def _can_save(self, feature: Feature) -> bool:
        if reason := why_not_callable(self._trainer, "_save_checkpoint", SAVE_ARGUMENTS):
            say_going_on_without(feature, reason)
        return not (reason or is_off(feature))

    def _after_train_begin(self) -> None:
        link.ask(TrainStarted(self.step), Proceed)
        with best_effort(Feature.FINGERPRINTS):
            samples.look_anew(self.fetched_dataset())
        can_save = not self._plan.takes_no_step and self._can_save(Feature.EMERGENCY_CHECKPOINTS)
        if can_save:
            self._last_step = self.step
            signals.intercept_save_signals()
            with best_effort("saving ahead of a kill"):
                model = self._trainer.model
                sizes = resume.state_bytes(model, 0), resume.state_bytes(model)
                link.tell(CanSave(self._trainer.state.max_steps, *sizes))
        link.enter(Phase.TRAIN, self.step)
        with best_effort(Feature.REDONE_STEPS):
            if self._plan.steps_file and not is_off(Feature.REDONE_STEPS):
                self._step_log = StepLog(self._plan, self.step, self._trainer.args.device)
                self._stack.callback(self._step_log.close)
        if self._plan.end_folder:
            resume.restore_end_state(self._trainer, self._plan.end_folder)
        if self._resume:
            self._saved_step = self.step
            self._state.restore()
            self._resume.after_train_begin(self._bound.arguments.get("ignore_keys_for_eval"))
        self._saves_on_demand = can_save  # not during the replay of an epoch's end

    def _log_save_evaluate(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """We stop after the step's own evaluation, and wait there to be ended.

        Stopping through `should_training_stop` would make the script publish a half-trained model.
        """
        result = original(*args, **kwargs)
        if self.can_save:
            has_checkpoint = self._saved_step == self.step
            is_new_step, self._last_step = self.step != self._last_step, self.step
            if has_checkpoint or (is_new_step and not self._skips_this_step()):
                self._steps_skipped = 0
                if not has_checkpoint:
                    self._announce_evaluation()
                self.between_steps(has_checkpoint)
        return result

    def _announce_evaluation(self) -> None:
        """A step ahead, so that a resume from a save here comes to the evaluation by itself."""
        trainer, is_first = self._trainer, not self._has_announced_evaluation
        is_in_doubt = is_first or self._plan.is_retry
        with best_effort(_SAVING_BEFORE_EVALUATION):
            if not (is_in_doubt and evaluation.evaluates_after_next_step(trainer)):
                return
            self._has_announced_evaluation = True
            need_bytes = headroom_bytes = 0
            with best_effort(_SAVING_BEFORE_EVALUATION):  # the other nodes wait for our word
                if is_first and (headroom := link.ask(AskHeadroom(), Headroom)):
                    headroom_bytes = headroom.free_bytes
                    need_bytes = evaluation.guess_need_bytes(trainer, self._tokens)
            link.ask(EvaluationAhead(self.step + 1, need_bytes, headroom_bytes), Proceed)

    def _skips_this_step(self) -> bool:
        self._steps_skipped += 1
        may_skip = self._steps_skipped <= _MOST_STEPS_SKIPPED
        return may_skip and describe.would_resume_differently(self._trainer)

    @property
    def can_save(self) -> bool:
        return self._saves_on_demand

    def save_and_stop(self, plan: EmergencyPlan) -> None:
        if plan.folder:
            self._most_growth_bytes = plan.most_growth_bytes
            with all_or_none(Feature.EMERGENCY_CHECKPOINTS):
                self._save_privately(plan.folder, is_emergency=True)
        self.offer_to_stop()

    def pass_safety_boundary(self, boundary: int, has_checkpoint: bool) -> None:
        trainer = self._trainer
        is_needless = has_checkpoint or trainer.control.should_training_stop
        can_save = not (is_needless or describe.would_resume_differently(trainer))
        doubt = describe.doubt_inside_an_epoch(trainer.args, self._state.saver is not None)
        self.save_and_go_on(
            AtSafetyPoint(boundary, self.step, can_save, doubt),
            lambda safety: self._save_privately(safety.folder, is_emergency=True),
        )

    def _save_privately(self, folder: str, is_emergency: bool = False) -> None:
        self._is_private, self._is_emergency = True, is_emergency
        try:
            resume.save_private_checkpoint(self._trainer, folder)
        finally:
            self._is_private = self._is_emergency = False
        self._complete_save()

    def _complete_save(self, is_by_a_callback: bool = False) -> None:
        if self.has_unsealed_save:
            with tracker.extending_save() as folder:
                if saver := self._state.saver:
                    saver.add_to_save(folder, is_by_a_callback)
            self.seal()

    def _save(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        trainer, step = self._trainer, self.step
        self._saves, result = self._saves + 1, None
        path = absolute(os.path.join(trainer.args.output_dir, f"checkpoint-{step}"))
        with self.saving(str(self._saves), path, self._is_private, self._is_emergency):
            self._is_saving = True
            try:
                result = original(*args, **kwargs)
            finally:
                self._is_saving = False
        if not (self.safety or getattr(trainer.args, "save_only_model", False)):
            self._saved_step = step
        return result

    def _save_random_state(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Each rank's last part of a checkpoint that can be resumed, and ahead of the rotation."""
        if self.safety:
            self.safety.undo_random_draws()
        result = original(*args, **kwargs)
        if self._is_saving and (saver := self._state.saver):
            folder = next(iter((*args, *kwargs.values())))
            # A safety checkpoint without its census must not take the place of one with it.
            with self.safety.noting_failure() if self.safety else best_effort(Feature.CENSUS):
                saver.save(folder, self._is_private, self._most_growth_bytes)
            if self.safety and not (self.safety.problem or saver.has_saved):
                self.safety.problem = "its place in the data is not known"
        return result

    def _rotate(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._trainer.args.save_total_limit:
            link.ask(AboutToRotate(str(self._saves)), Proceed)
        return original(*args, **kwargs)

    def save_report(self, key: str) -> SaveEnded:
        trainer = self._trainer
        state = trainer.state
        is_last = trainer.control.should_training_stop or state.global_step >= state.max_steps
        passes = self._state.passes
        is_inside_epoch = passes.is_inside() if passes else describe.is_mid_epoch(state)
        return SaveEnded(
            key=key,
            traits=describe.traits_of_this_step(trainer, is_inside_epoch)
            + [Trait.MID_STEP] * self._in_step,
            is_last=is_last,
            epoch_end_pending=self._in_epoch and (is_last or not is_inside_epoch),
        )

    def _before_train_end(self) -> None:
        trainer = self._trainer
        link.enter(Phase.FINAL)
        if self._plan.end_folder:
            return
        state_bytes = 0
        with best_effort(Feature.END_STATE):
            state_bytes = resume.state_bytes(trainer.model)
        has_checkpoint = self._saved_step == trainer.state.global_step
        can_save = bool(state_bytes) and not has_checkpoint and self._can_save(Feature.END_STATE)
        self._end_plan = link.ask(TrainEnding(can_save, state_bytes), EndPlan)
        if self._end_plan and self._end_plan.checkpoint_folder:
            # A rank that gave up by itself would leave the others in the save's collectives.
            guard = all_or_none if trainer.args.world_size > 1 else best_effort
            with guard(Feature.END_STATE):
                self._save_privately(self._end_plan.checkpoint_folder)
        if self._end_plan and (saver := self._state.saver):
            saver.save_end(self._end_plan.end_folder)

    def _report_end(self, output: Any) -> None:
        if self._end_plan is None:
            return
        trainer = self._trainer
        best = trainer.args.load_best_model_at_end and trainer.state.best_model_checkpoint
        report = TrainEnded(
            step=trainer.state.global_step,
            best_checkpoint=absolute(best) if best else None,
            result=resume.record_end(trainer, output, self._end_plan.end_folder),
        )
        link.ask(report, Proceed)
