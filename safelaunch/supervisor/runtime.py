"""What a launch makes outside the user's folders, and its removal after any ending.

Run as a module, this is the janitor: it sweeps up after a supervisor that was killed.
"""

import os
import secrets
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from safelaunch.errors import UsageError
from safelaunch.host.held import (
    CGROUP_NOTE,
    SWAP_FILE_NOTE,
    abandoned,
    make_held,
    sign,
    temp_folder,
)
from safelaunch.loading.scratch import scratch_parents
from safelaunch.memory.cgroups.job import home_cgroup, remove_cgroup
from safelaunch.memory.cgroups.v2 import merge_if_idle
from safelaunch.protocol import RUNTIME_DIR_VARIABLE
from safelaunch.protocol.debug import log_swallowed, suppress
from safelaunch.protocol.process import BUILD_LOCK_PREFIX

_NAME_PATTERN = "safelaunch-" + "[0-9a-f]" * 16
_SCRATCH_LIST = "scratch"
_JANITOR = 'trap "" TERM HUP INT USR1 USR2; read -r _ || exec "$@"'
_JANITOR_EXIT_S = 5


def _kill_processes_of(runtime_folder: Path) -> None:
    mark = os.fsencode(f"{RUNTIME_DIR_VARIABLE}={runtime_folder}")
    for pid in filter(str.isdecimal, os.listdir("/proc")):
        with suppress(OSError):
            if mark in Path("/proc", pid, "environ").read_bytes().split(b"\0"):
                os.kill(int(pid), signal.SIGKILL)


def _remove_runtime_folder(folder: Path) -> None:
    parents = scratch_parents()  # for a folder that has vanished, with its list
    with suppress(OSError):
        listed = (folder / _SCRATCH_LIST).read_bytes().split(b"\0")
        parents = [Path(os.fsdecode(parent)) for parent in listed if parent]
    for parent in parents:
        shutil.rmtree(parent / f"{folder.name}-weights", ignore_errors=True)
    shutil.rmtree(folder, ignore_errors=True)


def _noted(folder: Path, kind: str) -> Path | None:
    try:
        return Path(os.fsdecode((folder / kind).read_bytes()))
    except OSError:
        log_swallowed()
        return None


def release_build_locks(runtime_folder: Path) -> None:
    """Those that the job held when it died. Call this only once none of its processes is left."""
    links = []
    with suppress(OSError):  # a janitor may be removing the folder
        links = list(runtime_folder.glob(f"{BUILD_LOCK_PREFIX}*"))
    for link in links:
        with suppress(OSError):
            lock = link.readlink()
            link.unlink()
            lock.unlink()


def _remove_noted(folder: Path) -> None:
    release_build_locks(folder)
    if (group := _noted(folder, CGROUP_NOTE)) and group.name == folder.name:
        remove_cgroup(group)
    if path := _noted(folder, SWAP_FILE_NOTE):
        from safelaunch.memory.swap_file import remove_if_abandoned

        remove_if_abandoned(path)


def _clear(folder: Path) -> None:
    _kill_processes_of(folder)
    _remove_noted(folder)
    _remove_runtime_folder(folder)


def sweep() -> None:
    """Clear what this user's dead supervisors left on this machine."""
    if home := home_cgroup():
        for group in abandoned(home.path, _NAME_PATTERN):
            remove_cgroup(group)
        merge_if_idle(home)
    for folder in abandoned(temp_folder(), _NAME_PATTERN):
        with suppress(OSError):  # what others left must not end this launch
            _clear(folder)


class Runtime:
    """A launch's private folder, with the socket and the lifelines, and its janitor."""

    def __init__(self) -> None:
        self.name = f"safelaunch-{secrets.token_hex(8)}"
        self.scratch_name = f"{self.name}-weights"
        self.folder = temp_folder() / self.name
        self._hold = make_held(self.folder, 0o700)
        self._describe()
        # A shell does the waiting, at a tenth of Python's memory. It reads end-of-file if we die.
        self._janitor = subprocess.Popen(
            ["/bin/sh", "-c", _JANITOR, "janitor", sys.executable, "-m", __name__, self.folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd=Path(__file__).parents[2],
            start_new_session=True,
        )

    def _describe(self) -> None:
        sign(self.folder)
        (self.folder / _SCRATCH_LIST).write_bytes(b"\0".join(map(os.fsencode, scratch_parents())))

    def restore(self, say: Callable[[str], None]) -> None:
        """Before each attempt, since cleaners of temporary files do not ask."""
        with suppress(OSError):
            if os.path.samestat(os.fstat(self._hold), self.folder.lstat()):
                return
        try:
            self.folder.parent.mkdir(parents=True, exist_ok=True)
            lost, self._hold = self._hold, make_held(self.folder, 0o700)
            os.close(lost)
            self._describe()
        except OSError as error:
            raise UsageError(
                f"something has removed {self.folder}, and it cannot be made again "
                f"({error.strerror})\nset TMPDIR to a folder on this machine's own disk"
            ) from error
        say(f"something has removed {self.folder}: it is made again")

    def close(self) -> None:
        _remove_noted(self.folder)  # whatever could not be removed in its turn
        _remove_runtime_folder(self.folder)
        os.close(self._hold)
        with suppress(subprocess.TimeoutExpired):
            self._janitor.communicate(b"\n", _JANITOR_EXIT_S)
        self._janitor.kill()  # if it has been stopped


if __name__ == "__main__":
    _clear(Path(sys.argv[1]))  # its supervisor's own, so the end of input is proof enough
    sweep()
