"""Reading the memory controller, on cgroup v1 and v2."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

# v1 writes "no limit" as the largest page-aligned signed 64-bit number.
_UNLIMITED_ABOVE_BYTES = 1 << 62
_UNRECLAIMABLE_KEYS = {
    1: ("total_rss", "total_shmem"),
    2: ("anon", "shmem", "kernel_stack", "pagetables", "slab_unreclaimable"),
}


def read_text(path: Path) -> str:
    """A kernel file's text, or nothing where it is missing or hidden from us."""
    try:
        return path.read_text(errors="surrogateescape")
    except OSError:
        return ""


def read_counters(path: Path) -> dict[str, int]:
    """The `name number` lines of a kernel file."""
    rows = (line.split() for line in read_text(path).splitlines())
    return {row[0].rstrip(":"): int(row[1]) for row in rows if len(row) > 1 and row[1].isdecimal()}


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

    def limit_bytes(self) -> int | None:
        if self.version == 2:
            texts = [read_text(self.path / "memory.max")]
        else:
            texts = [read_text(self.path / "memory.limit_in_bytes")]
            if self.path == self.mount:  # a container sees its hidden ancestors' limit only here
                stat = read_counters(self.path / "memory.stat")
                texts.append(str(stat.get("hierarchical_memory_limit", "")))
        limits = [int(text) for text in texts if text.strip().isdecimal()]
        return min((limit for limit in limits if limit < _UNLIMITED_ABOVE_BYTES), default=None)

    def used_bytes(self) -> int:
        """What the kernel cannot reclaim, in this group and beneath it."""
        stat = read_counters(self.path / "memory.stat")
        return sum(stat.get(key, 0) for key in _UNRECLAIMABLE_KEYS[self.version])

    def oom_kills(self) -> int | None:
        file_name = "memory.events" if self.version == 2 else "memory.oom_control"
        return read_counters(self.path / file_name).get("oom_kill")


def _unescape(mount_field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), mount_field)


def own_cgroup(root: Path = Path("/")) -> Cgroup | None:
    """The group that accounts for this process's memory. On a hybrid host that is v1's."""
    names: dict[int, PurePosixPath] = {}
    for line in read_text(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if "memory" in controllers.split(","):
            names[1] = PurePosixPath(name)
        elif not controllers:
            names[2] = PurePosixPath(name)
    version = min(names, default=0)
    for line in read_text(root / "proc/self/mountinfo").splitlines():
        before, _, after = line.partition(" - ")
        kind, options = after.split(" ")[0], after.split(" ")[-1].split(",")
        is_memory_mount = {1: kind == "cgroup" and "memory" in options, 2: kind == "cgroup2"}
        if not is_memory_mount.get(version):
            continue
        mounted_name, mount_point = map(_unescape, before.split(" ")[3:5])
        if names[version].is_relative_to(mounted_name) and ".." not in names[version].parts:
            mount = root / mount_point.lstrip("/")
            return Cgroup(version, mount, mount / names[version].relative_to(mounted_name))
    return None
