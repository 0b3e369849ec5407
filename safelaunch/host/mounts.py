"""Which file system holds a path."""

from pathlib import Path

from safelaunch.host.files import read_text
from safelaunch.host.policy import Mount, mount_holding, parse_mounts

MEMORY_FILE_SYSTEMS = frozenset({"tmpfs", "ramfs"})
# Anything else may be remote, where locks are unreliable and a page fault crosses the network.
DISK_FILE_SYSTEMS = frozenset(
    {"bcachefs", "btrfs", "ext2", "ext3", "ext4", "f2fs", "overlay", "xfs", "zfs"}
)
_LOCAL_FILE_SYSTEMS = MEMORY_FILE_SYSTEMS | DISK_FILE_SYSTEMS | {"cgroup", "cgroup2"}


def read_mounts() -> list[Mount]:
    return parse_mounts(read_text(Path("/proc/self/mountinfo")))


def file_system_of(path: Path) -> str:
    """The path must be absolute, with no symbolic link in it."""
    mount = mount_holding(path, read_mounts())
    return mount.kind if mount else "unknown"


def is_local(path: Path) -> bool:
    """Whether this kernel alone has it mounted, and so knows every lock there."""
    return file_system_of(path.resolve()) in _LOCAL_FILE_SYSTEMS
