"""Puts what an attempt's watchers know into the values that policy decides from."""

import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from msgspec import Struct

from safelaunch.causes import Cause
from safelaunch.failures.hangs import crash_stack
from safelaunch.failures.oom_evidence import OomEvidence
from safelaunch.failures.policy import diagnosis as symptoms
from safelaunch.failures.policy.diagnosis import Diagnosis, Evidence, diagnose, was_killed
from safelaunch.failures.policy.hangs import frame_lines
from safelaunch.failures.policy.outcome import Outcome, Reported
from safelaunch.failures.policy.retry import is_retry_wanted
from safelaunch.host.files import nearest_existing
from safelaunch.host.policy import LimitKind, Space
from safelaunch.journal.policy.history import History
from safelaunch.memory import gauge
from safelaunch.memory.containment import Containment
from safelaunch.memory.gauge import Reading, Timeline
from safelaunch.protocol import Phase
from safelaunch.protocol.safety import SAFETY_FEATURE
from safelaunch.ranks.registry import RankRegistry
from safelaunch.ranks.tree import ProcessTree
from safelaunch.remedies.row import Usage

# A job that has shown no rank for this long may be training where the agent cannot see it.
_MOST_STARTUP_S = 600
_CAUSES_WITH_A_STACK = (Cause.CRASH, Cause.COLLECTIVE_TIMEOUT, Cause.DEVICE_FAULT)


class PostMortem(Struct, frozen=True):
    history: History
    containment: Containment
    tree: ProcessTree
    registry: RankRegistry
    oom_evidence: OomEvidence
    timeline: Timeline
    first: Reading
    runtime_folder: Path
    reported: Callable[[], Reported]
    retry_on: str | None

    def has_killed_rank(self, stop_signal: int | None, stop_reached_script: bool) -> bool:
        """Under `none`, the command may be a shell script that deals with that by itself."""
        if self.registry.launcher_is_the_job or self.history.passive_reason:
            return False
        if not any(map(was_killed, self.registry.failures())):
            return False
        cause = diagnose(self.evidence(1, None, stop_signal, stop_reached_script)).cause
        return cause in (Cause.OUT_OF_MEMORY, Cause.KILLED)

    def evidence(
        self,
        launcher_status: int,
        intervention: Diagnosis | None = None,
        stop_signal: int | None = None,
        stop_reached_script: bool = False,
    ) -> Evidence:
        oom_evidence, history, reported = self.oom_evidence, self.history, self.reported()
        oom_evidence.look_again()
        self.registry.statuses |= self.tree.statuses
        has_failed, failures = launcher_status != 0, self.registry.failures()
        failed_s = min((each.time_s for each in failures), default=time.monotonic())
        return Evidence(
            launcher_status=launcher_status,
            ended_s=time.monotonic(),
            failures=failures,
            other_statuses=self.registry.other_statuses(),
            stop_signal=stop_signal,
            stop_reached_script=stop_reached_script,
            oom_kills=oom_evidence.oom_kills,
            last_oom_kill_s=oom_evidence.last_oom_kill_s,
            counts_only_this_job=self.containment.oom_counter().counts_only_this_job,
            largest_rank=self.registry.as_failure(oom_evidence.largest_rank)
            if oom_evidence.largest_rank
            else None,
            host_is_the_limit=oom_evidence.tightest.limit.kind is LimitKind.HOST,
            oom_killer=oom_evidence.oom_killer() if has_failed else None,
            intervention=intervention,
            shared_memory=oom_evidence.shared_memory(),
            disk=self._fullest_disk() if has_failed else None,
            silence_s=self.registry.clock.silence_s,
            ended_silence_s=self.registry.clock.ended_silence_s(failed_s),
            collective_timeout_s=reported.usage.collective_timeout_s,
            collective_errors=dict(self.registry.collective_errors),
            failed_feature=reported.failed_feature,
            resumed_from_ours=any(
                not save.is_adopted and save.time_s < history.attempt_began_s
                for save in history.saves.values()
            ),
        )

    def _fullest_disk(self) -> Space | None:
        history = self.history
        folders = [*history.outputs, *(str(Path(each).parent) for each in history.unfinished)] or [
            str(Path.cwd())
        ]
        spaces = (gauge.space_of(str(nearest_existing(Path(each)))) for each in folders)
        return min(filter(None, spaces), key=lambda space: space.free_bytes, default=None)

    def _usage(self, diagnosis: Diagnosis) -> Usage:
        oom_evidence = self.oom_evidence
        asked_bytes = symptoms.bytes_asked_for(
            diagnosis.blamed.exception if diagnosis.blamed else None
        )
        wanted_bytes = max(
            oom_evidence.untouched_bytes, asked_bytes * (diagnosis.cause == Cause.OUT_OF_MEMORY)
        )
        return replace(
            self.reported().usage,
            swap=self.containment.swap_usage(),
            shortfall_bytes=max(0, wanted_bytes - oom_evidence.tightest.headroom_bytes),
            worker_bytes=oom_evidence.worker_bytes,
            queued_bytes=oom_evidence.queued_bytes(),
        )

    def _crash_stack(self, diagnosis: Diagnosis) -> tuple[str, ...]:
        blamed = diagnosis.blamed
        if diagnosis.cause not in _CAUSES_WITH_A_STACK or blamed is None or blamed.exception:
            return ()
        pids = (rank.pid for rank in self.registry.ranks() if rank.number == blamed.rank)
        stack = crash_stack(self.runtime_folder, next(pids, 0))
        return ("its stack, innermost call first:", *frame_lines(stack)) if stack else ()

    def outcome(self, diagnosis: Diagnosis, evidence: Evidence, refusal: str = "") -> Outcome:
        ranks, reported = self.registry.ranks(), self.reported()
        lasted_s = time.monotonic() - self.first.time_s
        if diagnosis.cause == Cause.DISK_FULL and reported.safety_takes_disk:
            evidence = replace(evidence, failed_feature=SAFETY_FEATURE)
        # Another node may fail before any process here has had time to report in.
        is_cut_off = diagnosis.cause == Cause.NODE_LOST and lasted_s < _MOST_STARTUP_S
        return Outcome(
            diagnosis=diagnosis,
            evidence=evidence,
            phases=frozenset(rank.phase for rank in ranks),
            is_in_view=is_cut_off or any(x.info or lasted_s < _MOST_STARTUP_S for x in ranks),
            shared_weights=reported.shared_weights,
            usage=self._usage(diagnosis),
            peak_bytes_by_phase=dict(self.timeline.peak_bytes_by_phase),
            limit=self.oom_evidence.tightest.limit,
            model_folder=reported.model_folder,
            refusal=refusal,
            first_limit_bytes=self.first.limit.bytes,
            lasted_s=lasted_s,
            has_stepped=any(rank.boundaries or rank.phase == Phase.TRAIN for rank in ranks),
            ignored_checkpoint=reported.ignored_checkpoint,
            saved_step=reported.saved_step,
            growth_bytes_per_step=reported.growth_bytes_per_step,
            is_retry_wanted=is_retry_wanted(diagnosis, self.retry_on, evidence.failed_feature),
            can_save_loop=reported.can_save_loop,
            advice_by_rank=reported.advice_by_rank,
            details=self._crash_stack(diagnosis),
            step_by_rank={rank.number: rank.step for rank in ranks},
        )

    def close(self) -> None:
        self.timeline.flush()
