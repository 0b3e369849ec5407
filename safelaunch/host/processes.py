"""What /proc says about processes."""

import mmap
from dataclasses import dataclass
from pathlib import Path

from safelaunch.host.cgroups import read_counters, read_text
from safelaunch.sizes import KIB

_PF_EXITING = 0x4  # include/linux/sched.h
_PF_FORKNOEXEC = 0x40
# Positions in /proc/PID/stat, counted from the field after the command name.
_FLAGS_FIELD = 6
_EXIT_CODE_FIELD = 49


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


def parent_of(pid: int) -> int:
    return int((_stat_fields(pid) or ["", "0"])[1])


def host_unreclaimable_bytes() -> int:
    meminfo = read_counters(Path("/proc/meminfo"))
    return (meminfo.get("AnonPages", 0) + meminfo.get("Shmem", 0)) * KIB


def host_oom_kills() -> int | None:
    return read_counters(Path("/proc/vmstat")).get("oom_kill")


def boot_id() -> str:
    return read_text(Path("/proc/sys/kernel/random/boot_id")).strip()
