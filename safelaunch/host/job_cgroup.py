"""The cgroup that we make for a job, beneath our own."""

import errno
import os
import signal
import time
from contextlib import nullcontext, suppress
from pathlib import Path

from safelaunch.host import cgroup_v1, cgroup_v2
from safelaunch.host.cgroups import Cgroup, own_cgroup, read_text
from safelaunch.host.held import make_held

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
                if error.errno not in (errno.EBUSY, errno.ENOENT):
                    return
                time.sleep(0.01)
