"""What a machine allows, and for each shortfall the command that mends it."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from safelaunch.host.policy import POD_GRACE_S, Budget
from safelaunch.memory.policy.swap import (
    SWAPPINESS_COMMAND,
    SwapSituation,
    command_to_allow,
    commands_to_add,
)
from safelaunch.sizes import GIB, format_size

# Each loader worker keeps two batches there, and NCCL its buffers. Docker's default is 64 MiB.
_LEAST_SHM_BYTES = GIB
_SHM_SHARE_WORTH_A_WORD = 0.1  # of the budget
_PODMAN = "podman run --cgroupns=private --security-opt unmask=/sys/fs/cgroup ..."


@dataclass(frozen=True)
class HookFit:
    library: str
    version: str
    modules: tuple[str, ...]
    problems: tuple[str, ...]


@dataclass(frozen=True)
class PatchFit:
    library: str
    module: str
    target: str
    feature: str
    problem: str | None  # why it does not fit
    remark: str | None  # why it is not needed here
    is_imported: bool  # its module could be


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
class PodFacts:
    losses: tuple[str, ...]  # what a new pod would not have
    grace_period_s: float  # ours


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
    patches: tuple[PatchFit, ...] = ()
    pod: PodFacts | None = None


@dataclass(frozen=True)
class Finding:
    topic: str
    text: str
    ok: bool = True
    fixes: tuple[str, ...] = ()


def _shortfall(topic: str, text: str, *fixes: str) -> Finding:
    return Finding(topic, text, ok=False, fixes=fixes)


def _budget(machine: Machine) -> Finding:
    text = f"{format_size(machine.budget.bytes)}; the limit is {machine.budget.source}"
    if machine.cgroup is None:
        text += ". No memory cgroup is mounted, so a container's limit would not show"
        return _shortfall("budget", text, "safelaunch --memory-limit SIZE ...")
    if machine.cgroup.is_namespaced:
        text += ". Limits above this cgroup namespace do not show"
    return Finding("budget", text)


def _ways_to_a_cgroup(machine: Machine) -> list[str]:
    group = machine.cgroup
    if group is None:
        return ["sudo mount -t cgroup2 none /sys/fs/cgroup"]
    if group.is_read_only:
        return ["docker run --security-opt writable-cgroups=true ...", _PODMAN]
    path, user = shlex.quote(group.path), shlex.quote(machine.user)
    if group.version == 1:
        return [f"sudo chown {user} {path}"]
    if group.has_systemd and group.is_limited_unit:
        properties = "-p Delegate=yes -p MemoryMax=SIZE"
        return [f"sudo systemd-run --uid={user} --same-dir --pty {properties} safelaunch ..."]
    if group.has_systemd:
        return [
            f"sudo loginctl enable-linger {user}",
            "systemd-run --user --scope -p Delegate=yes safelaunch ...",
        ]
    fixes = [f"echo +memory | sudo tee {shlex.quote(each)}" for each in group.controller_switches]
    if machine.user == "root":
        return fixes
    if group.is_machines_root:
        own = shlex.quote(f"{group.path}/{machine.user}")
        make = f"sudo mkdir -p {own} && sudo chown -R {user} {own}"
        return [*fixes, f"{make} && echo $$ | sudo tee {own}/cgroup.procs"]
    return [*fixes, f"sudo chown {user} {path} {path}/cgroup.procs {path}/cgroup.subtree_control"]


def _containment(machine: Machine) -> Finding:
    if machine.cgroup and machine.containment != "watchdog":
        where = " in a systemd scope" if machine.containment == "scope" else ""
        text = f"a v{machine.cgroup.version} cgroup{where}: the kernel holds the job to its limit"
        return Finding("containment", text)
    text = f"the watchdog alone, since {machine.obstacle}"
    if machine.slurm:
        return Finding("containment", f"{text}. That is usual in a Slurm job")
    return _shortfall("containment", text, *_ways_to_a_cgroup(machine))


def _group_kill(machine: Machine, group: CgroupFacts) -> Finding:
    if group.stopping_unit and machine.containment != "scope":
        unit = shlex.quote(group.stopping_unit)
        return _shortfall(
            "group kill",
            f"{unit} has OOMPolicy=stop or kill, so systemd ends safelaunch after one OOM kill",
            "systemd-run -p OOMPolicy=continue ...  # or that line in the unit's file",
        )
    if not group.kill_switches:
        return Finding("group kill", "none is set, so safelaunch outlives an OOM kill")
    text = f"{group.kill_switches[0]} is 1"
    if machine.containment != "watchdog":
        return Finding("group kill", f"{text}, but the job's own cgroup fills first")
    fixes = [f"echo 0 | sudo tee {shlex.quote(path)}" for path in group.kill_switches]
    if machine.slurm:
        fixes = ["sbatch --oom-kill-step=0 ..."]
    elif group.is_read_only:
        fixes = ["singleProcessOOMKill: true  # in the kubelet's configuration, from 1.32"]
    text += ": an allocation too fast for the watchdog kills safelaunch with the job"
    return _shortfall("group kill", text, *fixes)


def _swap(machine: Machine) -> Finding:
    swap, supply = machine.swap, machine.swap.supply
    text = f"{format_size(supply.free_bytes)} of {format_size(supply.total_bytes)} is free"
    fixes = []
    if not supply.free_bytes:
        text = "it is full" if supply.total_bytes else "there is none"
        if swap.new_file:
            size_bytes = machine.useful_swap_bytes
            fixes.append(commands_to_add(size_bytes, swap.new_file, is_root=swap.is_root))
        else:
            text += ", and no local disk here has room for some"
    if supply.allowed_bytes == 0:
        text += "; a cgroup allows this job none"
        fixes.append(command_to_allow(supply))
    elif supply.room_bytes < supply.free_bytes:
        text += f"; a cgroup allows this job {format_size(supply.room_bytes)}"
    if not swap.swaps_at_its_limit:
        text += "; swappiness is 0, so a full cgroup does not swap"
        fixes.append(SWAPPINESS_COMMAND)
    return Finding("swap", text, bool(supply.room_bytes) and not fixes, tuple(fixes))


def _shared_memory(machine: Machine) -> Finding:
    if machine.shm_bytes is None:
        mount = "sudo mkdir -p /dev/shm && sudo mount -t tmpfs shm /dev/shm"
        return _shortfall("/dev/shm", "it is missing, and loader workers need it", mount)
    total_bytes, free_bytes = machine.shm_bytes
    used_bytes = total_bytes - free_bytes
    text = f"{format_size(free_bytes)} of {format_size(total_bytes)} is free"
    if used_bytes > machine.budget.bytes * _SHM_SHARE_WORTH_A_WORD:
        text += f"; its files hold {format_size(used_bytes)} of RAM, which no job can use"
        return _shortfall(
            "/dev/shm", text, "du -ah /dev/shm | sort -h | tail  # and remove what is stale"
        )
    if free_bytes < min(_LEAST_SHM_BYTES, machine.budget.bytes // 4):
        size = f"{max(1, machine.budget.bytes // 2 // GIB)}G"
        text += "; loader workers die of SIGBUS when it fills"
        if machine.pod:
            volume = f"emptyDir: {{medium: Memory, sizeLimit: {size}i}}  # mounted at /dev/shm"
            return _shortfall("/dev/shm", text, volume)
        return _shortfall(
            "/dev/shm",
            text,
            f"docker run --shm-size={size} ...",
            f"sudo mount -o remount,size={size} /dev/shm",
        )
    return Finding("/dev/shm", text)


def _slurm(machine: Machine) -> Finding:
    if (job := machine.slurm) is None:
        return Finding("Slurm", "not in a job")
    text, fixes = f"job {job.job_id}", []
    if job.allocation_bytes:
        enforced = "enforced by a cgroup" if job.is_enforced else "which no cgroup enforces"
        text += f" has {format_size(job.allocation_bytes)} on this node, {enforced}"
    elif not job.is_enforced:
        text += " has no memory of its own, so other jobs may take it"
        fixes.append("sbatch --mem=SIZE ...")
    if job.allows_requeue is False:
        text += "; it may not be requeued at its time limit"
        fixes.append(f"scontrol update JobId={shlex.quote(job.job_id)} Requeue=1")
    return Finding("Slurm", text, not fixes, tuple(fixes))


def _pod(pod: PodFacts) -> list[Finding]:
    grace = Finding(
        "pod's grace",
        f"it cannot be read from here. A save may take the {pod.grace_period_s:g} s of "
        f"--grace-period, and terminationGracePeriodSeconds is {POD_GRACE_S} unless you set it",
    )
    if not pod.losses:
        return [Finding("new pod", "the journal and this folder are on volumes"), grace]
    text = f"it would lose {'; and '.join(pod.losses)}"
    fix = "workingDir: /mnt/run  # where a persistentVolumeClaim is mounted"
    return [_shortfall("new pod", text, fix, "safelaunch --state-dir /mnt/run/state ..."), grace]


def hook_fit(library: str, version: str, patches: Sequence[PatchFit], status: int) -> HookFit:
    """Names the first problem in each module. `status` is that of the process that tried them."""
    own = [each for each in patches if each.library == library]
    problems: dict[str, str] = {}
    for each in own:
        if each.problem:
            subject = "a hook" if each.is_imported else "the hooks"
            problems.setdefault(each.module, f"{subject} in {each.module}: {each.problem}")
    failure = () if patches else (f"any hook: the imports ended with status {status}",)
    modules = tuple(sorted({each.module for each in own}))
    return HookFit(library, version, modules, (*problems.values(), *failure))


def _hooks(fit: HookFit) -> Finding:
    name = f"{fit.library} {fit.version}"
    if not fit.problems:
        return Finding("hooks", f"{name}: all fit")
    return _shortfall(
        "hooks",
        f"{name}: a job would go without {'; '.join(fit.problems)}",
        f"pip install --upgrade {fit.library}  # or safelaunch, if {fit.library} is the newer",
    )


def examine(machine: Machine) -> list[Finding]:
    return [
        _budget(machine),
        _containment(machine),
        *([_group_kill(machine, machine.cgroup)] if machine.cgroup else []),
        _swap(machine),
        _shared_memory(machine),
        _slurm(machine),
        *(_pod(machine.pod) if machine.pod else []),
        *map(_hooks, machine.hooks),
    ]
