"""Folders that one live process holds, and the proof that a holder has died."""

import json
import os
import socket
import tempfile
from collections.abc import Iterator
from pathlib import Path

from safelaunch.host import identity, mounts
from safelaunch.host.processes import boot_id
from safelaunch.protocol import locks
from safelaunch.protocol.debug import suppress

CGROUP_NOTE = "cgroup"
SWAP_FILE_NOTE = "swap-file"
_HOLDER_NOTE = "holder-1.json"  # the number is the format's
_MOST_TEMP_PATH_BYTES = 60  # a socket's whole path must fit in 108
_LONGEST_SWEEP_S = 5  # of a folder that is still empty


def make_held(path: Path, mode: int) -> int:
    """Make the folder, and hold it until the returned descriptor is closed."""
    while True:
        path.mkdir(mode)
        with suppress(FileNotFoundError):
            descriptor = os.open(path, os.O_RDONLY)
            with suppress(OSError):  # where locks fail, no sweep goes by them
                locks.lock_within(descriptor, _LONGEST_SWEEP_S)
            if path.exists():  # another launch's sweep may have come in between
                return descriptor
            os.close(descriptor)


def sign(folder: Path) -> None:
    """Say whose it is, since a lock on a shared folder shows only on the holder's machine."""
    holder = {
        "host": socket.gethostname(),
        "boot_id": boot_id(),
        "pid_scope": identity.pid_scope(),
        "pid": os.getpid(),
        "start_ticks": identity.start_ticks(os.getpid()),
    }
    (folder / _HOLDER_NOTE).write_text(json.dumps(holder))


def is_held(path: Path) -> bool:
    """True too when we cannot tell."""
    return path.is_dir() and locks.is_locked(path) is not False


def _has_holder_died(folder: Path, is_locked: bool | None) -> bool:
    # A cgroup has no note, nor has a folder of release 0.1.
    with suppress(OSError, ValueError, KeyError, TypeError):
        holder = json.loads((folder / _HOLDER_NOTE).read_bytes())
        is_alive = identity.is_alive(holder["pid_scope"], holder["pid"], holder["start_ticks"])
        if is_alive is not None:
            return not is_alive
        if holder["host"] != socket.gethostname() and holder["boot_id"] != boot_id():
            return False  # other machines may mount this disk of ours
    return is_locked is False and mounts.is_local(folder)


def abandoned(parent: Path, pattern: str) -> Iterator[Path]:
    """This user's folders whose holder is proved to have died, and to have run on this machine."""
    for path in parent.glob(pattern):
        is_ours = False
        with suppress(OSError):
            is_ours = path.lstat().st_uid == os.geteuid() and not path.is_symlink()
        if is_ours and path.is_dir():
            with locks.probed(path, alone=True) as is_locked:
                if _has_holder_died(path, is_locked):
                    yield path


def temp_folder() -> Path:
    folder = tempfile.gettempdir()
    return Path(folder if len(os.fsencode(folder)) <= _MOST_TEMP_PATH_BYTES else "/tmp")


def note(name: str, kind: str, path: Path) -> None:
    """Tell the janitor of this launch about something that lies where it would not look."""
    with suppress(OSError):
        (temp_folder() / name / kind).write_bytes(bytes(path))
