"""Asking systemd for a delegated scope, where leaving our own cgroup escapes nothing."""

import errno
import os
import shutil
import subprocess
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from safelaunch.host.files import read_text
from safelaunch.memory.cgroups.reading import Cgroup, own_cgroup

_TIMEOUT_S = 10
_INFINITY = (1 << 64) - 1
# Each of these reads "max ..." or nothing while it limits nothing.
_LIMIT_FILES = (
    *("memory.max", "memory.high", "memory.swap.max", "memory.swap.high"),
    *("cpu.max", "cpuset.cpus", "cpuset.mems", "io.max"),
)
# A container's scope also filters devices, which no file shows, and must keep its processes.
_SANDBOX_PREFIXES = ("docker-", "libpod-", "nerdctl-", "apptainer-", "snap.", "app-flatpak-")


@dataclass(frozen=True)
class Manager:
    """The systemd that could make a scope beside our own."""

    bus: Path
    slice_name: str | None  # None: its default


def is_limited(group: Cgroup) -> bool:
    return any(group.read(name).partition(" ")[0] not in ("", "max") for name in _LIMIT_FILES)


def manager_for(home: Cgroup, environ: Mapping[str, str], root: Path = Path("/")) -> Manager | None:
    """None unless the new scope would lie under every limit that `home` does."""
    name, parent = home.path.name, home.path.parent
    if (
        home.version == 1
        or home.path.suffix != ".scope"
        or parent.suffix != ".slice"
        or not home.name.startswith("/user.slice/")
        or name.startswith(_SANDBOX_PREFIXES)
        or "SLURM_JOB_ID" in environ
        or is_limited(home)
        # From another PID namespace, our number would name some other process.
        or read_text(root / "proc/1/comm").strip() != "systemd"
    ):
        return None
    uid = os.geteuid()
    users_bus = Path(f"/run/user/{uid}/bus")
    above = [group for group in home.lineage() if group.path.name.startswith("user@")]
    if above:
        is_ours = above[0].path.name == f"user@{uid}.service"
        return Manager(users_bus, parent.name) if is_ours and _has_memory(above[0]) else None
    if uid == 0:
        return Manager(Path("/run/dbus/system_bus_socket"), parent.name)
    service = Cgroup(2, home.mount, parent / f"user@{uid}.service")
    # A limit that binds the user's services alone must not come to bind the job.
    return Manager(users_bus, None) if _has_memory(service) and not is_limited(service) else None


def _has_memory(group: Cgroup) -> bool:
    return "memory" in group.read("cgroup.controllers").split()


def enter_scope(name: str, home: Cgroup, manager: Manager) -> None:
    """Move this process alone. Raises OSError, with the reason.

    The janitor stays behind, and so keeps the login session open: with no session left, systemd
    would stop the user's manager at logout, and a job under `nohup` with it.
    """
    busctl = shutil.which("busctl")
    if not busctl or not manager.bus.is_socket():
        raise OSError(errno.ENOENT, "systemd's bus cannot be reached")
    unit = f"{name}.scope"
    most_tasks = home.read("pids.max")
    properties = [
        ("Description", "s", "safelaunch"),
        ("PIDs", "au", "1", str(os.getpid())),
        ("Delegate", "b", "true"),  # or systemd would stop the scope at the first OOM kill
        ("CollectMode", "s", "inactive-or-failed"),
        ("TasksMax", "t", most_tasks if most_tasks.isdecimal() else str(_INFINITY)),
        *([("Slice", "s", manager.slice_name)] if manager.slice_name else []),
    ]
    call = [
        *(busctl, f"--address=unix:path={manager.bus}", f"--timeout={_TIMEOUT_S}", "call", "--"),
        *("org.freedesktop.systemd1", "/org/freedesktop/systemd1"),
        *("org.freedesktop.systemd1.Manager", "StartTransientUnit", "ssa(sv)a(sa(sv))"),
        *(unit, "fail", str(len(properties)), *(word for each in properties for word in each), "0"),
    ]
    try:
        answer = subprocess.run(
            call, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=2 * _TIMEOUT_S
        )
    except subprocess.TimeoutExpired as error:
        raise OSError(errno.ETIMEDOUT, "systemd does not answer") from error
    if answer.returncode:
        raise OSError(errno.EPERM, f"systemd made no scope: {' '.join(answer.stderr.split())}")
    deadline_s = time.monotonic() + _TIMEOUT_S
    while (own := own_cgroup()) is None or own.path.name != unit:
        if time.monotonic() > deadline_s:
            raise OSError(errno.ETIMEDOUT, "systemd did not start the scope")
        time.sleep(0.005)
