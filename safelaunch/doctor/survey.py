"""Finding out what this machine allows, by trying what a launch would."""

import os
import pwd
import shutil
import subprocess
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path

from safelaunch.doctor.hooks import try_hooks
from safelaunch.doctor.policy import CgroupFacts, Machine, PodFacts, SlurmFacts
from safelaunch.host.pod import is_in_a_pod, lost_with_the_pod
from safelaunch.host.policy import user_cap
from safelaunch.memory.budget import is_allocation_enforced, machine_budget, own_allocation
from safelaunch.memory.cgroups import scope
from safelaunch.memory.cgroups import v2 as cgroup_v2
from safelaunch.memory.cgroups.job import choose, home_cgroup
from safelaunch.memory.cgroups.reading import Cgroup
from safelaunch.memory.policy.swap import starting_swap_bytes
from safelaunch.memory.swap_supply import situation_here
from safelaunch.protocol.debug import log_swallowed, suppress
from safelaunch.settings import Settings
from safelaunch.slurm.controller import Controller, SlurmError
from safelaunch.supervisor.runtime import Runtime, sweep

_SYSTEMCTL_TIMEOUT_S = 10


def _stopping_unit(home: Cgroup) -> str | None:
    units = [group.path for group in home.lineage() if group.path.suffix in (".scope", ".service")]
    if home.version == 1 or not units:
        return None
    manager = "--user" if any(unit.name.startswith("user@") for unit in units[1:]) else "--system"
    query = ["systemctl", manager, "show", "--property=OOMPolicy", "--value", "--", units[0].name]
    with suppress(OSError, subprocess.TimeoutExpired):
        answer = subprocess.run(query, capture_output=True, timeout=_SYSTEMCTL_TIMEOUT_S)
        if answer.stdout.strip() in (b"stop", b"kill"):
            return units[0].name
    return None


def _cgroup_facts(home: Cgroup) -> CgroupFacts:
    has_systemd = Path("/run/systemd/system").is_dir()
    top = Cgroup(home.version, home.mount, home.mount)
    is_namespaced = bool(top.read("cgroup.type"))  # the machine's own root has no such file
    killers = filter(Cgroup.kills_as_a_group, home.lineage())
    above = list(home.lineage())[1:] or [top] * (not is_namespaced)
    closed = [group for group in reversed(above) if not cgroup_v2.limits_children(group)]
    return CgroupFacts(
        version=home.version,
        path=str(home.path),
        is_read_only=bool(os.statvfs(home.path).f_flag & os.ST_RDONLY),
        is_machines_root=home == top and not is_namespaced,
        is_namespaced=is_namespaced,
        has_systemd=has_systemd,
        is_limited_unit=cgroup_v2.is_systemds(home) and scope.is_limited(home),
        controller_switches=tuple(str(group.path / "cgroup.subtree_control") for group in closed),
        kill_switches=tuple(str(group.path / "memory.oom.group") for group in killers),
        stopping_unit=_stopping_unit(home) if has_systemd else None,
    )


def _slurm_facts(environ: Mapping[str, str]) -> SlurmFacts | None:
    if "SLURM_JOB_ID" not in environ:
        return None
    allocation, allows_requeue = own_allocation(environ), None
    with suppress(SlurmError):
        if (controller := Controller.of(environ)) and (job := controller.job()).is_batch:
            allows_requeue = job.allows_requeue
    return SlurmFacts(
        job_id=environ["SLURM_JOB_ID"],
        allocation_bytes=allocation.bytes if allocation else None,
        is_enforced=is_allocation_enforced(environ),
        allows_requeue=allows_requeue,
    )


def _pod_facts(settings: Settings) -> PodFacts:
    folders = {"the journal": settings.state_dir, "whatever a script saves": Path.cwd()}
    return PodFacts(tuple(lost_with_the_pod(folders)), settings.grace_period)


def _shm_bytes() -> tuple[int, int] | None:
    try:
        space = shutil.disk_usage("/dev/shm")
    except OSError:
        log_swallowed()
        return None
    return space.total, space.free


def _user_name() -> str:
    try:
        return pwd.getpwuid(os.geteuid()).pw_name
    except KeyError:
        log_swallowed()
        return str(os.geteuid())


def survey(settings: Settings, environ: Mapping[str, str], *, with_hooks: bool) -> Machine:
    sweep()
    whole = machine_budget(environ)
    budget = user_cap(settings.memory_limit, whole) or whole
    home = home_cgroup()
    # These first: trying a scope moves us.
    cgroup_facts = _cgroup_facts(home) if home else None
    useful_swap_bytes = starting_swap_bytes(budget.bytes)
    swap = situation_here(settings, useful_swap_bytes)
    with closing(Runtime()) as runtime:
        choice = choose(runtime.name, budget.bytes, environ)
        if choice.cgroup:
            choice.cgroup.remove()
        hooks, patches = try_hooks(runtime.folder, environ) if with_hooks else ([], [])
    return Machine(
        budget=budget,
        containment=choice.kind,
        obstacle=choice.obstacle,
        cgroup=cgroup_facts,
        swap=swap,
        useful_swap_bytes=useful_swap_bytes,
        shm_bytes=_shm_bytes(),
        slurm=_slurm_facts(environ),
        hooks=tuple(hooks),
        patches=tuple(patches),
        user=_user_name(),
        pod=_pod_facts(settings) if is_in_a_pod(environ) else None,
    )
