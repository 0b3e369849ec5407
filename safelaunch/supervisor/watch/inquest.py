"""Puts what an attempt's watchers know into the values that policy decides from."""

import time
from dataclasses import dataclass, replace
from pathlib import Path

from safelaunch.checkpoints.shelf import nearest_existing
from safelaunch.host import strain
from safelaunch.policy import symptoms
from safelaunch.policy.budget import HOST_SOURCE
from safelaunch.policy.causes import Cause
from safelaunch.policy.diagnose import Diagnosis, Evidence, Space
from safelaunch.policy.hangs import frame_lines
from safelaunch.policy.outcome import Outcome
from safelaunch.policy.remedies.row import Usage
from safelaunch.supervisor.context import RunContext
from safelaunch.supervisor.desks.routing import Desks
from safelaunch.supervisor.machinery import Machinery
from safelaunch.supervisor.roster import Roster
from safelaunch.supervisor.stopping import Stopper
from safelaunch.supervisor.watch.hangs import written_stack
from safelaunch.supervisor.watch.monitor import Monitor

# A job that has shown no rank for this long may be training where the agent cannot see it.
_MOST_STARTUP_S = 600


@dataclass(frozen=True)
class Inquest:
    run: RunContext
    machinery: Machinery
    roster: Roster
    desks: Desks
    monitor: Monitor
    stopper: Stopper

    def evidence(self, launcher_status: int, intervention: Diagnosis | None = None) -> Evidence:
        witness, history = self.monitor.witness, self.run.history
        witness.look_again()
        self.roster.statuses |= self.machinery.tree.statuses
        has_failed = launcher_status != 0
        return Evidence(
            launcher_status=launcher_status,
            ended_s=time.monotonic(),
            failures=self.roster.failures(),
            other_statuses=self.roster.other_statuses(),
            stop_signal=self.stopper.signal,
            stop_reached_script=self.stopper.has_reached_script,
            oom_kills=witness.oom_kills,
            last_oom_kill_s=witness.last_oom_kill_s,
            counts_only_this_job=self.machinery.containment.oom_counter().counts_only_this_job,
            largest_rank=self.roster.as_failure(witness.largest_rank)
            if witness.largest_rank
            else None,
            host_is_the_limit=witness.tightest.limit.source == HOST_SOURCE,
            oom_killer=witness.oom_killer() if has_failed else None,
            intervention=intervention,
            shared_memory=witness.shared_memory(),
            disk=self._fullest_disk() if has_failed else None,
            silence_s=self.monitor.pulse.silence_s,
            collective_timeout_s=self.desks.uses.usage().collective_timeout_s,
            failed_feature=self.desks.uses.failed_feature,
            resumed_from_ours=any(
                not save.is_adopted and save.time_s < history.attempt_began_s
                for save in history.saves.values()
            ),
        )

    def _fullest_disk(self) -> Space | None:
        history = self.run.history
        folders = [*history.outputs, *(str(Path(each).parent) for each in history.unfinished)] or [
            str(Path.cwd())
        ]
        spaces = (strain.space_of(str(nearest_existing(Path(each)))) for each in folders)
        return min(filter(None, spaces), key=lambda space: space.free_bytes, default=None)

    def _usage(self, diagnosis: Diagnosis) -> Usage:
        witness = self.monitor.witness
        asked_bytes = symptoms.bytes_asked_for(
            diagnosis.blamed.exception if diagnosis.blamed else None
        )
        wanted_bytes = max(
            witness.untouched_bytes, asked_bytes * (diagnosis.cause == Cause.OUT_OF_MEMORY)
        )
        return replace(
            self.desks.usage(),
            swap=self.machinery.containment.swap_usage(),
            shortfall_bytes=max(0, wanted_bytes - witness.tightest.headroom_bytes),
            worker_bytes=witness.worker_bytes,
            queued_bytes=witness.queued_bytes(),
        )

    def _crash_stack(self, diagnosis: Diagnosis) -> tuple[str, ...]:
        blamed = diagnosis.blamed
        if diagnosis.cause != Cause.CRASH or blamed is None or blamed.exception:
            return ()
        pids = (rank.pid for rank in self.roster.ranks() if rank.number == blamed.rank)
        stack = written_stack(self.machinery.runtime.folder, next(pids, 0))
        return ("its stack, innermost call first:", *frame_lines(stack)) if stack else ()

    def outcome(self, diagnosis: Diagnosis, evidence: Evidence, refusal: str = "") -> Outcome:
        ranks, monitor = self.roster.ranks(), self.monitor
        lasted_s = time.monotonic() - monitor.first.time_s
        # Another node may fail before any process here has had time to report in.
        is_cut_off = diagnosis.cause == Cause.NODE_LOST and lasted_s < _MOST_STARTUP_S
        return Outcome(
            diagnosis=diagnosis,
            evidence=evidence,
            phases=frozenset(rank.phase for rank in ranks),
            is_in_view=is_cut_off or any(x.info or lasted_s < _MOST_STARTUP_S for x in ranks),
            shared_weights=self.desks.loads.has_shared,
            usage=self._usage(diagnosis),
            peak_bytes_by_phase=dict(monitor.timeline.peak_bytes_by_phase),
            limit=monitor.witness.tightest.limit,
            model_folder=self.desks.notes.model_folder,
            refusal=refusal,
            first_limit_bytes=monitor.first.limit.bytes,
            lasted_s=lasted_s,
            saved_step=self.desks.rescue.saved_step,
            growth_bytes_per_step=monitor.watchdog.growth_bytes_per_step,
            details=self._crash_stack(diagnosis),
            step_by_rank={rank.number: rank.step for rank in ranks},
        )
