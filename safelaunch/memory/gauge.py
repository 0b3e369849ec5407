"""How much memory the job holds and could still take, and the signs of memory pressure."""

import mmap
import os
import shutil
import time
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from safelaunch.host import processes
from safelaunch.host.files import read_counters, read_text
from safelaunch.host.policy import Budget, Space
from safelaunch.journal.file import Journal
from safelaunch.journal.policy.records import Sampled
from safelaunch.memory.budget import kernel_headrooms
from safelaunch.memory.cgroups.reading import Cgroup
from safelaunch.memory.containment import Containment
from safelaunch.protocol import Phase
from safelaunch.protocol.debug import log_swallowed
from safelaunch.ranks.server import Rank
from safelaunch.ranks.tree import ProcessTree

SHARED_MEMORY_FOLDER = "/dev/shm"
_OOM_KILLERS = ("earlyoom", "nohang", "systemd-oomd", "oomd", "bustd")
# earlyoom acts when 10% of RAM is available, unless told otherwise; we sample a moment before.
_SHORT_BELOW_SHARE = 0.25

_LIMIT_REVIEW_EVERY_S = 2.0
_READINGS_PER_LOOK_OUTSIDE = 5  # at the limits that the job shares with other programs
_NEAR_SHARE = 0.05
# Without a cgroup, measuring walks every page table. These are the shares of a core that it gets.
_SHARE_AT_REST = 0.002
_SHARE_ON_CHANGE = 0.05
_SHARE_NEAR_THE_LIMIT = 0.5
_CHANGE_WORTH_MEASURING = 0.02  # of what the job holds
_STEPS_THROUGH_THE_HEADROOM = 8

_SHORTEST_STRETCH_S = 0.5
_LONGEST_STRETCH_S = 60
_STRETCHES = 200  # in the time since the attempt began
_MOST_TELLING_FIRST = (Phase.SAVE, Phase.EVALUATE, Phase.RESUME, Phase.LOAD)


def space_of(folder: str) -> Space | None:
    try:
        usage = shutil.disk_usage(folder)
    except OSError:
        log_swallowed()
        return None
    return Space(folder, usage.free, usage.used + usage.free)


def refaulted_bytes(group: Cgroup | None) -> int:
    """Pages that were evicted and then needed again, in this group or else on the host."""
    counters = read_counters(group.path / "memory.stat" if group else Path("/proc/vmstat"))
    prefix = "total_" * bool(group and group.version == 1)
    names = (f"{prefix}workingset_refault{kind}" for kind in ("", "_file", "_anon"))
    pages = sum(counters.get(name, 0) for name in names)
    return (pages or counters.get(f"{prefix}pgmajfault", 0)) * mmap.PAGESIZE


def is_host_short_of_ram() -> bool:
    meminfo = read_counters(Path("/proc/meminfo"))
    return meminfo.get("MemAvailable", 0) < meminfo.get("MemTotal", 0) * _SHORT_BELOW_SHARE


def running_oom_killer() -> str | None:
    pids = filter(str.isdecimal, os.listdir("/proc"))
    names = (read_text(Path("/proc", pid, "comm")).strip() for pid in pids)
    return next((name for name in names if name in _OOM_KILLERS), None)


class Reading(Struct, frozen=True):
    time_s: float
    used_bytes: int
    headroom_bytes: int
    limit: Budget  # the tightest one, as what the job could hold in all
    kernel_headroom_bytes: int  # more than `headroom_bytes` where only we enforce the limit
    is_fresh: bool  # False if `headroom_bytes` comes from an earlier measurement


class Gauge:
    def __init__(
        self, containment: Containment, tree: ProcessTree, environ: Mapping[str, str]
    ) -> None:
        self._containment = containment
        self._tree = tree
        self._environ = environ
        self._used_bytes = self._readings = 0
        self._review_at_s = self._measured_s = self._measuring_cost_s = 0.0
        self._cheap_then = (0, 0)
        self._outer: Budget | None = None  # as what the job could hold in all
        self._swap_room_bytes = self._outer_free_bytes = 0
        self.last = self.read(time.monotonic(), (), 0, is_training=False)

    def read(
        self, now_s: float, rank_pids: Collection[int], shared_file_bytes: int, *, is_training: bool
    ) -> Reading:
        containment, is_first = self._containment, self._readings == 0
        is_near = not is_first and self.last.headroom_bytes < self.last.limit.bytes * _NEAR_SHARE
        is_measured = True
        if group := containment.group:
            self._used_bytes = group.used_bytes()
        elif not is_first:
            is_measured = self._measure(now_s, rank_pids, shared_file_bytes, is_training)
        is_due = self._readings % _READINGS_PER_LOOK_OUTSIDE == 0
        self._readings += 1
        if is_due and (is_near or now_s >= self._review_at_s):
            self._review_at_s = now_s + _LIMIT_REVIEW_EVERY_S
            containment.review(self._used_bytes)
        if is_due or not group:
            self._look_outside(is_measured)
        self.last = self._reading(now_s, is_measured)
        return self.last

    def _look_outside(self, is_measured: bool) -> None:
        self._swap_room_bytes = self._containment.swap_room_bytes()
        free = min(kernel_headrooms(self._environ), key=lambda each: each.bytes, default=None)
        self._outer_free_bytes = free.bytes if free else 1 << 60
        if free and is_measured:
            self._outer = Budget(free.bytes + self._used_bytes, free.source, kind=free.kind)

    def _reading(self, now_s: float, is_measured: bool) -> Reading:
        containment, used_bytes = self._containment, self._used_bytes
        if containment.group:
            limit = min(filter(None, (containment.limit, self._outer)), key=lambda each: each.bytes)
            room_bytes = limit.bytes - used_bytes + self._swap_room_bytes
            return Reading(now_s, used_bytes, room_bytes, limit, room_bytes, True)
        room_bytes, cap = self._outer_free_bytes + self._swap_room_bytes, containment.cap
        if cap and cap.bytes - used_bytes < room_bytes:
            return Reading(now_s, used_bytes, cap.bytes - used_bytes, cap, room_bytes, is_measured)
        return Reading(
            now_s, used_bytes, room_bytes, self._outer or containment.budget, room_bytes, True
        )

    def _measure(
        self, now_s: float, rank_pids: Collection[int], shared_file_bytes: int, is_training: bool
    ) -> bool:
        """Whether it was time to. Two cheap totals show when something is moving."""
        cheap = (
            processes.host_unreclaimable_bytes(),
            sum(processes.footprint_of(pid).anonymous_bytes for pid in rank_pids),
        )
        change_bytes = max(
            abs(now - then) for now, then in zip(cheap, self._cheap_then, strict=True)
        )
        share = _SHARE_AT_REST
        if change_bytes * _STEPS_THROUGH_THE_HEADROOM > self.last.headroom_bytes:
            share = _SHARE_NEAR_THE_LIMIT
        elif not is_training and change_bytes > self._used_bytes * _CHANGE_WORTH_MEASURING:
            share = _SHARE_ON_CHANGE
        if (now_s - self._measured_s) * share < self._measuring_cost_s:
            return False
        started_cpu_s = time.process_time()
        usages = [processes.memory_of(process.pid) for process in self._tree.members()]
        # Shared files that the ranks map are in their shared memory too.
        shared_bytes = max(shared_file_bytes, sum(usage.shared_bytes for usage in usages))
        self._used_bytes = sum(usage.anonymous_bytes for usage in usages) + shared_bytes
        if not processes.has_smaps_rollup():  # or each loader worker may count its rank again
            self._used_bytes = min(self._used_bytes, processes.host_unreclaimable_bytes())
        self._measuring_cost_s = time.process_time() - started_cpu_s
        self._measured_s, self._cheap_then = now_s, cheap
        return True

    def headroom_bytes(self) -> int:
        """In RAM alone, and within the budget: for deciding what to start."""
        group = self._containment.group
        used_bytes = group.used_bytes() if group else self._used_bytes
        free = [headroom.bytes for headroom in kernel_headrooms(self._environ)]
        return max(0, min([self._containment.budget.bytes - used_bytes, *free]))


class Timeline:
    def __init__(self, journal: Journal, began_s: float) -> None:
        self.peak_bytes_by_phase: dict[str, int] = {}
        self._journal = journal
        self._began_s = self._stretch_began_s = began_s
        self._highest: Sampled | None = None

    def observe(self, reading: Reading, ranks: Sequence[Rank]) -> None:
        phases = {rank.phase for rank in ranks}
        for phase in phases:
            self.peak_bytes_by_phase[phase] = max(
                self.peak_bytes_by_phase.get(phase, 0), reading.used_bytes
            )
        phase = next(
            (each for each in _MOST_TELLING_FIRST if each in phases),
            min(phases, default=Phase.DATA),
        )
        stretch_s = min(_LONGEST_STRETCH_S, (reading.time_s - self._began_s) / _STRETCHES)
        is_over = reading.time_s > self._stretch_began_s + max(_SHORTEST_STRETCH_S, stretch_s)
        if self._highest and (is_over or phase != self._highest.phase):
            self.flush()
            self._stretch_began_s = reading.time_s
        if self._highest is None or reading.used_bytes > self._highest.used_bytes:
            sample = Sampled(
                used_bytes=reading.used_bytes,
                limit_bytes=reading.limit.bytes,
                phase=phase,
                step=max((rank.step for rank in ranks if rank.step is not None), default=None),
                bytes_by_rank={
                    rank.number: processes.footprint_of(rank.pid).anonymous_bytes for rank in ranks
                },
            )
            self._highest = replace(sample, time_s=time.time())

    def flush(self) -> None:
        if self._highest:
            self._journal.append(self._highest)
        self._highest = None
