"""The headroom that the host, each ancestor cgroup and Slurm leave for a job."""

from collections.abc import Mapping
from pathlib import Path

from safelaunch.host.cgroups import own_cgroup, read_counters
from safelaunch.host.slurm import allocation_source, slurm_allocation
from safelaunch.host.swap import swap_supply, swaps_at_its_limit
from safelaunch.policy.budget import HOST_SOURCE, Budget
from safelaunch.sizes import KIB


def kernel_headrooms(environ: Mapping[str, str], root: Path = Path("/")) -> list[Budget]:
    """What is free now under each limit that the kernel enforces."""
    budgets = []
    meminfo = read_counters(root / "proc/meminfo")
    own = own_cgroup(root)
    groups = list(own.lineage()) if own else []
    swap_bytes = swap_supply(groups, root).room_bytes if meminfo.get("SwapFree") else 0
    if "MemAvailable" in meminfo:
        budgets.append(Budget(meminfo["MemAvailable"] * KIB, HOST_SOURCE, swap_bytes))
    if swap_bytes and own and not swaps_at_its_limit(own, root):
        swap_bytes = 0
    slurm_job = environ.get("SLURM_JOB_ID")
    for group in groups:
        if (limit_bytes := group.limit_bytes()) is not None:
            is_slurms = f"job_{slurm_job}" in group.path.parts
            source = allocation_source(environ) if is_slurms else f"that of cgroup {group.name}"
            budgets.append(Budget(max(0, limit_bytes - group.used_bytes()), source, swap_bytes))
    return budgets


def machine_budget(environ: Mapping[str, str], root: Path = Path("/")) -> Budget:
    """The least headroom of all."""
    budgets = [*kernel_headrooms(environ, root), slurm_allocation(environ)]
    unknown = Budget(1 << 60, "unknown, since /proc/meminfo cannot be read")
    return min(filter(None, budgets), key=lambda budget: budget.bytes, default=unknown)
