"""File locks, which some file systems refuse and others grant to all who ask."""

import errno
import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from safelaunch.protocol.debug import log_swallowed, suppress

_POLL_S = 0.005
_FOR_A_LOCK = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK


def lock_within(descriptor: int, timeout_s: float) -> None:
    """Raises OSError where there are no locks, or if another process keeps this one."""
    deadline_s = time.monotonic() + timeout_s
    while True:
        with suppress(BlockingIOError):
            return fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if time.monotonic() >= deadline_s:
            raise OSError(errno.ETIMEDOUT, f"another launch has held a lock for {timeout_s:g} s")
        time.sleep(_POLL_S)


def keeps_others_out(path: Path) -> bool:
    """Whether the lock that we hold on this file does anything."""
    with suppress(OSError):
        descriptor = os.open(path, _FOR_A_LOCK)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            log_swallowed()
            return True
        finally:
            os.close(descriptor)
    return False


@contextmanager
def probed(path: Path, *, alone: bool = False) -> Iterator[bool | None]:
    """Whether someone holds its lock, or None if locks do not work there.

    A free lock is ours inside the block, and shared with other probes unless `alone`.
    """
    with ExitStack() as stack:
        try:
            descriptor = os.open(path, _FOR_A_LOCK)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, (fcntl.LOCK_EX if alone else fcntl.LOCK_SH) | fcntl.LOCK_NB)
            is_same_file = os.path.samestat(os.fstat(descriptor), path.lstat())
            is_locked = False if is_same_file and keeps_others_out(path) else None
        except OSError as error:
            log_swallowed()
            is_locked = True if isinstance(error, BlockingIOError) else None
        yield is_locked


def is_locked(path: Path) -> bool | None:
    with probed(path) as answer:
        return answer
