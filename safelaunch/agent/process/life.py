"""Dying with the supervisor, and telling it how this process ends and what it may leave behind."""

import atexit
import fcntl
import os
import signal
from collections.abc import Callable
from typing import Any

from safelaunch.agent.features import (
    best_effort,
)
from safelaunch.agent.link import link
from safelaunch.agent.process.exceptions import chain_of, text_of
from safelaunch.protocol import RUNTIME_DIR_VARIABLE
from safelaunch.protocol.debug import suppress
from safelaunch.protocol.process import BUILD_LOCK_PREFIX, ChildExited, Goodbye, Raised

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


def _was_loading_checkpoint(trace: Any) -> bool:
    while trace and trace.tb_frame.f_code.co_name not in _CHECKPOINT_LOADERS:
        trace = trace.tb_next
    return trace is not None or link.is_loading_checkpoint


def report_exception(original: Callable[..., None], kind: type, error: Any, trace: Any) -> None:
    with best_effort("the exception's text"):
        was_loading = _was_loading_checkpoint(trace)
        link.tell(Raised(kind.__name__, text_of(error), was_loading, chain_of(error)))
    original(kind, error, trace)


def report_quick_exit(original: Callable[[int], None], status: int) -> None:
    link.tell(Goodbye())
    original(status)


def note_rank(original: Callable[..., None], child: Any, *args: Any, **kwargs: Any) -> None:
    """A rank may die before its own agent has started."""
    environ = kwargs.get("env") or {}
    link.claim_rank_if_starting_a_peer(environ)
    if link.rank_info is None and "LOCAL_RANK" in environ:
        number = str(environ.get("RANK", ""))
        child._safelaunch_rank = int(number) if number.isdecimal() else None
    original(child, *args, **kwargs)


def report_child(original: Callable[..., None], child: Any, *args: Any, **kwargs: Any) -> None:
    original(child, *args, **kwargs)
    if link.rank_info is None and child.returncode:
        rank = getattr(child, "_safelaunch_rank", None)
        link.tell(ChildExited(child.pid, child.returncode, rank))


def say_goodbye_at_exit() -> None:
    atexit.register(link.tell, Goodbye())  # registered first, so it runs last


def _note_of(baton: Any) -> str:
    name = f"{BUILD_LOCK_PREFIX}{os.getpid()}-{id(baton)}"
    return os.path.join(os.environ[RUNTIME_DIR_VARIABLE], name)


def try_build_lock(original: Callable[[Any], Any], baton: Any) -> Any:
    """Notes each lock that torch holds while it compiles an extension, such as DeepSpeed's ops.

    The lock is a plain file. A compiler can take a GiB, and after a kill the file would make every
    later attempt wait for ever.
    """
    if is_held := original(baton):
        with suppress(OSError, KeyError):
            os.symlink(os.path.abspath(baton.lock_file_path), _note_of(baton))
    return is_held


def release_build_lock(original: Callable[[Any], None], baton: Any) -> None:
    with suppress(OSError, KeyError):
        os.unlink(_note_of(baton))  # first, since the next lock there may be another job's
    original(baton)
