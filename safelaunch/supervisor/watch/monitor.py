"""Everything that watches a running attempt, and what it does about what it sees."""

import time

from safelaunch.host import processes
from safelaunch.policy import watchdog
from safelaunch.policy.causes import Cause, Sign
from safelaunch.policy.diagnose import Diagnosis, Failure
from safelaunch.policy.remedies.row import Adjustments
from safelaunch.policy.restart import has_second_chance
from safelaunch.policy.retry import may_stop_early
from safelaunch.protocol import Phase
from safelaunch.supervisor.context import RunContext
from safelaunch.supervisor.desks.routing import Desks
from safelaunch.supervisor.machinery import Machinery
from safelaunch.supervisor.roster import Roster
from safelaunch.supervisor.watch.gauge import Gauge
from safelaunch.supervisor.watch.hangs import HangWatch
from safelaunch.supervisor.watch.pulse import Pulse
from safelaunch.supervisor.watch.timeline import Timeline
from safelaunch.supervisor.watch.watchdog import Watchdog
from safelaunch.supervisor.watch.witness import Witness

_CHILD_REMEMBERED_S = 1


class Monitor:
    def __init__(
        self,
        run: RunContext,
        machinery: Machinery,
        gauge: Gauge,
        roster: Roster,
        desks: Desks,
        adjustments: Adjustments,
    ) -> None:
        self.intervention: Diagnosis | None = None  # set once the attempt must end
        self.first = gauge.last
        self.pulse = Pulse(self.first.time_s)
        self.timeline = Timeline(run.journal, self.first.time_s)
        self.witness = Witness(machinery.containment, machinery.tree, self.first)
        self.watchdog = Watchdog(
            machinery.spikes, self.pulse, machinery.containment.group, self.first
        )
        self._hangs = HangWatch(run, machinery.runtime.folder, machinery.tree, self.pulse)
        self._run = run
        self._gauge = gauge
        self._roster = roster
        self._desks = desks
        self._adjustments = adjustments
        self._machinery = machinery
        self._look_for_child_at_s = 0.0
        self._is_child_largest = False
        containment = machinery.containment
        self._kill_would_take_us = containment.group is None and containment.parent_kills_all
        desks.rescue.at_loop_save = self._forecast

    def tick(self, now_s: float) -> None:
        ranks = self._roster.ranks()
        is_training = {rank.phase for rank in ranks} == {Phase.TRAIN}
        pids = [rank.pid for rank in ranks]
        reading = self._gauge.read(
            now_s, pids, self._desks.loads.shared_memory_bytes, is_training=is_training
        )
        self.pulse.tick(now_s, ranks)
        self.watchdog.observe(reading, ranks)
        sign = (
            Sign.OVER_CAP
            if reading.headroom_bytes < min(0, reading.kernel_headroom_bytes)
            else None
        )
        if self._run.settings.watchdog:
            sign = sign or self.watchdog.sign_of_end(self._may_stop_early)
        if sign and not self.intervention and not self._roster.failures():
            self.witness.freeze_and_measure(ranks)
            self.intervention = Diagnosis(Cause.OUT_OF_MEMORY, self._largest_rank(), sign=sign)
        self.witness.observe(reading, ranks)
        self.timeline.observe(reading, ranks)
        if is_training:
            self._forecast()
        self._hangs.tick(ranks)
        if self._hangs.blamed_ranks is not None and self._run.settings.stall_timeout:
            odd = [rank for rank in ranks if rank.number in self._hangs.blamed_ranks]
            blamed = self._roster.as_failure(odd[0]) if odd else None
            self.intervention = self.intervention or Diagnosis(Cause.STALLED, blamed)

    def _may_stop_early(self) -> bool:
        run = self._run
        can_retry = bool(self._roster.ranks()) and has_second_chance(
            run.history, run.hints, bool(run.settings.checkpoint_dir), run.settings.retries
        )
        return may_stop_early(
            self._adjustments, self._kill_would_take_us, can_retry, self._is_a_childs_doing
        )

    def _is_a_childs_doing(self) -> bool:
        """The kernel would kill that program alone, and a script may expect it: a sandbox, say."""
        now_s = time.monotonic()
        if now_s >= self._look_for_child_at_s and any(
            rank.step is not None for rank in self._roster.ranks()
        ):
            self._look_for_child_at_s = now_s + _CHILD_REMEMBERED_S
            pids = (each.pid for each in self._machinery.tree.members())
            largest = max(
                pids, key=lambda pid: processes.footprint_of(pid).anonymous_bytes, default=0
            )
            is_ranks = largest in (rank.pid for rank in self._roster.ranks())
            self._is_child_largest = not is_ranks and not processes.is_fork_of_parent(largest)
            if self._is_child_largest:
                self._machinery.containment.kill_one_by_one()
        return self._is_child_largest

    def _forecast(self, steps_to_next_chance: int = 0) -> None:
        rescue, board = self._desks.rescue, self._roster.board
        if not self._run.settings.watchdog or rescue.reason or board is None:
            return
        step = max(rank.step or 0 for rank in self._roster.ranks())
        engine_spike_bytes = self._desks.engines.least_save_spike_bytes
        outlook = self.watchdog.outlook(
            rescue.can_save, step, engine_spike_bytes, steps_to_next_chance
        )
        if outlook is None:
            return
        if self.watchdog.takes_relief(outlook):
            board.reliefs += 1
        # A loop is judged at each of its saves, by whether it would reach the next.
        can_stop = rescue.is_possible() and (rescue.can_save or steps_to_next_chance)
        if can_stop and watchdog.must_save(outlook):
            rescue.request(Diagnosis(Cause.RESCUED, self._largest_rank(), sign=Sign.FORECAST))

    def _largest_rank(self) -> Failure:
        ranks = self._roster.ranks()
        if not ranks:
            return Failure(time.monotonic(), None, Phase.DATA, None)
        largest = max(ranks, key=lambda rank: processes.footprint_of(rank.pid).anonymous_bytes)
        return self._roster.as_failure(largest)
