"""Naming a process so that no later one, here or on another machine, passes for it."""

import os
import socket
from pathlib import Path

from safelaunch.host.files import read_text
from safelaunch.host.processes import boot_id, is_running
from safelaunch.protocol.debug import log_swallowed, suppress

_START_FIELD = 19  # in /proc/PID/stat, counted from the field after the command name


def pid_scope() -> str:
    """The same for two processes if pids and start times mean the same to both. Else empty."""
    with suppress(OSError):
        if os.readlink("/proc/self") == str(os.getpid()) and (boot := boot_id()):
            clock = os.readlink(path) if os.path.exists(path := "/proc/self/ns/time") else ""
            return f"{socket.gethostname()} {boot} {os.readlink('/proc/self/ns/pid')} {clock}"
    return ""


def start_ticks(pid: int) -> int | None:
    fields = read_text(Path(f"/proc/{pid}/stat")).rpartition(") ")[2].split()
    return int(fields[_START_FIELD]) if len(fields) > _START_FIELD else None


def is_alive(scope: str, pid: int, started_ticks: int | None) -> bool | None:
    """None where that cannot be seen from here. A stopped process is alive."""
    if not scope or scope != pid_scope() or pid <= 0 or started_ticks is None:
        return None
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        log_swallowed()
        return False
    except PermissionError:  # another user's, which /proc may hide
        log_swallowed()
        if start_ticks(pid) is None:
            return None
    return start_ticks(pid) == started_ticks and is_running(pid)
