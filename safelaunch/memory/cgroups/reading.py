"""Reading the memory controller, on cgroup v1 and v2."""

import functools
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from safelaunch.host.files import read_counters, read_text

# v1 writes "no limit" as the largest page-aligned signed 64-bit number.
_UNLIMITED_ABOVE_BYTES = 1 << 62
_UNRECLAIMABLE_KEYS = {
    1: ("total_rss", "total_shmem"),
    2: (
        *("anon", "shmem", "sock"),
        *("kernel_stack", "pagetables", "percpu", "slab_unreclaimable", "vmalloc"),
    ),
}


def _least_limit(*texts: str) -> int | None:
    limits = [int(text) for text in texts if text.strip().isdecimal()]
    return min((limit for limit in limits if limit < _UNLIMITED_ABOVE_BYTES), default=None)


@dataclass(frozen=True)
class Cgroup:
    version: int
    mount: Path
    path: Path

    @property
    def name(self) -> str:
        return str(PurePosixPath("/") / self.path.relative_to(self.mount))

    def child(self, name: str) -> "Cgroup":
        return Cgroup(self.version, self.mount, self.path / name)

    def lineage(self) -> Iterator["Cgroup"]:
        """This group, then each ancestor that the mount shows."""
        for path in (self.path, *self.path.parents):
            yield Cgroup(self.version, self.mount, path)
            if path == self.mount:
                return

    def read(self, file_name: str) -> str:
        return read_text(self.path / file_name).strip()

    def _v1_limit(self, file_name: str, inherited_key: str) -> int | None:
        # A container sees its hidden ancestors' limits only in the statistics.
        stat = read_counters(self.path / "memory.stat") if self.path == self.mount else {}
        return _least_limit(self.read(file_name), str(stat.get(inherited_key)))

    def limit_bytes(self) -> int | None:
        """`memory.high` counts: past it a job is throttled to a standstill."""
        if self.version == 1:
            return self._v1_limit("memory.limit_in_bytes", "hierarchical_memory_limit")
        return _least_limit(self.read("memory.max"), self.read("memory.high"))

    def swap_limit_bytes(self) -> int | None:
        if self.version == 2:
            return _least_limit(self.read("memory.swap.max"), self.read("memory.swap.high"))
        both_bytes = self._v1_limit("memory.memsw.limit_in_bytes", "hierarchical_memsw_limit")
        return None if both_bytes is None else max(0, both_bytes - (self.limit_bytes() or 0))

    def swapped_bytes(self) -> int:
        if self.version == 2:
            return int(self.read("memory.swap.current") or 0)
        return read_counters(self.path / "memory.stat").get("total_swap", 0)

    def pages_read_back(self) -> int:
        """From swap. Older kernels count only major faults, which include those of files."""
        stat = read_counters(self.path / "memory.stat")
        prefix = "total_" if self.version == 1 else ""
        return stat.get(f"{prefix}workingset_refault_anon", stat.get(f"{prefix}pgmajfault", 0))

    def kills_as_a_group(self) -> bool:
        """Whether running out of memory here kills every process beneath, and not just one."""
        return self.read("memory.oom.group") == "1"

    def used_bytes(self) -> int:
        """What the kernel cannot reclaim, in this group and beneath it."""
        stat = read_counters(self.path / "memory.stat")
        return sum(stat.get(key, 0) for key in _UNRECLAIMABLE_KEYS[self.version])

    def oom_kills(self) -> int | None:
        file_name = "memory.events" if self.version == 2 else "memory.oom_control"
        return read_counters(self.path / file_name).get("oom_kill")


def _unescape(mount_field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), mount_field)


def _holds_us(folder: Path) -> bool:
    return str(os.getpid()) in read_text(folder / "cgroup.procs").split()


def _folder_of(name: PurePosixPath, mount: Path, mounted_name: PurePosixPath) -> Path | None:
    """Both names are as our cgroup namespace shows them."""
    if hidden_levels := mounted_name.parts.count(".."):
        # Mounted outside the namespace, whose root is somewhere this many levels down.
        roots = mount.glob("/".join(["*"] * hidden_levels))
        return next(filter(_holds_us, (each / name.relative_to("/") for each in roots)), None)
    if ".." in name.parts or not name.is_relative_to(mounted_name):
        return None
    folder = mount / name.relative_to(mounted_name)
    return folder if os.path.isdir(folder) else None  # another mount may lie over this one


@functools.lru_cache(maxsize=1)  # asked many times a second, and the table of mounts is long
def _locate(root: Path, membership: str) -> Cgroup | None:
    names: dict[int, PurePosixPath] = {}
    for line in membership.splitlines():
        _, controllers, name = line.split(":", 2)
        if "memory" in controllers.split(","):
            names[1] = PurePosixPath(name)
        elif not controllers:
            names[2] = PurePosixPath(name)
    version = min(names, default=0)
    views = []
    for line in read_text(root / "proc/self/mountinfo").splitlines():
        before, _, after = line.partition(" - ")
        kind, options = after.split(" ")[0], after.split(" ")[-1].split(",")
        is_memory_mount = {1: kind == "cgroup" and "memory" in options, 2: kind == "cgroup2"}
        if not is_memory_mount.get(version):
            continue
        mounted_name, mount_point = map(_unescape, before.split(" ")[3:5])
        mount = root / mount_point.lstrip("/")
        if folder := _folder_of(names[version], mount, PurePosixPath(mounted_name)):
            views.append(Cgroup(version, mount, folder))
    return max(views, key=lambda group: len(list(group.lineage())), default=None)


def own_cgroup(root: Path = Path("/")) -> Cgroup | None:
    """The group that accounts for this process's memory. On a hybrid host that is v1's."""
    return _locate(root, read_text(root / "proc/self/cgroup"))
