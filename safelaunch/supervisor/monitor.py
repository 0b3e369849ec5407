"""Finds reasons to end an attempt: in its memory, in a hang, on Slurm's clock, on another node."""

import signal
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from safelaunch.causes import Cause, Failure, Sign
from safelaunch.checkpoints.handlers.emergency import EmergencySave
from safelaunch.checkpoints.handlers.safety import SafetySaves
from safelaunch.checkpoints.policy.calls import growth_allowance_bytes
from safelaunch.failures.hangs import HangWatch
from safelaunch.failures.oom_evidence import OomEvidence
from safelaunch.failures.policy.diagnosis import Diagnosis
from safelaunch.failures.policy.retry import may_stop_early
from safelaunch.host import processes
from safelaunch.memory.containment import Containment
from safelaunch.memory.gauge import Gauge, Timeline
from safelaunch.memory.leaks import LeakFinder
from safelaunch.memory.policy.watchdog import must_save
from safelaunch.memory.watchdog import Watchdog
from safelaunch.multinode.one_node import Nodes
from safelaunch.protocol import Phase
from safelaunch.ranks.registry import RankRegistry
from safelaunch.ranks.tree import ProcessTree
from safelaunch.remedies.row import Adjustments
from safelaunch.supervisor.policy import Finding, Stop

if TYPE_CHECKING:
    from safelaunch.slurm.time_limit import TimeLimit

_CHILD_REMEMBERED_S = 1


@dataclass
class MemoryMonitor:
    registry: RankRegistry
    tree: ProcessTree
    containment: Containment
    gauge: Gauge
    watchdog: Watchdog
    oom_evidence: OomEvidence
    timeline: Timeline
    emergency_save: EmergencySave
    adjustments: Adjustments
    is_watchdog_on: bool
    shared_memory_bytes: Callable[[], int]
    engine_spike_bytes: Callable[[], int]
    has_second_chance: Callable[[], bool]
    sign: str | None = None  # by which it has asked to end the attempt
    _look_for_child_at_s: float = 0.0
    _is_child_largest: bool = False

    def tick(self, now_s: float, stop: Stop) -> Iterator[Finding]:
        ranks = self.registry.ranks()
        is_training = {rank.phase for rank in ranks} == {Phase.TRAIN}
        pids = [rank.pid for rank in ranks]
        reading = self.gauge.read(now_s, pids, self.shared_memory_bytes(), is_training=is_training)
        self.watchdog.observe(reading, ranks)
        is_over_cap = reading.headroom_bytes < min(0, reading.kernel_headroom_bytes)
        sign = Sign.OVER_CAP if is_over_cap else None
        if self.is_watchdog_on:
            sign = sign or self.watchdog.sign_of_end(self._may_stop_early)
        if sign and not self.registry.failures():
            self.sign = sign
            self.oom_evidence.freeze_and_measure(ranks)
            yield Finding(Diagnosis(Cause.OUT_OF_MEMORY, self._largest_rank(), sign=sign), False)
        self.oom_evidence.observe(reading, ranks)
        self.timeline.observe(reading, ranks)
        if is_training:
            yield from self.forecast(0, stop)

    def _may_stop_early(self) -> bool:
        kill_would_take_us = self.containment.group is None and self.containment.parent_kills_all
        can_retry = bool(self.registry.ranks()) and self.has_second_chance()
        return may_stop_early(
            self.adjustments, kill_would_take_us, can_retry, self._is_a_childs_doing
        )

    def _is_a_childs_doing(self) -> bool:
        """The kernel would kill that program alone, and a script may expect it: a sandbox, say."""
        now_s, ranks = time.monotonic(), self.registry.ranks()
        if now_s >= self._look_for_child_at_s and any(rank.step is not None for rank in ranks):
            self._look_for_child_at_s = now_s + _CHILD_REMEMBERED_S
            pids = (each.pid for each in self.tree.members())
            largest = max(
                pids, key=lambda pid: processes.footprint_of(pid).anonymous_bytes, default=0
            )
            is_ranks = largest in (rank.pid for rank in ranks)
            self._is_child_largest = not is_ranks and not processes.is_fork_of_parent(largest)
            if self._is_child_largest:
                self.containment.kill_one_by_one()
        return self._is_child_largest

    def forecast(self, steps_to_next_chance: int, stop: Stop) -> Iterator[Finding]:
        """A loop is judged at each of its saves, by whether it would reach the next."""
        save, step_state = self.emergency_save, self.registry.step_state
        if not self.is_watchdog_on or stop.reason or step_state is None:
            return
        step = max(rank.step or 0 for rank in self.registry.ranks())
        outlook = self.watchdog.outlook(
            save.can_save, step, self.engine_spike_bytes(), steps_to_next_chance
        )
        if outlook is None:
            return
        if self.watchdog.takes_relief(outlook):
            step_state.reliefs += 1
        if save.is_possible() and (save.can_save or steps_to_next_chance) and must_save(outlook):
            save.most_growth_bytes = growth_allowance_bytes(self.containment.budget.bytes)
            self.sign = Sign.FORECAST
            self.oom_evidence.measure_workers(self.registry.ranks())
            yield Finding(Diagnosis(Cause.RESCUED, self._largest_rank(), sign=Sign.FORECAST), True)

    def _largest_rank(self) -> Failure:
        if not (ranks := self.registry.ranks()):
            return Failure(time.monotonic(), None, Phase.DATA, None)
        largest = max(ranks, key=lambda rank: processes.footprint_of(rank.pid).anonymous_bytes)
        return self.registry.as_failure(largest)


@dataclass
class TimeMonitor:
    limit: "TimeLimit"
    registry: RankRegistry
    watchdog: Watchdog
    emergency_save: EmergencySave
    safety: SafetySaves
    trains_repeatedly: bool
    could_go_on: Callable[[], bool]  # after a requeue; otherwise the job keeps its last seconds

    def tick(self, _: float, stop: Stop) -> Iterator[Finding]:
        if stop.signal:
            return
        limit, save = self.limit, self.emergency_save
        limit.tick(self.registry.ranks())
        interval_s = save.loop_save_interval * (self.registry.clock.usual_gap_s or 0)
        is_due = (
            limit.must_save(self.watchdog.spikes.save_s, interval_s) and not self._will_finish()
        )
        if is_due and not limit.can_reach_slurm:
            # A stop would gain no requeue, and end the batch script before its own trap runs.
            is_due = bool(save.can_save) and not self.safety.ask_for_one()
        if is_due and save.is_possible() and not self.registry.is_finishing():
            when = "at the next step" if save.can_save else "after the script's next save"
            yield Finding(Diagnosis(Cause.TIME_LIMIT), True, f"{limit.describe()}: stopping {when}")
        if self.could_go_on() and limit.is_last_moment_to_requeue():
            yield Finding(Diagnosis(Cause.TIME_LIMIT), False)

    def _will_finish(self) -> bool:
        can_save, step_s = self.emergency_save.can_save, self.registry.clock.usual_gap_s
        if (
            can_save is None
            or can_save.last_step is None
            or step_s is None
            or self.trains_repeatedly
        ):
            return False
        steps_left = can_save.last_step - min(rank.step or 0 for rank in self.registry.ranks())
        return self.limit.leaves_time_for(steps_left * step_s, self.watchdog.save_s(can_save))


def follow_leaks(memory: MemoryMonitor, leaks: LeakFinder, stop: Stop) -> None:
    """A duty of its own, after the measurement: nothing here may keep a rescue from being found."""
    can_save, phases = memory.emergency_save.can_save, {x.phase for x in memory.registry.ranks()}
    if not memory.is_watchdog_on:
        return
    if memory.sign:
        leaks.before_running_out(is_forecast=memory.sign == Sign.FORECAST)
    elif phases == {Phase.TRAIN} and not (stop.reason or stop.signal):
        leaks.observe(
            memory.gauge.last,
            can_save.last_step if can_save else None,
            lambda: memory.watchdog.spare_bytes(can_save, memory.engine_spike_bytes()),
        )


def find_hang(hangs: HangWatch, registry: RankRegistry) -> Iterator[Finding]:
    hangs.tick(ranks := registry.ranks())
    if hangs.blamed_ranks is not None and hangs.stall_timeout_s:
        odd = (registry.as_failure(rank) for rank in ranks if rank.number in hangs.blamed_ranks)
        yield Finding(Diagnosis(Cause.STALLED, next(odd, None)), False)


def make_safety_saves(safety: SafetySaves, now_s: float, stop: Stop) -> Iterator[Finding]:
    if safety.tick(now_s, is_stopping=bool(stop.reason or stop.signal)):
        yield Finding(Diagnosis(Cause.HOOK_FAILED), False)


def find_other_nodes_wish(nodes: Nodes, stop: Stop) -> Iterator[Finding]:
    if reason := nodes.asked_to_stop():
        if reason.signal is None:
            yield Finding(reason, True)
        elif stop.signal is None:
            signal.raise_signal(reason.signal)  # it is blocked, and is taken like any other
