"""Has loader workers obey SIGTERM, SIGUSR1 and SIGUSR2 only when their own rank sends them.

Slurm signals every process at once, and a worker's death would end its rank before the save.
Python's handlers cannot tell who sent a signal, so it is blocked in every thread, and one waits.
"""

import functools
import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from safelaunch.agent.hooks import on_import
from safelaunch.protocol import RANK_VARIABLE
from safelaunch.protocol.rescue import SAVE_SIGNALS

_STARTERS = ("from multiprocessing.spawn import", "from multiprocessing.forkserver import")


def _block() -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, SAVE_SIGNALS)


def _unblock() -> None:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, SAVE_SIGNALS)


def _unblock_for_programs() -> None:
    """A decoder that a data set starts would inherit the mask, and ignore `terminate()`."""
    import subprocess

    original = subprocess.Popen.__init__

    @functools.wraps(original)
    def start(*args: Any, **kwargs: Any) -> None:
        mask = signal.pthread_sigmask(signal.SIG_UNBLOCK, SAVE_SIGNALS)
        try:
            original(*args, **kwargs)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    subprocess.Popen.__init__ = start  # type: ignore[method-assign]


def _obey_only(rank_pid: int, has_rank: Callable[[], bool]) -> None:
    def wait() -> None:
        while signal.sigwaitinfo(SAVE_SIGNALS).si_pid != rank_pid and has_rank():
            pass
        os._exit(0)  # as torch's own handler does

    threading.Thread(target=wait, daemon=True).start()
    os.register_at_fork(after_in_child=_unblock)


def _shield_forked_workers(module: Any) -> None:
    original, rank_pid = module._worker_loop, os.getpid()

    @functools.wraps(original)
    def worker_loop(*args: Any, **kwargs: Any) -> Any:
        if os.getppid() == rank_pid:
            _block()  # a forked worker has no other thread yet
            _unblock_for_programs()
            _obey_only(rank_pid, lambda: os.getppid() == rank_pid)
        return original(*args, **kwargs)

    module._worker_loop = worker_loop


def install() -> None:
    on_import("torch.utils.data._utils.worker", _shield_forked_workers)


def install_in_child() -> None:
    """For `spawn`, and for `forkserver`, which is the default from Python 3.14.

    Their imports start threads, so the signals stay blocked from the first moment until the process
    shows what it is for. The fork server itself never needs them: it ends with its last client.
    """
    is_ranks_own = os.environ[RANK_VARIABLE].startswith(f"{os.getppid()}:")
    if not is_ranks_own or not any(each in word for word in sys.orig_argv for each in _STARTERS):
        return
    with suppress(AttributeError):
        import multiprocessing.process

        base: Any = multiprocessing.process.BaseProcess
        original, rank_pid = base._bootstrap, os.getppid()

        def bootstrap(process: Any, *args: Any, **kwargs: Any) -> Any:
            is_worker = getattr(getattr(process, "_target", None), "__name__", "") == "_worker_loop"
            if is_worker and getattr(process, "_parent_pid", None) == rank_pid:
                _obey_only(rank_pid, lambda: os.path.exists(f"/proc/{rank_pid}"))
            else:
                _unblock()
            return original(process, *args, **kwargs)

        base._bootstrap = bootstrap
        _unblock_for_programs()
        _block()
