"""Folders that one live process holds. The kernel drops the hold when that process dies."""

import fcntl
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from safelaunch.protocol.debug import log_swallowed, suppress

CGROUP_NOTE = "cgroup"
SWAP_FILE_NOTE = "swap-file"
_MOST_TEMP_PATH_BYTES = 60  # a socket's whole path must fit in 108


def make_held(path: Path, mode: int) -> int:
    """Make the folder, and hold it until the returned descriptor is closed."""
    while True:
        path.mkdir(mode)
        with suppress(FileNotFoundError):
            descriptor = os.open(path, os.O_RDONLY)
            with suppress(OSError):  # where nobody can lock, nobody sweeps either
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            if path.exists():  # another launch's sweep may have come in between
                return descriptor
            os.close(descriptor)


def is_held(path: Path) -> bool:
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    except OSError:
        log_swallowed()
        return False
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        log_swallowed()
        return True
    finally:
        os.close(descriptor)
    return False


def abandoned(parent: Path, pattern: str) -> Iterator[Path]:
    """This user's folders whose holder has died. Each is held while the caller clears it."""
    for path in parent.glob(pattern):
        try:
            descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        except OSError:
            log_swallowed()
            continue
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            log_swallowed()
        else:
            if os.fstat(descriptor).st_uid == os.geteuid():
                yield path
        finally:
            os.close(descriptor)


def temp_folder() -> Path:
    folder = tempfile.gettempdir()
    return Path(folder if len(os.fsencode(folder)) <= _MOST_TEMP_PATH_BYTES else "/tmp")


def note(name: str, kind: str, path: Path) -> None:
    """Tell the janitor of this launch about something that lies where it would not look."""
    with suppress(OSError):
        (temp_folder() / name / kind).write_bytes(bytes(path))
