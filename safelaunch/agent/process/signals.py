"""Holds SIGTERM, SIGHUP, SIGUSR1 and SIGUSR2 back from the job's processes until a save is done.

Slurm signals every process at once. A launcher would then end its ranks within seconds, and a
loader worker's death would end its rank.

Ranks and launchers use handlers, since the programs that a script starts would inherit a mask or
SIG_IGN. A worker obeys only its own rank. Python's handlers cannot tell who sent a signal, so there
it is blocked in every thread, and one waits.
"""

import errno
import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from safelaunch.agent import patches
from safelaunch.agent.features import (
    Feature,
    is_off,
)
from safelaunch.agent.hooks import apply
from safelaunch.agent.link import link
from safelaunch.protocol import RANK_VARIABLE
from safelaunch.protocol.debug import log_swallowed, suppress
from safelaunch.protocol.emergency import ENDING_SIGNALS, SAVE_SIGNALS

_LAUNCHER_FOLDERS = ("/accelerate/commands/", "/torch/distributed/", "/deepspeed/launcher/")

_set_handler = signal.signal
_get_handler = signal.getsignal
_wanted: dict[int, Any] = {}  # the program's own handlers, which ours calls
_rank_pid = os.getpid()  # as a forked worker sees it
_STARTERS = ("from multiprocessing.spawn import", "from multiprocessing.forkserver import")


def _is_launchers(handler: Any) -> bool:
    source = getattr(getattr(handler, "__code__", None), "co_filename", "")
    return any(folder in source for folder in _LAUNCHER_FOLDERS)


def _is_own(handler: Any) -> bool:
    return callable(handler) and not _is_launchers(handler)


def _leave_lost_terminal() -> None:
    """After a hang-up, the script's next `print` would raise before it has saved."""
    for descriptor in (1, 2):
        try:
            os.write(descriptor, b"")
        except OSError as error:
            log_swallowed()
            if error.errno == errno.EIO:
                os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)


def _defer_or_deliver(number: int, frame: Any) -> None:
    handler, slot = _wanted.get(number), link.slot
    # A program that handles a signal has its own meaning for it. Only a rank's exit must wait.
    must_wait = not _is_own(handler) or (number in ENDING_SIGNALS and link.rank_info)
    if slot and slot.defers_signals and must_wait:
        slot.deferred_signal = number
        _leave_lost_terminal()
    elif callable(handler):
        handler(number, frame)
    else:
        _set_handler(number, signal.SIG_DFL)
        os.kill(os.getpid(), number)


def _intercept(number: int, handler: Any) -> None:
    _set_handler(number, _defer_or_deliver if handler != signal.SIG_IGN else handler)
    _wanted[number] = handler
    if link.slot:
        link.slot.own_handlers = sum(1 << each for each in _wanted if _is_own(_wanted[each]))


def _is_handled_in_c(number: int) -> bool:
    """As by `faulthandler.register`, of which Python's own table knows nothing."""
    with suppress(OSError), open("/proc/self/status", "rb") as status:
        caught = next((line.split()[1] for line in status if line.startswith(b"SigCgt")), b"0")
        return bool(int(caught, 16) >> (number - 1) & 1)
    return False


def intercept_save_signals() -> None:
    """Each is delivered as usual until the supervisor has this process defer them."""
    if is_off(Feature.SIGNALS):
        return
    with suppress(ValueError):  # only the main thread may set handlers
        for number in SAVE_SIGNALS:
            handler = _get_handler(number)
            if handler in (None, _defer_or_deliver) or (
                handler == signal.SIG_DFL and _is_handled_in_c(number)
            ):
                continue
            _intercept(number, handler)


def _restore_handlers() -> None:
    """In a forked child, where `Pool.terminate()` would otherwise hang."""
    for number, handler in _wanted.items():
        if _get_handler(number) is _defer_or_deliver:
            _set_handler(number, handler)
    _wanted.clear()


def program_gets_handler(original: Callable[[int], Any], number: int) -> Any:
    handler = original(number)
    return _wanted[number] if handler is _defer_or_deliver else handler


def program_sets_handler(original: Callable[..., Any], number: int, handler: Any) -> Any:
    before = signal.getsignal(number)
    if number == signal.SIGHUP and before == signal.SIG_IGN and _is_launchers(handler):
        return before  # it would undo nohup
    if number not in _wanted or not (callable(handler) or handler in list(signal.Handlers)):
        return original(number, handler)
    _intercept(number, handler)
    return before


def starts_a_program(original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    original(*args, **kwargs)
    if link.rank_info is None:  # so it may be a launcher
        intercept_save_signals()


def install() -> None:
    os.register_at_fork(after_in_child=_restore_handlers)


def _block() -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, SAVE_SIGNALS)


def _unblock() -> None:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, SAVE_SIGNALS)


def _unblock_for_programs() -> None:
    """A decoder that a data set starts would inherit the mask, and ignore `terminate()`."""
    import subprocess  # noqa: F401 (a worker has no import hook)

    def start(original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, ())
        with ExitStack() as undo:
            # One that comes meanwhile must not end the worker. The program's exec drops a handler.
            for number in mask.intersection(SAVE_SIGNALS):
                if _get_handler(number) not in (signal.SIG_IGN, None):
                    with suppress(ValueError):  # only the main thread may set handlers
                        undo.callback(_set_handler, number, _set_handler(number, lambda *_: None))
            undo.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
            _unblock()
            original(*args, **kwargs)

    apply(patches.WORKER_STARTS_PROGRAM, start)


def _obey_only(rank_pid: int, has_rank: Callable[[], bool]) -> None:
    def wait() -> None:
        while signal.sigwaitinfo(SAVE_SIGNALS).si_pid != rank_pid and has_rank():
            pass
        os._exit(0)  # as torch's own handler does

    threading.Thread(target=wait, daemon=True).start()
    os.register_at_fork(after_in_child=_unblock)


def worker_loop(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if os.getppid() == _rank_pid:
        _block()  # a forked worker has no other thread yet
        _unblock_for_programs()
        _obey_only(_rank_pid, lambda: os.getppid() == _rank_pid)
    return original(*args, **kwargs)


def install_in_child() -> None:
    """For `spawn`, and for `forkserver`, which is the default from Python 3.14.

    Their imports start threads, so the signals stay blocked from the first moment until the process
    shows what it is for. The fork server itself never needs them: it ends with its last client.
    """
    is_ranks_own = os.environ[RANK_VARIABLE].startswith(f"{os.getppid()}:")
    if not is_ranks_own or not any(each in word for word in sys.orig_argv for each in _STARTERS):
        return
    import multiprocessing.process  # noqa: F401 (a worker has no import hook)

    rank_pid = os.getppid()

    def bootstrap(original: Callable[..., Any], process: Any, /, *args: Any, **kwargs: Any) -> Any:
        is_worker = getattr(getattr(process, "_target", None), "__name__", "") == "_worker_loop"
        if is_worker and getattr(process, "_parent_pid", None) == rank_pid:
            _obey_only(rank_pid, lambda: os.path.exists(f"/proc/{rank_pid}"))
        else:
            _unblock()
        return original(process, *args, **kwargs)

    _unblock_for_programs()
    apply(patches.CHILD_BOOTSTRAP, bootstrap)
    if not is_off(Feature.WORKER_SIGNALS):
        _block()
