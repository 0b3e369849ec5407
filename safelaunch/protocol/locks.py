"""File locks, which some file systems refuse and others grant to all who ask."""

import errno
import fcntl
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from safelaunch.protocol.debug import log_swallowed, suppress

_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.0001, 0.02
_FOR_A_LOCK = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK


class StillHeldError(OSError):
    """Not a TimeoutError, which a script's own alarm may raise."""


def lock_within(
    descriptor: int,
    timeout_s: float,
    lock: Callable[[int, int], None] | None = None,
    sign_of_work: Callable[[], object] = lambda: None,
) -> None:
    """With `flock` by default. Each change of `sign_of_work` begins the timeout anew.

    Raises StillHeldError if another process keeps the lock, or OSError where there are no locks.
    """
    seen, waited_s, pause_s = sign_of_work(), 0.0, _FIRST_PAUSE_S
    while True:
        try:
            return (lock or fcntl.flock)(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):  # POSIX allows either
            if seen != (seen := sign_of_work()):
                waited_s = 0
            if waited_s >= timeout_s:
                why = f"another process has held a lock for {timeout_s:g} s"
                raise StillHeldError(errno.ETIMEDOUT, why) from None
        time.sleep(pause_s)
        waited_s += pause_s  # not by the clock, which goes on while a whole job is suspended
        pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)


def lock_after_writer(descriptor: int, silence_s: float) -> None:
    """Waits for as long as the holder goes on writing to the file, or touching it."""
    lock_within(descriptor, silence_s, sign_of_work=lambda: os.fstat(descriptor).st_mtime_ns)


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
