"""Counters that show whether a process is at work."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from safelaunch.host.cgroups import read_counters

_IO_COUNTERS = ("rchar", "wchar", "read_bytes")


@dataclass(frozen=True)
class Effort:
    """Of a process that loads a model."""

    private_bytes: int = 0
    cpu_s: float = 0.0
    disk_read_bytes: int = 0
    wants_to_run: bool = False  # starved of CPU or blocked on a disk, which is not idleness


def read_effort(pid: int) -> Effort:
    """A process that we cannot read looks idle, so that it cannot keep a turn."""
    try:
        process = psutil.Process(pid)
        with process.oneshot():
            memory, cpu = process.memory_info(), process.cpu_times()
            return Effort(
                private_bytes=memory.rss - memory.shared,
                cpu_s=cpu.user + cpu.system,
                disk_read_bytes=_disk_read_bytes(process),
                wants_to_run=process.status() in (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP),
            )
    except (psutil.Error, OSError):
        return Effort()


def _disk_read_bytes(process: psutil.Process) -> int:
    try:
        return process.io_counters().read_bytes
    except (psutil.AccessDenied, AttributeError):  # a kernel without I/O accounting
        return 0


@dataclass(frozen=True)
class Work:
    """Of any kind, by a process that may be hanging."""

    own_cpu_s: float = 0.0
    children_cpu_s: float = 0.0
    io_bytes: int = 0


def work_by_pid(processes: Iterable[psutil.Process]) -> dict[int, Work]:
    found = {}
    for process in processes:
        with suppress(psutil.Error):
            cpu, io = process.cpu_times(), read_counters(Path(f"/proc/{process.pid}/io"))
            # A download into memory shows only as growth, and a mapped file only as block reads.
            io_bytes = process.memory_info().rss + sum(io.get(name, 0) for name in _IO_COUNTERS)
            children_cpu_s = cpu.children_user + cpu.children_system
            found[process.pid] = Work(cpu.user + cpu.system, children_cpu_s, io_bytes)
    return found
