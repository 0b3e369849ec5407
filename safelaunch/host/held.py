"""Folders that one live process holds. The kernel drops the hold when that process dies."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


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
        return False
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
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
            continue
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            pass
        else:
            if os.fstat(descriptor).st_uid == os.geteuid():
                yield path
        finally:
            os.close(descriptor)
