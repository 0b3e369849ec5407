"""The ways in which a launch ends: its last lines, its last record, and what it releases."""

import math
from collections.abc import Callable
from dataclasses import replace

from safelaunch.causes import Cause
from safelaunch.checkpoints.flush import FLUSHING
from safelaunch.checkpoints.linking import LINKING, Linker
from safelaunch.checkpoints.manager import CheckpointManager, own, shown_save
from safelaunch.checkpoints.policy.safety import size_bytes_of
from safelaunch.errors import best_effort
from safelaunch.failures.policy.advice import advice
from safelaunch.failures.policy.ending import Ending, ending_between_attempts, slurm_shortfall_bytes
from safelaunch.failures.policy.outcome import Outcome
from safelaunch.failures.policy.retry import Decision
from safelaunch.host.files import shown
from safelaunch.journal.file import Journal
from safelaunch.journal.policy import records
from safelaunch.journal.policy.identity import DELIBERATE_ENDINGS
from safelaunch.memory.containment import Containment
from safelaunch.multinode.one_node import Nodes
from safelaunch.protocol import Phase
from safelaunch.remedies.row import Adjustments
from safelaunch.settings import Settings
from safelaunch.sizes import format_size

_STOPS = (Cause.TERMINATED, Cause.TIME_LIMIT, Cause.INTERRUPTED)


class Closing:
    def __init__(
        self,
        settings: Settings,
        journal: Journal,
        manager: CheckpointManager,
        containment: Containment,
        nodes: Nodes,
        say: Callable[[str], None],
        report: Callable[[str], None],
    ) -> None:
        self._history = journal.history
        self._settings = settings
        self._journal = journal
        self._manager = manager
        self._containment = containment
        self._nodes = nodes
        self._say = say
        self._report = report

    def with_advice(
        self,
        ending: Ending,
        outcome: Outcome,
        decision: Decision,
        adjustments: Adjustments,
    ) -> Ending:
        cause = ending.cause
        if decision.retry or cause == Cause.SUCCESS or not ending.is_ours:
            return ending
        table, blamed = self._settings.remedy_table, outcome.diagnosis.blamed
        offers = table.offers(cause, outcome.phases, outcome.usage, adjustments)
        swap_hints = []
        if cause == Cause.OUT_OF_MEMORY:
            phase = blamed.phase if blamed else Phase.DATA
            swap_hints = self._containment.swap_advice(phase, outcome.usage)
        lines = advice(outcome, offers, swap_hints, self._history.leak)
        return replace(
            ending, advice=tuple(lines), shortfall_bytes=slurm_shortfall_bytes(cause, outcome)
        )

    def finish(self, outcome: Outcome, decision: Decision, ending: Ending) -> Ending:
        cause = ending.cause
        lines = []
        if cause == Cause.SUCCESS:
            self._manager.release_all(
                but=None
                if ending.is_clean
                else self._manager.keep_newest(only_an_emergency_save=True)
            )
            if self._history.attempts > 1:
                folder = outcome.model_folder
                where = f"; the final model is in {shown(folder)}" if folder else ""
                lines.append(f"finished in attempt {self._history.attempts}{where}")
        else:
            if decision.reason:
                lines.append(f"not retrying: {decision.reason}")
            lines += ending.advice
            is_continuable = cause not in (Cause.DIFFERENT_JOB, Cause.BAD_CHECKPOINT)
            if is_continuable and (latest := own(self._manager.latest_good())):
                how = "--resume" if cause in DELIBERATE_ENDINGS else "the same command"
                verb = "continues from" if self._journal.catch_up() else "may not know of"
                where = f", in {shown(latest[1])}" * latest[0].is_private
                lines.append(f"{how} {verb} {shown_save(*latest)}{where}")
                if cause == Cause.DISK_FULL and latest[0].is_safety:
                    size = format_size(size_bytes_of(latest[0]))
                    lines.append(f"that one takes {size} of the disk, in {shown(latest[1])}")
            linked = self._link(cause)
            lines += linked if is_continuable else []
            self._manager.release_spare_backups()
            self._flush()
        if (leak := self._history.leak) and not any(leak in line for line in lines):
            lines.append(f"host RAM did not stay level: {leak}")
        self._journal.append(records.LaunchEnded(cause, ending.advice))
        if lines and self._nodes.speaks:
            (self._report if cause == Cause.SUCCESS else self._say)("\n".join(lines))
        return ending

    def stop_between_attempts(self, stop_signal: int) -> Ending:
        ending = ending_between_attempts(stop_signal)
        self._nodes.leave(ending)
        self._link(ending.cause)
        self._manager.release_spare_backups()
        self._flush()
        self._journal.append(records.LaunchEnded(ending.cause))
        return ending

    def stop_reading(self, stop_signal: int) -> Ending:
        ending = self.stop_between_attempts(stop_signal)
        how = "--resume" if ending.cause in DELIBERATE_ENDINGS else "the same command"
        self._say(f"{ending.lines[0]} while the checkpoint was read: {how} goes on from there")
        return ending

    def _link(self, cause: str) -> list[str]:
        """Ahead of the flush, which may take longer than we are given."""
        with best_effort(LINKING, self._say):
            return Linker(self._journal, self._manager).link(cause, is_stop=cause in _STOPS)
        return []

    def _flush(self) -> None:
        with best_effort(FLUSHING, self._say):
            self._manager.flusher.finish()

    def give_up(self, ending: Ending) -> Ending:
        """Another node's ranks may still be writing, so the files wait for the next launch."""
        history, journal = self._history, self._journal
        if history.attempt_ended_s == math.inf:
            journal.append(
                records.AttemptEnded(ending.cause, history.adjustments, history.adjustments)
            )
        self._link(ending.cause)
        self._flush()
        journal.append(records.LaunchEnded(ending.cause))
        can_continue = (
            ending.cause in (Cause.NODE_LOST, Cause.TERMINATED, Cause.STOPPED)
            and not history.passive_reason
        )
        lines = [
            *ending.lines,
            *["the same command on every node continues the run"] * can_continue,
        ]
        if self._nodes.speaks or ending.cause == Cause.NODE_LOST:  # it may be node 0 that is
            self._report("\n".join(lines))
        return ending
