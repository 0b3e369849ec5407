"""The headroom that the host, each ancestor cgroup and Slurm leave for a job."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from safelaunch.host.files import read_counters, read_text
from safelaunch.host.policy import Budget, LimitKind
from safelaunch.memory.cgroups.reading import Cgroup, own_cgroup
from safelaunch.memory.swap_supply import swap_supply, swaps_at_its_limit
from safelaunch.sizes import KIB
from safelaunch.slurm.controller import (
    allocation_source,
    is_in_jobs_cgroup,
    is_slurms_limit,
    slurm_allocation,
)
from safelaunch.slurm.policy import MemoryLimit


def _zfs_cache_bytes(root: Path) -> int:
    """ZFS gives its cache back under pressure, but MemAvailable leaves it out."""
    rows = map(str.split, read_text(root / "proc/spl/kstat/zfs/arcstats").splitlines())
    sizes = {row[0]: int(row[-1]) for row in rows if row[:1] in (["size"], ["c_min"])}
    return max(0, sizes.get("size", 0) - sizes.get("c_min", 0))


def _limits(environ: Mapping[str, str], root: Path) -> dict[Cgroup, MemoryLimit]:
    own = own_cgroup(root)
    return {
        group: MemoryLimit(limit_bytes, is_in_jobs_cgroup(environ, group.path))
        for group in (own.lineage() if own else ())
        if (limit_bytes := group.limit_bytes()) is not None
    }


def own_allocation(environ: Mapping[str, str], root: Path = Path("/")) -> Budget | None:
    """This node's share of the Slurm job's memory."""
    return slurm_allocation(environ, _limits(environ, root).values())


def kernel_headrooms(environ: Mapping[str, str], root: Path = Path("/")) -> list[Budget]:
    """What is free now under each limit that the kernel enforces. Asked many times a second."""
    budgets = []
    meminfo = read_counters(root / "proc/meminfo")
    if "MemAvailable" in meminfo:
        free_bytes = meminfo["MemAvailable"] * KIB + _zfs_cache_bytes(root)
        budgets.append(Budget(free_bytes, "the host's free RAM", kind=LimitKind.HOST))
    limits = _limits(environ, root)
    allocation = slurm_allocation(environ, limits.values())
    for group, limit in limits.items():
        is_slurms = is_slurms_limit(environ, limit, allocation)
        source = allocation_source(environ) if is_slurms else f"that of cgroup {group.name}"
        kind = LimitKind.SLURM if is_slurms else LimitKind.OTHER
        budgets.append(Budget(max(0, limit.bytes - group.used_bytes()), source, kind=kind))
    return budgets


def is_allocation_enforced(environ: Mapping[str, str]) -> bool:
    return any(headroom.kind is LimitKind.SLURM for headroom in kernel_headrooms(environ))


def unenforced_allocation(environ: Mapping[str, str]) -> Budget | None:
    """Slurm's, where we see no cgroup of Slurm's with a limit. It may still poll, and kill."""
    if "SLURM_JOB_ID" not in environ or is_allocation_enforced(environ):
        return None
    return own_allocation(environ)


def machine_budget(environ: Mapping[str, str], root: Path = Path("/")) -> Budget:
    """The least headroom of all, with the swap that lies beyond it."""
    budgets = [*kernel_headrooms(environ, root), own_allocation(environ, root)]
    unknown = Budget(1 << 60, "unknown, since /proc/meminfo cannot be read")
    least = min(filter(None, budgets), key=lambda budget: budget.bytes, default=unknown)
    own = own_cgroup(root)
    if own and least.kind is not LimitKind.HOST and not swaps_at_its_limit(own, root):
        return least
    return replace(least, swap_bytes=swap_supply(own.lineage() if own else (), root).room_bytes)
