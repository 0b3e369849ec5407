"""The headroom that the host, each ancestor cgroup and Slurm leave for a job."""

from collections.abc import Mapping
from pathlib import Path

from safelaunch.host.cgroups import own_cgroup, read_counters
from safelaunch.policy.budget import Budget
from safelaunch.sizes import KIB, MIB


def kernel_headrooms(environ: Mapping[str, str], root: Path = Path("/")) -> list[Budget]:
    """What is free now under each limit that the kernel enforces."""
    budgets = []
    meminfo = read_counters(root / "proc/meminfo")
    if "MemAvailable" in meminfo:
        swap_bytes = meminfo.get("SwapFree", 0) * KIB
        budgets.append(Budget(meminfo["MemAvailable"] * KIB, "the host's free RAM", swap_bytes))
    own = own_cgroup(root)
    slurm_job = environ.get("SLURM_JOB_ID")
    for group in own.lineage() if own else ():
        if (limit_bytes := group.limit_bytes()) is not None:
            is_slurms = f"job_{slurm_job}" in group.path.parts
            source = _slurm_source(environ) if is_slurms else f"that of cgroup {group.name}"
            budgets.append(Budget(max(0, limit_bytes - group.used_bytes()), source))
    return budgets


def _slurm_source(environ: Mapping[str, str]) -> str:
    return f"Slurm job {environ.get('SLURM_JOB_ID')}'s allocation"


def slurm_allocation(environ: Mapping[str, str]) -> Budget | None:
    def number(name: str) -> int:
        text = environ.get(name, "")
        return int(text) if text.isdecimal() else 0

    # Zero is how Slurm says "the whole node".
    mib = number("SLURM_MEM_PER_NODE") or number("SLURM_MEM_PER_CPU") * number("SLURM_CPUS_ON_NODE")
    if not mib or "SLURM_JOB_ID" not in environ:
        return None
    return Budget(mib * MIB, _slurm_source(environ))


def machine_budget(environ: Mapping[str, str], root: Path = Path("/")) -> Budget:
    """The least headroom of all."""
    budgets = [*kernel_headrooms(environ, root), slurm_allocation(environ)]
    unknown = Budget(1 << 60, "unknown, since /proc/meminfo cannot be read")
    return min(filter(None, budgets), key=lambda budget: budget.bytes, default=unknown)
