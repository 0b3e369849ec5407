"""How much host RAM a job may use."""

from collections.abc import Sequence
from dataclasses import dataclass

from safelaunch.sizes import MIB, parse_size

# Left for us when the limit is ours to choose, so that the job's cgroup fills before its parent.
SUPERVISOR_MARGIN_BYTES = 16 * MIB


@dataclass(frozen=True)
class Budget:
    """Memory that the kernel cannot reclaim, so page cache is not counted."""

    bytes: int
    source: str  # fits after "the limit is", as in "Slurm job 8543012's allocation"
    swap_bytes: int = 0  # free beyond it; no part of the budget, but a reason not to refuse


def user_cap(memory_limit: str | None, machine: Budget) -> Budget | None:
    """`--memory-limit`, where it is below what the machine allows."""
    cap_bytes = parse_size(memory_limit, machine.bytes) if memory_limit else machine.bytes
    return Budget(cap_bytes, "set by --memory-limit") if cap_bytes < machine.bytes else None


def cgroup_limit(headrooms: Sequence[Budget], cap: Budget | None, used_bytes: int) -> Budget | None:
    """The limit for the job's cgroup, given what is free under each limit of the kernel's."""
    limits = [
        Budget(
            max(SUPERVISOR_MARGIN_BYTES, free.bytes + used_bytes - SUPERVISOR_MARGIN_BYTES),
            free.source,
        )
        for free in headrooms
    ]
    return min(filter(None, (cap, *limits)), key=lambda limit: limit.bytes, default=None)
