"""Dying with the supervisor, and telling it how this process and its ranks end."""

import atexit
import fcntl
import os
import signal
import sys
from collections.abc import Callable
from typing import Any

from safelaunch.agent.hooks import on_import, stepping_aside, wrap
from safelaunch.agent.link import link
from safelaunch.protocol.process import ChildExited, Goodbye, Raised

_MOST_EXCEPTION_CHARACTERS = 300


def die_with_supervisor(lifeline_path: str) -> None:
    """Have the kernel kill us when the FIFO's only writer, the supervisor, is gone.

    A watcher thread would fail while C code holds the GIL, and PDEATHSIG behind a shell wrapper.
    """
    descriptor = os.open(lifeline_path, os.O_RDONLY | os.O_NONBLOCK)
    fcntl.fcntl(descriptor, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)


def _report_exception(original: Callable[..., None], kind: type, error: Any, trace: Any) -> None:
    with stepping_aside("the exception's text"):
        link.tell(Raised(kind.__name__, str(error)[:_MOST_EXCEPTION_CHARACTERS]))
    original(kind, error, trace)


def _report_quick_exit(original: Callable[[int], None], status: int) -> None:
    link.tell(Goodbye())
    original(status)


def _report_child(original: Callable[..., None], child: Any, *args: Any, **kwargs: Any) -> None:
    original(child, *args, **kwargs)
    if link.rank_info is None and child.returncode:
        link.tell(ChildExited(child.pid, child.returncode))


def report_endings() -> None:
    atexit.register(link.tell, Goodbye())  # registered first, so it runs last
    wrap(sys, "excepthook", _report_exception)
    wrap(os, "_exit", _report_quick_exit)
    # Every launcher starts its ranks through subprocess, and none passes their status on.
    on_import("subprocess", lambda module: wrap(module.Popen, "_handle_exitstatus", _report_child))
