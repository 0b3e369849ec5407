"""What follows a failed attempt: waiting for RAM that was taken, and asking policy what to do."""

import os
import time
from collections.abc import Callable

from safelaunch.causes import MEMORY_CAUSES, Cause
from safelaunch.checkpoints.manager import CheckpointManager, own
from safelaunch.checkpoints.outputs import Outputs
from safelaunch.checkpoints.policy.resume import obstacle_to_restart
from safelaunch.failures.policy.outcome import Outcome
from safelaunch.failures.policy.retry import (
    OUTAGE_CAUSES,
    RETRIED_CAUSES,
    Decision,
    Situation,
    bytes_to_wait_for,
    decide,
    may_be_retried,
)
from safelaunch.host.policy import LimitKind
from safelaunch.job.policy import ScriptHints
from safelaunch.journal.policy.history import History
from safelaunch.journal.policy.records import LOOP_CALL, Saved
from safelaunch.memory.budget import machine_budget
from safelaunch.remedies.row import Adjustments
from safelaunch.settings import DEFAULT_RETRIES, Settings
from safelaunch.sizes import format_size

_MEMORY_POLL_S = 0.5


class Retrier:
    def __init__(
        self,
        settings: Settings,
        hints: ScriptHints,
        history: History,
        manager: CheckpointManager,
        outputs: Outputs,
        loop_checkpoints: Callable[[], list[tuple[Saved, str]]],
        wait_for_stop: Callable[[float], int | None],
        say: Callable[[str], None],
    ) -> None:
        self.stop_signal: int | None = None  # one that came while we waited
        self._settings = settings
        self._hints = hints
        self._history = history
        self._manager = manager
        self._outputs = outputs
        self._loop_checkpoints = loop_checkpoints
        self._wait_for_stop = wait_for_stop
        self._say = say
        self._without_progress = 0
        self._retries = settings.retries

    def wait(self, seconds: float) -> int | None:
        self.stop_signal = self.stop_signal or self._wait_for_stop(seconds)
        return self.stop_signal

    @staticmethod
    def _bytes_to_wait_for(outcome: Outcome) -> int | None:
        if outcome.diagnosis.cause not in MEMORY_CAUSES:
            return None
        return bytes_to_wait_for(outcome.first_limit_bytes, outcome.limit.bytes, outcome.peak_bytes)

    def _memory_comes_back(self, outcome: Outcome) -> bool:
        if (wanted_bytes := self._bytes_to_wait_for(outcome)) is None:
            return False
        wait_s = self._settings.memory_wait
        taken = format_size(outcome.first_limit_bytes - outcome.limit.bytes)
        self._say(
            f"another program took {taken} of the job's RAM: waiting up to {wait_s:g} s "
            f"(--memory-wait) for {format_size(wanted_bytes)} to be free"
        )
        deadline_s = time.monotonic() + wait_s
        while machine_budget(os.environ).bytes < wanted_bytes:
            if time.monotonic() >= deadline_s:
                self._say("the RAM has not come back")
                return False
            if self.wait(_MEMORY_POLL_S):
                break
        return True

    def unloadable_save(self, outcome: Outcome) -> Saved | None:
        if outcome.diagnosis.cause != Cause.BAD_CHECKPOINT:
            return None
        ours = self._loop_checkpoints()
        found = ours[-1] if ours else self._manager.latest_good()
        return found[0] if found else None

    def _can_fall_back(self, outcome: Outcome) -> bool:
        """Once: when two in a row fail to load, the fault is hardly theirs."""
        history, bad = self._history, self.unloadable_save(outcome)
        if bad is None or any(serial > bad.serial for serial in history.unloadable):
            return False
        if bad.is_ours_of_a_loop:
            can_resume = self._hints.loop_can_resume or self._settings.checkpoint_dir
            return bool(can_resume and own(self._manager.newest_good(LOOP_CALL)))
        older = (save for save in history.candidates(bad.call) if save.serial < bad.serial)
        return any(map(self._manager.good_copy, older))

    def decide(
        self, outcome: Outcome, adjustments: Adjustments, has_progressed: bool, is_ours: bool = True
    ) -> Decision:
        """Not `is_ours` where the attempt failed on another node, which knows what would help."""
        cause, history = outcome.diagnosis.cause, self._history
        if not may_be_retried(cause, outcome.is_retry_wanted or not is_ours):
            return Decision(retry=False)  # which spares verifying the checkpoints
        self._without_progress = 0 if has_progressed else self._without_progress
        obstacle = obstacle_to_restart(
            history,
            self._hints,
            is_in_view=outcome.is_in_view,
            has_unrecorded_checkpoint=self._outputs.has_unrecorded_checkpoint(),
            has_good_checkpoint=self._manager.latest_good() is not None,
            has_checkpoint_dir=self._settings.checkpoint_dir is not None,
            retries_were_asked_for=self._retries is not None,
            is_before_first_safety_save=outcome.can_save_loop
            and cause in (*OUTAGE_CAUSES, Cause.HOOK_FAILED),
        )
        allowed = DEFAULT_RETRIES if self._retries is None else self._retries
        if not is_ours:
            self._without_progress += 1
            return Decision(obstacle is None, (), obstacle if cause in RETRIED_CAUSES else None)
        may_retry = not obstacle and self._without_progress < allowed
        situation = Situation(
            cause=cause,
            phases=outcome.phases,
            usage=outcome.usage,
            adjustments=adjustments,
            made_progress=has_progressed,
            retries_without_progress=self._without_progress,
            retries_allowed=allowed,
            obstacle=obstacle,
            table=self._settings.remedy_table,
            sign=outcome.diagnosis.sign,
            lasted_s=outcome.lasted_s,
            memory_came_back=may_retry and self._memory_comes_back(outcome),
            can_fall_back=self._can_fall_back(outcome),
            failed_feature=outcome.evidence.failed_feature,
            can_ask_for_memory=bool(self._settings.requeue_memory)
            and outcome.limit.kind is LimitKind.SLURM,
            is_retry_wanted=outcome.is_retry_wanted,
            follows_a_rescue=any(each.cause == Cause.RESCUED for each in history.endings[-1:]),
        )
        self._without_progress += 1
        return decide(situation)
