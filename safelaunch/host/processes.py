"""What /proc says about processes, and whether they are at work."""

import mmap
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import psutil

from safelaunch.host.files import read_counters, read_text
from safelaunch.protocol.debug import log_swallowed, suppress
from safelaunch.sizes import KIB

_PF_EXITING = 0x4  # include/linux/sched.h
_PF_FORKNOEXEC = 0x40
# Positions in /proc/PID/stat, counted from the field after the command name.
_FLAGS_FIELD = 6
_EXIT_CODE_FIELD = 49

_IO_COUNTERS = ("rchar", "wchar", "read_bytes")


def _stat_fields(pid: int) -> list[str]:
    return read_text(Path(f"/proc/{pid}/stat")).rpartition(") ")[2].split()


def is_running(pid: int) -> bool:
    fields = _stat_fields(pid)
    return bool(fields) and not int(fields[_FLAGS_FIELD]) & _PF_EXITING


def fatal_signal(pid: int) -> int | None:
    """The signal that ended a process which its parent has not reaped yet."""
    fields = _stat_fields(pid)
    if len(fields) <= _EXIT_CODE_FIELD:
        return None
    return int(fields[_EXIT_CODE_FIELD]) & 0x7F or None


@dataclass(frozen=True)
class ProcessMemory:
    """Each page is divided among the processes that map it, so these can be summed."""

    anonymous_bytes: int
    shared_bytes: int


def memory_of(pid: int) -> ProcessMemory:
    rollup = read_counters(Path(f"/proc/{pid}/smaps_rollup"))
    before_linux_5_3 = min(rollup.get("Pss", 0), rollup.get("Anonymous", 0))
    anonymous_kib = rollup.get("Pss_Anon", before_linux_5_3)
    return ProcessMemory(anonymous_kib * KIB, rollup.get("Pss_Shmem", 0) * KIB)


@dataclass(frozen=True)
class Footprint:
    """Cheap to read, but a page that several processes map is in each one's."""

    anonymous_bytes: int
    reserved_bytes: int  # including what has been allocated and not yet touched


def footprint_of(pid: int) -> Footprint:
    pages = [int(each) for each in read_text(Path(f"/proc/{pid}/statm")).split()] or [0] * 7
    return Footprint((pages[1] - pages[2]) * mmap.PAGESIZE, pages[5] * mmap.PAGESIZE)


def written_bytes(pid: int) -> int:
    return read_counters(Path(f"/proc/{pid}/io")).get("wchar", 0)


def is_fork_of_parent(pid: int) -> bool:
    """Like a loader worker, and unlike a tracker's uploader, which is a program of its own."""
    fields = _stat_fields(pid)
    return bool(fields) and bool(int(fields[_FLAGS_FIELD]) & _PF_FORKNOEXEC)


def name_of(pid: int) -> str:
    return read_text(Path(f"/proc/{pid}/comm")).strip()


def parent_of(pid: int) -> int:
    return int((_stat_fields(pid) or ["", "0"])[1])


def host_unreclaimable_bytes() -> int:
    meminfo = read_counters(Path("/proc/meminfo"))
    return (meminfo.get("AnonPages", 0) + meminfo.get("Shmem", 0)) * KIB


def host_oom_kills() -> int | None:
    return read_counters(Path("/proc/vmstat")).get("oom_kill")


def boot_id() -> str:
    return read_text(Path("/proc/sys/kernel/random/boot_id")).strip()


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
        log_swallowed()
        return Effort()


def _disk_read_bytes(process: psutil.Process) -> int:
    try:
        return process.io_counters().read_bytes
    except (psutil.AccessDenied, AttributeError):  # a kernel without I/O accounting
        log_swallowed()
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
