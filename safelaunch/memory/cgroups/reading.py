"""Reading the memory controller, on cgroup v1 and v2."""

import functools
import os
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath

from msgspec import Struct

from safelaunch.host.files import read_counters, read_text
from safelaunch.host.policy import parse_mounts
from safelaunch.host.processes import host_slab_cache_bytes, host_unreclaimable_bytes
from safelaunch.sizes import MIB

# v1 writes "no limit" as the largest page-aligned signed 64-bit number.
_UNLIMITED_ABOVE_BYTES = 1 << 62
_V2_USER_KEYS = ("anon", "shmem", "sock")
_V2_KERNEL_KEYS = ("kernel_stack", "pagetables", "percpu", "slab_unreclaimable", "vmalloc")
_V2_OTHER_KEYS = ("anon", "file", "sock", "swapcached", "slab_reclaimable")
_NEGLIGIBLE_KERNEL_BYTES = 64 * MIB  # a total and its parts are counted in batches, and differ


def _least_limit(*texts: str) -> int | None:
    limits = [int(text) for text in texts if text.strip().isdecimal()]
    return min((limit for limit in limits if limit < _UNLIMITED_ABOVE_BYTES), default=None)


class Cgroup(Struct, frozen=True):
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
            return self._number("memory.swap.current")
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
        if not stat:  # gVisor has only a total, with its page cache
            return min(self._number("memory.usage_in_bytes"), host_unreclaimable_bytes())
        if self.version == 1:
            return stat.get("total_rss", 0) + stat.get("total_shmem", 0) + self._v1_kernel_bytes()
        return sum(stat.get(key, 0) for key in _V2_USER_KEYS) + self._v2_kernel_bytes(stat)

    def _number(self, file_name: str) -> int:
        return int(self.read(file_name) or 0)

    def _v1_kernel_bytes(self) -> int:
        """At least. v1 does not say how much of it is caches, but the host's are an upper bound."""
        kernel_bytes = self._number("memory.kmem.usage_in_bytes")
        if kernel_bytes < _NEGLIGIBLE_KERNEL_BYTES:
            return 0
        return max(0, kernel_bytes - host_slab_cache_bytes())

    def _v2_kernel_bytes(self, stat: Mapping[str, int]) -> int:
        """A driver's pages, such as a paged optimizer's in host RAM, show only in the totals."""
        if "kernel" in stat:  # from Linux 5.18
            return max(0, stat["kernel"] - stat.get("slab_reclaimable", 0))
        itemised_bytes = sum(stat.get(key, 0) for key in _V2_KERNEL_KEYS)
        rest_bytes = self._number("memory.current") - sum(stat.get(x, 0) for x in _V2_OTHER_KEYS)
        is_a_drivers = rest_bytes - itemised_bytes > _NEGLIGIBLE_KERNEL_BYTES
        return rest_bytes if is_a_drivers else itemised_bytes

    def oom_kills(self) -> int | None:
        file_name = "memory.events" if self.version == 2 else "memory.oom_control"
        return read_counters(self.path / file_name).get("oom_kill")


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
    for each in parse_mounts(read_text(root / "proc/self/mountinfo")):
        is_v1 = each.kind == "cgroup" and "memory" in each.options
        if not {1: is_v1, 2: each.kind == "cgroup2"}.get(version):
            continue
        mount = root / each.point.lstrip("/")
        if folder := _folder_of(names[version], mount, PurePosixPath(each.source)):
            views.append(Cgroup(version, mount, folder))
    return max(views, key=lambda group: len(list(group.lineage())), default=None)


def own_cgroup(root: Path = Path("/")) -> Cgroup | None:
    """The group that accounts for this process's memory. On a hybrid host that is v1's."""
    return _locate(root, read_text(root / "proc/self/cgroup"))
