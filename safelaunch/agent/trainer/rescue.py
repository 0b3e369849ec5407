"""Saving at the agreed step, after that step's own evaluation, and waiting there to be ended.

Stopping through `should_training_stop` would make the script publish a half-trained model.
"""

from collections.abc import Callable
from typing import Any

from safelaunch.agent import boundary, shield
from safelaunch.agent.hooks import stepping_aside
from safelaunch.agent.link import link
from safelaunch.agent.trainer import describe, ending
from safelaunch.protocol.rescue import AtTarget, CanSave, RescuePlan

_MOST_STEPS_SKIPPED = 64


class RescuePoints:
    def __init__(self, trainer: Any, save_to: Callable[[str], None]) -> None:
        self._trainer = trainer
        self._save_to = save_to
        self._step = trainer.state.global_step
        self._skipped = 0
        shield.put_up_gate()
        with stepping_aside("saving ahead of a kill"):
            sizes = ending.state_bytes(trainer.model, 0), ending.state_bytes(trainer.model)
            link.tell(CanSave(trainer.state.max_steps, *sizes))

    def _would_resume_differently(self) -> bool:
        control = self._trainer.control
        ends_epoch_early = control.should_epoch_stop and not control.should_training_stop
        return bool(ends_epoch_early or describe.is_mid_generation(self._trainer))

    def after_evaluation_and_save(self, has_checkpoint: bool) -> None:
        step = self._trainer.state.global_step
        is_new_step, self._step = step != self._step, step
        if not has_checkpoint:
            if not is_new_step:  # an epoch's end
                return
            if self._skipped < _MOST_STEPS_SKIPPED and self._would_resume_differently():
                self._skipped += 1
                return
        self._skipped = 0
        if boundary.pass_boundary() and (plan := link.ask(AtTarget(has_checkpoint), RescuePlan)):
            if plan.folder:
                self._save_to(plan.folder)
            boundary.offer_to_stop(step)
