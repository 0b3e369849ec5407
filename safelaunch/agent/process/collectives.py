"""What a rank's process groups show of their collectives, read from a thread of ours.

NCCL is asynchronous: a rank waits at its next sync, and its stack shows no collective. Both
readings are plain fields on the host. Neither starts a collective or touches a device.
"""

import atexit
import functools
import signal
import sys
import time
from _thread import allocate_lock, start_new_thread  # scripts that join every thread miss these
from collections.abc import Callable
from typing import Any

from safelaunch.agent.link import link
from safelaunch.protocol.debug import suppress
from safelaunch.protocol.process import CollectiveError, CollectiveFailed

# NCCL's watchdog notes an error, and by default sleeps for 60 s before it aborts the process.
_LOOK_EVERY_S = 1.0

# A thread that comes back from torch's C++ while Python exits would abort the process.
_in_torch = allocate_lock()


def start_thread(function: Callable[..., None], *args: Any) -> None:
    """It inherits the mask, and so takes no signal that the script is waiting for."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        start_new_thread(function, args)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def install() -> None:
    atexit.register(_in_torch.acquire, timeout=1)  # a forked child may have inherited it held


def _groups() -> dict[Any, str]:
    world = getattr(sys.modules.get("torch.distributed.distributed_c10d"), "_world", None)
    return dict(getattr(world, "pg_names", {}))


def started_by_group() -> dict[str, int]:
    """How many collectives this rank has started. A group's name is the same on every rank."""
    counts = {}
    with _in_torch:
        for group, name in _groups().items():
            with suppress(Exception):  # only some backends count
                counts[name] = int(group._get_sequence_number_for_group())
    return counts


def _error_readers() -> list[Callable[[], Any]]:
    readers = []
    for group in _groups():
        with suppress(Exception):
            backends = map(group._get_backend, group._device_types)
            readers += [each.get_error for each in backends if hasattr(each, "get_error")]
    return readers


def _first_error() -> str | None:
    names = set()
    with _in_torch:
        for read in _error_readers():
            with suppress(Exception):
                names.add(read().name)
    return next(filter(names.__contains__, (CollectiveError.TIMEOUT, CollectiveError.FAULT)), None)


def _watch() -> None:
    error, beats = None, -1
    while error is None and (slot := link.slot):
        before, beats = beats, slot.beats
        if beats == before and (error := _first_error()):
            link.tell(CollectiveFailed(error))
        time.sleep(_LOOK_EVERY_S)


@functools.cache
def _start_watching() -> None:
    start_thread(_watch)


def watch_for_errors() -> None:
    """Once there is a backend that keeps them, as NCCL does in newer versions of torch."""
    if _error_readers():
        _start_watching()
