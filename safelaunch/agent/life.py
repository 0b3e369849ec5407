"""Dying with the supervisor, and telling it how this process and its ranks end."""

import atexit
import fcntl
import os
import signal
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from safelaunch.agent.hooks import on_import, stepping_aside, wrap
from safelaunch.agent.link import link
from safelaunch.protocol.process import ChildExited, Goodbye, Raised

_MOST_EXCEPTION_CHARACTERS = 600
_CHECKPOINT_LOADERS = (
    "_load_from_checkpoint",
    "_load_optimizer_and_scheduler",
    "_load_rng_state",
    "_load_scaler",
    "deepspeed_load_checkpoint",
    "load_state",
)


def die_with_supervisor(lifeline_path: str) -> None:
    """Have the kernel kill us when the FIFO's only writer, the supervisor, is gone.

    A watcher thread would fail while C code holds the GIL, and PDEATHSIG behind a shell wrapper.
    """
    descriptor = os.open(lifeline_path, os.O_RDONLY | os.O_NONBLOCK)
    fcntl.fcntl(descriptor, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)


def _text_of(error: BaseException) -> str:
    """With what led to it: torch answers a full disk with a second, obscure error."""
    texts = [str(error)]
    if earlier := error.__cause__ or error.__context__:
        texts.append(f"(after {type(earlier).__name__}: {earlier})")
    half = _MOST_EXCEPTION_CHARACTERS // 2  # a worker's error comes at the end of its traceback
    return " ".join(
        text if len(text) <= 2 * half else f"{text[:half]} ... {text[-half:]}" for text in texts
    )


def _was_loading_checkpoint(trace: Any) -> bool:
    while trace and trace.tb_frame.f_code.co_name not in _CHECKPOINT_LOADERS:
        trace = trace.tb_next
    return trace is not None


def _report_exception(original: Callable[..., None], kind: type, error: Any, trace: Any) -> None:
    with stepping_aside("the exception's text"):
        link.tell(Raised(kind.__name__, _text_of(error), _was_loading_checkpoint(trace)))
    original(kind, error, trace)


def _report_quick_exit(original: Callable[[int], None], status: int) -> None:
    link.tell(Goodbye())
    original(status)


def _note_rank(original: Callable[..., None], child: Any, *args: Any, **kwargs: Any) -> None:
    """A rank may die before its own agent has started."""
    environ = kwargs.get("env") or {}
    if link.rank_info is None and "LOCAL_RANK" in environ:
        number = str(environ.get("RANK", ""))
        child._safelaunch_rank = int(number) if number.isdecimal() else None
    original(child, *args, **kwargs)


def _report_child(original: Callable[..., None], child: Any, *args: Any, **kwargs: Any) -> None:
    original(child, *args, **kwargs)
    if link.rank_info is None and child.returncode:
        rank = getattr(child, "_safelaunch_rank", None)
        link.tell(ChildExited(child.pid, child.returncode, rank))


def _watch_children(subprocess: ModuleType) -> None:
    """Every launcher starts its ranks through subprocess, and none passes their status on."""
    wrap(subprocess.Popen, "__init__", _note_rank)
    wrap(subprocess.Popen, "_handle_exitstatus", _report_child)


def report_endings() -> None:
    atexit.register(link.tell, Goodbye())  # registered first, so it runs last
    wrap(sys, "excepthook", _report_exception)
    wrap(os, "_exit", _report_quick_exit)
    on_import("subprocess", _watch_children)
