"""What `safelaunch doctor` has found out about a machine."""

from dataclasses import dataclass

from safelaunch.policy.budget import Budget
from safelaunch.policy.swap_hints import SwapSituation


@dataclass(frozen=True)
class HookFit:
    library: str
    version: str
    modules: tuple[str, ...]
    problems: tuple[str, ...]


@dataclass(frozen=True)
class CgroupFacts:
    version: int
    path: str  # of the group that we were started in
    is_read_only: bool = False
    is_machines_root: bool = False
    is_namespaced: bool = False  # so limits above it are hidden
    has_systemd: bool = False
    is_limited_unit: bool = False
    controller_switches: tuple[str, ...] = ()  # where memory has to be enabled, from the top down
    kill_switches: tuple[str, ...] = ()  # each memory.oom.group at or above it that is set
    stopping_unit: str | None = None  # a unit that systemd stops after any OOM kill in it


@dataclass(frozen=True)
class SlurmFacts:
    job_id: str
    allocation_bytes: int | None
    is_enforced: bool
    allows_requeue: bool | None  # None: not a batch job, or not known


@dataclass(frozen=True)
class Machine:
    budget: Budget
    containment: str  # "cgroup", "scope" or "watchdog"
    obstacle: str
    cgroup: CgroupFacts | None
    swap: SwapSituation
    useful_swap_bytes: int  # the size that `swap.new_file` has room for
    shm_bytes: tuple[int, int] | None  # in all, and free
    slurm: SlurmFacts | None = None
    hooks: tuple[HookFit, ...] = ()
    user: str = "root"
