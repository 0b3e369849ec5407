"""Gathers, while an attempt runs, the evidence that is gone once it has ended."""

import os
import signal
from collections import deque
from collections.abc import Sequence

from safelaunch.host import processes
from safelaunch.host.policy import Space
from safelaunch.host.processes import Footprint
from safelaunch.memory import gauge
from safelaunch.memory.containment import Containment
from safelaunch.memory.gauge import Reading
from safelaunch.protocol.debug import suppress
from safelaunch.ranks.server import Rank
from safelaunch.ranks.tree import ProcessTree

_REMEMBERED_S = 10  # from a death to the launcher's exit
_SLOW_LOOK_EVERY_S = 1
_LOW_HEADROOM_SHARE = 0.5


class OomEvidence:
    def __init__(self, containment: Containment, tree: ProcessTree, first: Reading) -> None:
        self.oom_kills = 0
        self.last_oom_kill_s: float | None = None
        self.untouched_bytes = self.worker_bytes = 0
        self.largest_rank: Rank | None = None  # lately, where a kill takes all of them at once
        self._kills_whole_job = containment.kills_whole_job
        self._containment = containment
        self._tree = tree
        self._oom_kills_before = containment.oom_counter().kills
        self._tightest = deque([first])  # a sliding minimum of headroom
        self._shared_memory: deque[Space] = deque(maxlen=_REMEMBERED_S)
        self._first_shared_memory = gauge.space_of(gauge.SHARED_MEMORY_FOLDER)
        self._footprints: deque[dict[int, Footprint]] = deque(maxlen=2)
        self._host_was_short_s: float | None = None
        self._look_at_s = self._now_s = first.time_s

    @property
    def tightest(self) -> Reading:
        return self._tightest[0]

    def observe(self, reading: Reading, ranks: Sequence[Rank]) -> None:
        now_s = self._now_s = reading.time_s
        while self._tightest and self._tightest[-1].headroom_bytes >= reading.headroom_bytes:
            self._tightest.pop()
        self._tightest.append(reading)
        while self._tightest[0].time_s < now_s - _REMEMBERED_S:
            self._tightest.popleft()
        is_due = now_s >= self._look_at_s
        is_low = reading.kernel_headroom_bytes < reading.used_bytes * _LOW_HEADROOM_SHARE
        if (is_due or is_low) and gauge.is_host_short_of_ram():
            self._host_was_short_s = now_s
        if (is_due or is_low) and self._kills_whole_job:
            sizes = {rank: processes.footprint_of(rank.pid).anonymous_bytes for rank in ranks}
            if sizes and all(sizes.values()):
                self.largest_rank = max(sizes, key=sizes.__getitem__)
        if is_due:
            self._look_at_s = now_s + _SLOW_LOOK_EVERY_S
            self.look_again()
            self._footprints.append({rank.pid: processes.footprint_of(rank.pid) for rank in ranks})

    def look_again(self) -> None:
        kills = self._containment.oom_counter().kills - self._oom_kills_before
        if kills > self.oom_kills:
            self.oom_kills, self.last_oom_kill_s = kills, self._now_s
        if space := gauge.space_of(gauge.SHARED_MEMORY_FOLDER):
            self._shared_memory.append(space)

    def shared_memory(self) -> Space | None:
        return min(self._shared_memory, key=lambda space: space.free_bytes, default=None)

    def queued_bytes(self) -> int:
        first, fullest = self._first_shared_memory, self.shared_memory()
        return max(0, first.free_bytes - fullest.free_bytes) if first and fullest else 0

    def oom_killer(self) -> str | None:
        was_short = (
            self._host_was_short_s is not None
            and self._now_s - self._host_was_short_s < _REMEMBERED_S
        )
        return gauge.running_oom_killer() if was_short or gauge.is_host_short_of_ram() else None

    def freeze_and_measure(self, ranks: Sequence[Rank]) -> None:
        """Just before we end the attempt: how much more was it about to take, and who held what?"""
        for rank in ranks:
            if rank.is_connected:
                with suppress(OSError):
                    os.kill(rank.pid, signal.SIGSTOP)
        self._tree.send(signal.SIGSTOP)
        for pid, then in (self._footprints[0] if self._footprints else {}).items():
            now = processes.footprint_of(pid)
            reserved_bytes = now.reserved_bytes - then.reserved_bytes
            self.untouched_bytes += max(
                0, reserved_bytes - max(0, now.anonymous_bytes - then.anonymous_bytes)
            )
        self.measure_workers(ranks)

    def measure_workers(self, ranks: Sequence[Rank]) -> None:
        rank_pids = {rank.pid for rank in ranks}
        pids = (each.pid for each in self._tree.members())
        workers = (pid for pid in pids if processes.parent_of(pid) in rank_pids)
        self.worker_bytes = sum(processes.memory_of(pid).anonymous_bytes for pid in workers)
