"""The cgroup that we make for a job, by the strongest means to be had here."""

import errno
import os
import signal
import time
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path

from msgspec import Struct

from safelaunch.host.files import read_text
from safelaunch.host.held import make_held
from safelaunch.memory.cgroups import v1 as cgroup_v1
from safelaunch.memory.cgroups import v2 as cgroup_v2
from safelaunch.memory.cgroups.reading import Cgroup, own_cgroup
from safelaunch.memory.cgroups.v2 import is_systemds
from safelaunch.protocol.debug import log_swallowed, suppress

_REMOVAL_TIMEOUT_S = 30


def home_cgroup() -> Cgroup | None:
    """Where a job's group goes."""
    own = own_cgroup()
    return own and cgroup_v2.home_of(own)


class JobCgroup:
    def __init__(self, home: Cgroup, name: str) -> None:
        self.group = home.child(name)
        self._home = home
        self._backend = cgroup_v1 if home.version == 1 else cgroup_v2
        self._hold = make_held(self.group.path, 0o755)

    @classmethod
    def create(cls, name: str, limit_bytes: int) -> "JobCgroup":
        """Raises OSError, with the reason, where this user may not."""
        home = home_cgroup()
        if home is None:
            raise OSError(errno.ENOENT, "no memory controller is mounted")
        if home.version == 1:
            cgroup_v1.check_parent(home)
        with cgroup_v2.room_for_a_child(home) if home.version == 2 else nullcontext():
            job_cgroup = cls(home, name)
        try:
            job_cgroup.set_limits(limit_bytes, swap_bytes=None)
        except OSError:
            job_cgroup.remove()
            raise
        return job_cgroup

    @property
    def can_limit_swap(self) -> bool:
        return bool(self._backend.accounts_for_swap(self.group))

    def set_limits(self, limit_bytes: int, swap_bytes: int | None) -> None:
        """None leaves swap to the limits above us."""
        self._backend.set_limits(self.group, limit_bytes, swap_bytes)

    def kill_as_a_group(self, is_wanted: bool = True) -> None:
        """Where the kernel can: v2, from Linux 4.19."""
        if self.group.read("memory.oom.group"):
            (self.group.path / "memory.oom.group").write_text(str(int(is_wanted)))

    def join(self) -> None:
        """Move the calling process in."""
        (self.group.path / "cgroup.procs").write_text(str(os.getpid()))

    def clear(self) -> None:
        """A killed job may have left groups of its own, which on v2 would keep the next one out."""
        if self.group.version == 2 and cgroup_v2.limits_children(self.group):
            for child in filter(Path.is_dir, self.group.path.iterdir()):
                remove_cgroup(child)
            cgroup_v2.stop_limiting_children(self.group)

    def remove(self) -> None:
        remove_cgroup(self.group.path)
        os.close(self._hold)
        cgroup_v2.merge_if_idle(self._home)


def remove_cgroup(path: Path) -> None:
    """Kill what is in a group of ours, and remove it with any groups that the job made."""
    deadline_s = time.monotonic() + _REMOVAL_TIMEOUT_S
    while path.exists() and time.monotonic() < deadline_s:
        for folder, _, _ in os.walk(path, topdown=False):
            # A process in another PID namespace is listed as 0, which kill() reads as "us".
            for pid in filter(None, map(int, read_text(Path(folder, "cgroup.procs")).split())):
                with suppress(OSError):
                    os.kill(pid, signal.SIGKILL)
            try:
                os.rmdir(folder)
            except OSError as error:
                log_swallowed()
                if error.errno not in (errno.EBUSY, errno.ENOENT):
                    return
                time.sleep(0.01)


class Choice(Struct, frozen=True):
    kind: str  # "cgroup", "scope" or "watchdog"
    cgroup: JobCgroup | None = None
    obstacle: str = ""  # to a cgroup


def _child(name: str, limit_bytes: int, environ: Mapping[str, str]) -> Choice:
    return Choice("cgroup", JobCgroup.create(name, limit_bytes))


def _scope(name: str, limit_bytes: int, environ: Mapping[str, str]) -> Choice | None:
    if (home := home_cgroup()) is None or home.version == 1:
        return None
    from safelaunch.memory.cgroups.scope import enter_scope, manager_for

    if (manager := manager_for(home, environ)) is None:
        return None
    enter_scope(name, home, manager)
    return Choice("scope", JobCgroup.create(name, limit_bytes))


def choose(name: str, limit_bytes: int, environ: Mapping[str, str]) -> Choice:
    home, obstacles = home_cgroup(), []
    # systemd stops a scope that is not delegated at its first OOM kill, and us with it.
    is_undelegated = home is not None and home.version == 2 and is_systemds(home)
    for attempt in (_scope, _child) if is_undelegated else (_child, _scope):
        try:
            if choice := attempt(name, limit_bytes, environ):
                return choice
        except OSError as error:
            log_swallowed()
            obstacles.append(str(error.strerror))
    return Choice("watchdog", obstacle="; ".join(obstacles))
