"""The cgroup that we make for a job, beneath our own."""

import errno
import os
import signal
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from safelaunch.host.cgroups import Cgroup, own_cgroup, read_text
from safelaunch.host.held import make_held

# Drop page cache before swapping the job out: every step touches the weights and optimizer state.
SWAPPINESS = 10
_REMOVAL_TIMEOUT_S = 30


def _v1_controller(group: Cgroup) -> Any:
    from cgroupspy.controllers import MemoryController
    from cgroupspy.nodes import Node

    return MemoryController(Node(os.fsencode(group.path)))


class JobCgroup:
    def __init__(self, group: Cgroup, hold: int) -> None:
        self.group = group
        self.limit_bytes = 0
        self._hold = hold

    @classmethod
    def create(cls, name: str, limit_bytes: int) -> "JobCgroup":
        """Raises OSError, with the reason, where this user may not."""
        own = own_cgroup()
        if own is None:
            raise OSError(errno.ENOENT, "no memory controller is mounted")
        if own.version == 2 and "memory" not in read_text(own.path / "cgroup.subtree_control"):
            raise OSError(errno.EPERM, "the memory controller is not delegated")
        group = own.child(name)
        job_cgroup = cls(group, make_held(group.path, 0o755))
        try:
            job_cgroup.set_limit(limit_bytes)
            if group.version == 1:
                _v1_controller(group).swappiness = SWAPPINESS
        except OSError:
            job_cgroup.remove()
            raise
        return job_cgroup

    def set_limit(self, limit_bytes: int) -> None:
        if self.group.version == 1:
            _v1_controller(self.group).limit_in_bytes = limit_bytes
        else:
            (self.group.path / "memory.max").write_text(str(limit_bytes))
        self.limit_bytes = limit_bytes

    def join(self) -> None:
        """Move the calling process in."""
        (self.group.path / "cgroup.procs").write_text(str(os.getpid()))

    def remove(self) -> None:
        remove_cgroup(self.group.path)
        os.close(self._hold)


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
