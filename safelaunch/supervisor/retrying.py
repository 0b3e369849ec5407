"""What follows a failed attempt: waiting for RAM that was taken, and asking policy what to do."""

import os
import time

from safelaunch.host.budget import machine_budget
from safelaunch.policy.causes import MEMORY_CAUSES, Cause
from safelaunch.policy.outcome import Outcome
from safelaunch.policy.records import Saved
from safelaunch.policy.remedies.row import Adjustments
from safelaunch.policy.restart import obstacle_to_restart
from safelaunch.policy.retry import (
    RETRIED_CAUSES,
    Decision,
    Situation,
    bytes_to_wait_for,
    decide,
)
from safelaunch.policy.slurm import is_slurms
from safelaunch.settings import DEFAULT_RETRIES
from safelaunch.sizes import format_size
from safelaunch.supervisor.context import RunContext
from safelaunch.supervisor.signals import Signals

_MEMORY_POLL_S = 0.5


class Retrier:
    def __init__(self, run: RunContext, signals: Signals) -> None:
        self.stop_signal: int | None = None  # one that came while we waited
        self._run = run
        self._signals = signals
        self._without_progress = 0
        self._retries = run.settings.retries

    def wait(self, seconds: float) -> int | None:
        self.stop_signal = self.stop_signal or self._signals.wait_for_stop(seconds)
        return self.stop_signal

    @staticmethod
    def _bytes_to_wait_for(outcome: Outcome) -> int | None:
        if outcome.diagnosis.cause not in MEMORY_CAUSES:
            return None
        return bytes_to_wait_for(outcome.first_limit_bytes, outcome.limit.bytes, outcome.peak_bytes)

    def _memory_comes_back(self, outcome: Outcome) -> bool:
        if (wanted_bytes := self._bytes_to_wait_for(outcome)) is None:
            return False
        wait_s = self._run.settings.memory_wait
        taken = format_size(outcome.first_limit_bytes - outcome.limit.bytes)
        self._run.say(
            f"another program took {taken} of the job's RAM: waiting up to {wait_s:g} s "
            f"(--memory-wait) for {format_size(wanted_bytes)} to be free"
        )
        deadline_s = time.monotonic() + wait_s
        while machine_budget(os.environ).bytes < wanted_bytes:
            if time.monotonic() >= deadline_s:
                self._run.say("the RAM has not come back")
                return False
            if self.wait(_MEMORY_POLL_S):
                break
        return True

    def unloadable_save(self, outcome: Outcome) -> Saved | None:
        if outcome.diagnosis.cause != Cause.BAD_CHECKPOINT:
            return None
        found = self._run.vault.latest_good()
        return found[0] if found else None

    def _can_fall_back(self, outcome: Outcome) -> bool:
        """Once: when two in a row fail to load, the fault is hardly theirs."""
        history, bad = self._run.history, self.unloadable_save(outcome)
        if bad is None or any(serial > bad.serial for serial in history.unloadable):
            return False
        older = (save for save in history.candidates(bad.call) if save.serial < bad.serial)
        return any(map(self._run.vault.good_copy, older))

    def decide(
        self, outcome: Outcome, adjustments: Adjustments, has_progressed: bool, is_ours: bool = True
    ) -> Decision:
        """Not `is_ours` where the attempt failed on another node, which knows what would help."""
        if outcome.diagnosis.cause not in RETRIED_CAUSES:  # spares verifying the checkpoints
            return Decision(retry=False)
        run = self._run
        self._without_progress = 0 if has_progressed else self._without_progress
        obstacle = obstacle_to_restart(
            run.history,
            run.hints,
            is_in_view=outcome.is_in_view,
            has_unrecorded_checkpoint=run.outputs.has_unrecorded_checkpoint(),
            has_good_checkpoint=run.vault.latest_good() is not None,
            has_checkpoint_dir=run.settings.checkpoint_dir is not None,
            retries_were_asked_for=self._retries is not None,
        )
        allowed = DEFAULT_RETRIES if self._retries is None else self._retries
        if not is_ours:
            self._without_progress += 1
            return Decision(retry=obstacle is None, reason=obstacle)
        may_retry = not obstacle and self._without_progress < allowed
        situation = Situation(
            cause=outcome.diagnosis.cause,
            phases=outcome.phases,
            usage=outcome.usage,
            adjustments=adjustments,
            made_progress=has_progressed,
            retries_without_progress=self._without_progress,
            retries_allowed=allowed,
            obstacle=obstacle,
            table=run.settings.remedy_table,
            sign=outcome.diagnosis.sign,
            lasted_s=outcome.lasted_s,
            memory_came_back=may_retry and self._memory_comes_back(outcome),
            can_fall_back=self._can_fall_back(outcome),
            failed_feature=outcome.evidence.failed_feature,
            can_ask_for_memory=bool(run.settings.requeue_memory) and is_slurms(outcome.limit),
        )
        self._without_progress += 1
        return decide(situation)
