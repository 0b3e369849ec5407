"""What /proc says about processes, and whether they are at work."""

import functools
import mmap
import re
from collections.abc import Iterable
from pathlib import Path

import psutil
from msgspec import Struct

from safelaunch.host.files import read_counters, read_text
from safelaunch.protocol.debug import log_swallowed, suppress
from safelaunch.sizes import KIB, MIB

_PF_EXITING = 0x4  # include/linux/sched.h
_PF_FORKNOEXEC = 0x40
# Positions in /proc/PID/stat, counted from the field after the command name.
_FLAGS_FIELD = 6
_EXIT_CODE_FIELD = 49

_IO_COUNTERS = ("rchar", "wchar", "read_bytes")
_NAMELESS_SHARED_MEMORY = "/dev/zero (deleted)"  # as /proc names it
_SHARED_MEMORY_PATHS = (_NAMELESS_SHARED_MEMORY, "/dev/shm/", "/memfd:", "/SYSV")
_MAPPING = re.compile(r"(?m)^([0-9a-f]+)-([0-9a-f]+) \S+ \S+ \S+ \d+ *(.*)$")
_PINNED_STEP_BYTES = 16 * MIB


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


class ProcessMemory(Struct, frozen=True):
    """Each page is divided among the processes that map it, so these can be summed."""

    anonymous_bytes: int
    shared_bytes: int


@functools.cache
def has_smaps_rollup() -> bool:
    """Not under gVisor, which also counts a page in full for each process that maps it."""
    return Path("/proc/self/smaps_rollup").exists()


def _sum_of_mappings(pid: int) -> ProcessMemory:
    parts = _MAPPING.split(read_text(Path(f"/proc/{pid}/smaps")))
    anonymous_kib = shared_kib = 0
    for path, lines in zip(parts[3::4], parts[4::4], strict=True):
        kib = {name: int(size) for name, size in re.findall(r"(?m)^(Pss|Anonymous): +(\d+)", lines)}
        own_kib = min(kib.get("Pss", 0), kib.get("Anonymous", 0))
        anonymous_kib += own_kib
        shared_kib += (kib.get("Pss", 0) - own_kib) * path.startswith(_SHARED_MEMORY_PATHS)
    return ProcessMemory(anonymous_kib * KIB, shared_kib * KIB)


def memory_of(pid: int) -> ProcessMemory:
    if not has_smaps_rollup():
        return _sum_of_mappings(pid)
    rollup = read_counters(Path(f"/proc/{pid}/smaps_rollup"))
    before_linux_5_3 = min(rollup.get("Pss", 0), rollup.get("Anonymous", 0))
    anonymous_kib = rollup.get("Pss_Anon", before_linux_5_3)
    return ProcessMemory(anonymous_kib * KIB, rollup.get("Pss_Shmem", 0) * KIB)


class Footprint(Struct, frozen=True):
    """Cheap to read, but a page that several processes map is in each one's."""

    anonymous_bytes: int  # including pinned memory
    reserved_bytes: int  # including what has been allocated and not yet touched


@functools.lru_cache(maxsize=256)
def _pinned_bytes(pid: int, _mapped_steps: int) -> int:
    """CUDA pins shared memory that has no name, unlike shared weights and a loader's batches.

    The list of mappings is long, so it is read again only once what is mapped has changed.
    """
    shared_bytes = read_counters(Path(f"/proc/{pid}/status")).get("RssShmem", 0) * KIB
    if shared_bytes < _PINNED_STEP_BYTES:
        return 0
    mappings = _MAPPING.findall(read_text(Path(f"/proc/{pid}/maps")))
    spans = ((start, end) for start, end, path in mappings if path == _NAMELESS_SHARED_MEMORY)
    return min(shared_bytes, sum(int(end, 16) - int(start, 16) for start, end in spans))


def footprint_of(pid: int) -> Footprint:
    pages = [int(each) for each in read_text(Path(f"/proc/{pid}/statm")).split()] or [0] * 7
    pinned_bytes = _pinned_bytes(pid, pages[2] * mmap.PAGESIZE // _PINNED_STEP_BYTES)
    return Footprint(
        (pages[1] - pages[2]) * mmap.PAGESIZE + pinned_bytes,
        pages[5] * mmap.PAGESIZE + pinned_bytes,
    )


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


def host_slab_cache_bytes() -> int:
    return read_counters(Path("/proc/meminfo")).get("SReclaimable", 0) * KIB


def host_oom_kills() -> int | None:
    return read_counters(Path("/proc/vmstat")).get("oom_kill")


def boot_id() -> str:
    return read_text(Path("/proc/sys/kernel/random/boot_id")).strip()


class Effort(Struct, frozen=True):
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


class Work(Struct, frozen=True):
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
