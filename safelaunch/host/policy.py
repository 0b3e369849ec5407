"""How much host RAM a job may use, when a file system is full, and whether it outlives a pod."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from pathlib import PurePath

from msgspec import Struct

from safelaunch.sizes import MIB, parse_size

_FULL_BELOW_BYTES = 64 * MIB  # a writer that fails may delete its part-written file
# Left for us when the limit is ours to choose, so that the job's cgroup fills before its parent.
SUPERVISOR_MARGIN_BYTES = 16 * MIB
# Where the job could fill the machine, also enough for sshd, a login shell and their libraries.
HOST_MARGIN_BYTES = 96 * MIB
_CAP_SOURCE = "set by --memory-limit"
POD_GRACE_S = 30  # the default terminationGracePeriodSeconds, which a pod cannot read


class LimitKind(Enum):
    HOST = auto()
    SLURM = auto()
    OTHER = auto()


@dataclass(frozen=True)
class Budget:
    """Memory that the kernel cannot reclaim, so page cache is not counted."""

    bytes: int
    source: str  # fits after "the limit is", as in "Slurm job 8543012's allocation"
    swap_bytes: int = 0  # free beyond it; no part of the budget, but a reason not to refuse
    kind: LimitKind = LimitKind.OTHER


def user_cap(memory_limit: str | None, machine: Budget) -> Budget | None:
    """`--memory-limit`, where it is below what the machine allows."""
    cap_bytes = parse_size(memory_limit, machine.bytes) if memory_limit else machine.bytes
    if cap_bytes >= machine.bytes:
        return None
    return Budget(cap_bytes, _CAP_SOURCE, machine.swap_bytes)


def standing_cap(memory_limit: str | None) -> Budget | None:
    """A size that is more than is free now still binds once more RAM frees up."""
    if not memory_limit or memory_limit.endswith("%"):
        return None
    return Budget(parse_size(memory_limit), _CAP_SOURCE)


def cgroup_limit(headrooms: Sequence[Budget], cap: Budget | None, used_bytes: int) -> Budget | None:
    """The limit for the job's cgroup, given what is free under each limit of the kernel's."""

    def beneath(free: Budget) -> Budget:
        margin_bytes = HOST_MARGIN_BYTES if free.kind is LimitKind.HOST else SUPERVISOR_MARGIN_BYTES
        limit_bytes = free.bytes + used_bytes - margin_bytes
        return replace(free, bytes=max(SUPERVISOR_MARGIN_BYTES, limit_bytes))

    limits = filter(None, (cap, *map(beneath, headrooms)))
    return min(limits, key=lambda limit: limit.bytes, default=None)


def next_limit(now: Budget, fitting: Budget, used_bytes: int, *, parent_kills_all: bool) -> Budget:
    """The limit rises when RAM frees up, so that it never kills a job that would have fitted.

    It falls only where a full parent would kill the supervisor too, and never below what the job
    holds.
    """
    if fitting.bytes > now.bytes:
        return fitting
    least_bytes = used_bytes + SUPERVISOR_MARGIN_BYTES  # the job's code needs pages too
    if parent_kills_all and fitting.kind is not LimitKind.HOST and least_bytes < now.bytes:
        return Budget(max(fitting.bytes, least_bytes), fitting.source, kind=fitting.kind)
    return now


class Space(Struct, frozen=True):
    """The file system that holds a folder."""

    folder: str
    free_bytes: int
    total_bytes: int

    @property
    def is_full(self) -> bool:
        return self.free_bytes < min(_FULL_BELOW_BYTES, self.total_bytes // 10)


class Mount(Struct, frozen=True):
    source: str  # the folder of its file system that it shows
    point: str
    kind: str
    options: tuple[str, ...]  # the file system's


def parse_mounts(mountinfo: str) -> list[Mount]:
    def unescape(field: str) -> str:
        return re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), field)

    mounts = []
    for line in filter(None, mountinfo.split("\n")):
        before, _, after = line.partition(" - ")
        source, point = map(unescape, before.split(" ")[3:5])
        words = after.split(" ")
        mounts.append(Mount(source, point, words[0], tuple(words[-1].split(","))))
    return mounts


def mount_holding(path: PurePath, mounts: Sequence[Mount]) -> Mount | None:
    """A later mount hides an earlier one at the same point."""
    above = (each for each in reversed(mounts) if path.is_relative_to(each.point))
    return max(above, key=lambda each: len(each.point), default=None)


def pod_storage(folder: PurePath, mounts: Sequence[Mount]) -> str | None:
    """Where a folder lies, if that goes with its pod."""
    mount = mount_holding(folder, mounts)
    if mount is None or mount.point == "/":
        return "on the container's own file system"
    if mount.kind in ("tmpfs", "ramfs"):
        return "in memory"
    return "on an emptyDir volume" if "/kubernetes.io~empty-dir/" in mount.source else None
