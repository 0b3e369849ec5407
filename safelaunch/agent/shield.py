"""Holds SIGTERM, SIGUSR1 and SIGUSR2 back from ranks and launchers until a save is done.

Slurm signals every process at once. A launcher would then end its ranks within seconds.
Handlers are used, and not masks or SIG_IGN, since the programs that a script starts would inherit
those.
"""

import os
import signal
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from safelaunch.agent.hooks import on_import, wrap
from safelaunch.agent.link import link
from safelaunch.protocol.rescue import SAVE_SIGNALS

_LAUNCHER_FOLDERS = ("/accelerate/commands/", "/torch/distributed/", "/deepspeed/launcher/")

_set_handler = signal.signal
_get_handler = signal.getsignal
_wanted: dict[int, Any] = {}  # the program's own handlers, behind the gate


def _is_launchers(handler: Any) -> bool:
    source = getattr(getattr(handler, "__code__", None), "co_filename", "")
    return any(folder in source for folder in _LAUNCHER_FOLDERS)


def _is_own(handler: Any) -> bool:
    return callable(handler) and not _is_launchers(handler)


def _gate(number: int, frame: Any) -> None:
    handler, slot = _wanted.get(number), link.slot
    # A program that handles a signal has its own meaning for it. Only a rank's exit must wait.
    must_wait = not _is_own(handler) or (number == signal.SIGTERM and link.rank_info)
    if slot and slot.is_shielded and must_wait:
        slot.deferred_signal = number
    elif callable(handler):
        handler(number, frame)
    else:
        _set_handler(number, signal.SIG_DFL)
        os.kill(os.getpid(), number)


def _put_behind_gate(number: int, handler: Any) -> None:
    _set_handler(number, _gate if handler != signal.SIG_IGN else handler)
    _wanted[number] = handler
    if link.slot:
        link.slot.own_handlers = sum(1 << each for each in _wanted if _is_own(_wanted[each]))


def _is_handled_in_c(number: int) -> bool:
    """As by `faulthandler.register`, of which Python's own table knows nothing."""
    with suppress(OSError), open("/proc/self/status", "rb") as status:
        caught = next((line.split()[1] for line in status if line.startswith(b"SigCgt")), b"0")
        return bool(int(caught, 16) >> (number - 1) & 1)
    return False


def put_up_gate() -> None:
    """It lets everything through until the supervisor shields this process."""
    with suppress(ValueError):  # only the main thread may set handlers
        for number in SAVE_SIGNALS:
            handler = _get_handler(number)
            if handler in (None, _gate) or (handler == signal.SIG_DFL and _is_handled_in_c(number)):
                continue
            _put_behind_gate(number, handler)


def _take_down_gate() -> None:
    """In a forked child, where `Pool.terminate()` would otherwise hang."""
    for number, handler in _wanted.items():
        if _get_handler(number) is _gate:
            _set_handler(number, handler)
    _wanted.clear()


def _program_gets_handler(original: Callable[[int], Any], number: int) -> Any:
    handler = original(number)
    return _wanted[number] if handler is _gate else handler


def _program_sets_handler(original: Callable[..., Any], number: int, handler: Any) -> Any:
    before = signal.getsignal(number)
    if number == signal.SIGHUP and before == signal.SIG_IGN and _is_launchers(handler):
        return before  # it would undo nohup
    if number not in _wanted or not (callable(handler) or handler in list(signal.Handlers)):
        return original(number, handler)
    _put_behind_gate(number, handler)
    return before


def _starts_a_program(original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    original(*args, **kwargs)
    if link.rank_info is None:  # so it may be a launcher
        put_up_gate()


def install() -> None:
    wrap(signal, "signal", _program_sets_handler)
    wrap(signal, "getsignal", _program_gets_handler)
    os.register_at_fork(after_in_child=_take_down_gate)
    on_import("subprocess", lambda module: wrap(module.Popen, "__init__", _starts_a_program))
