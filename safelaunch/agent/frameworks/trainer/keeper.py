"""Takes, saves and puts back a Trainer's census at the right ones of its callbacks' events."""

from contextlib import AbstractContextManager, ExitStack
from typing import Any

from safelaunch.agent.features import Feature, all_or_none, best_effort, is_off
from safelaunch.agent.frameworks.trainer import released
from safelaunch.agent.frameworks.trainer.passes import Passes
from safelaunch.agent.frameworks.trainer.resume import Resume
from safelaunch.agent.frameworks.trainer.scope import Scopes
from safelaunch.agent.frameworks.trainer.state import BeforeStartUp, TrainingState
from safelaunch.agent.frameworks.trainer.state_resume import (
    StateResume,
    open_state_file,
    report_no_census,
)
from safelaunch.agent.frameworks.trainer.state_saves import StateSaver
from safelaunch.protocol.training import TrainPlan


class StateKeeper:
    """Make it before the Trainer wraps the model. It needs a step's events for the first only."""

    def __init__(
        self, trainer: Any, plan: TrainPlan, resume: Resume | None, stack: ExitStack
    ) -> None:
        self.passes: Passes | None = None
        self._trainer, self._plan, self._stack = trainer, plan, stack
        self._scopes = Scopes(trainer)
        self._before_start_up: BeforeStartUp | None = None
        self._state: TrainingState | None = None
        self._saver: StateSaver | None = None
        self._sampler = plan.sampler
        file = open_state_file(plan, stack)
        self._resume = StateResume(file, plan, resume, stack) if file and resume else None

    @property
    def saver(self) -> StateSaver | None:
        """None while there is no census, or the last one has yet to be put back."""
        return None if self._resume and not self._resume.is_restored else self._saver

    def _guard(self) -> AbstractContextManager[None]:
        """A rank that went on alone without its state would wind its data on differently."""
        return all_or_none(Feature.CENSUS) if self._resume else best_effort(Feature.CENSUS)

    def before(self, event: str) -> None:
        if event == "on_train_begin" and not is_off(Feature.CENSUS):
            with self._guard():
                self._before_start_up = BeforeStartUp(self._scopes)
        if event in ("on_step_begin", "on_train_end") and self._resume:
            self._resume.finish()
        if event == "on_step_begin" and self.passes:
            self.passes.step_begins()
        if event == "on_epoch_end" and self.passes:
            self.passes.epoch_ends()

    def after(self, event: str) -> None:
        if event == "on_train_begin" and (before := self._before_start_up):
            self._before_start_up = None
            with self._guard():
                self._state = state = TrainingState(self._trainer, before, self._stack)
                self.passes, self._saver = state.passes, StateSaver(state)
        if event == "on_epoch_begin" and self._sampler:
            loader = self._trainer.callback_handler.train_dataloader
            released.restore_sampler(loader, self._sampler, self._stack)
            self._sampler = {}
        if event == "on_epoch_begin" and self.passes:
            self.passes.epoch_begins()

    def restore(self) -> None:
        """After `on_train_begin`, on a resume from a checkpoint of this run's."""
        if self._resume and self._state:
            self._resume.begin(self._state)
        else:
            released.restore_callbacks(self._trainer, self._plan.callbacks)
            report_no_census(self._trainer)
