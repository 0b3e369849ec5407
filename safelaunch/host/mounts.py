"""Which file system holds a path."""

from pathlib import Path

MEMORY_FILE_SYSTEMS = frozenset({"tmpfs", "ramfs"})
# Anything else may be remote, where locks are unreliable and a page fault crosses the network.
DISK_FILE_SYSTEMS = frozenset(
    {"bcachefs", "btrfs", "ext2", "ext3", "ext4", "f2fs", "overlay", "xfs", "zfs"}
)
_LOCAL_FILE_SYSTEMS = MEMORY_FILE_SYSTEMS | DISK_FILE_SYSTEMS | {"cgroup", "cgroup2"}


def file_system_of(path: Path) -> str:
    """The path must be absolute, with no symbolic link in it."""
    import psutil

    # Reversed, because a later mount hides an earlier one at the same point.
    mounts = reversed(psutil.disk_partitions(all=True))
    above = [mount for mount in mounts if path.is_relative_to(mount.mountpoint)]
    return max(above, key=lambda mount: len(mount.mountpoint)).fstype if above else "unknown"


def is_local(path: Path) -> bool:
    """Whether this kernel alone has it mounted, and so knows every lock there."""
    return file_system_of(path.resolve()) in _LOCAL_FILE_SYSTEMS
