"""Signs of a machine under strain: full file systems, thrashing, and user-space OOM killers."""

import mmap
import os
import shutil
from pathlib import Path

from safelaunch.host.cgroups import Cgroup, read_counters, read_text
from safelaunch.policy.diagnose import Space

SHARED_MEMORY_FOLDER = "/dev/shm"
_OOM_KILLERS = ("earlyoom", "nohang", "systemd-oomd", "oomd", "bustd")
# earlyoom acts when 10% of RAM is available, unless told otherwise; we sample a moment before.
_SHORT_BELOW_SHARE = 0.25


def space_of(folder: str) -> Space | None:
    try:
        usage = shutil.disk_usage(folder)
    except OSError:
        return None
    return Space(folder, usage.free, usage.used + usage.free)


def refaulted_bytes(group: Cgroup | None) -> int:
    """Pages that were evicted and then needed again, in this group or else on the host."""
    counters = read_counters(group.path / "memory.stat" if group else Path("/proc/vmstat"))
    prefix = "total_" * bool(group and group.version == 1)
    names = (f"{prefix}workingset_refault{kind}" for kind in ("", "_file", "_anon"))
    pages = sum(counters.get(name, 0) for name in names)
    return (pages or counters.get(f"{prefix}pgmajfault", 0)) * mmap.PAGESIZE


def is_host_short_of_ram() -> bool:
    meminfo = read_counters(Path("/proc/meminfo"))
    return meminfo.get("MemAvailable", 0) < meminfo.get("MemTotal", 0) * _SHORT_BELOW_SHARE


def running_oom_killer() -> str | None:
    pids = filter(str.isdecimal, os.listdir("/proc"))
    names = (read_text(Path("/proc", pid, "comm")).strip() for pid in pids)
    return next((name for name in names if name in _OOM_KILLERS), None)
