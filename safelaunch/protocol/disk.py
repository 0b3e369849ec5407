"""How much room a save has, as both the supervisor and the agent must judge it."""

import shutil
from pathlib import Path

_UNLIMITED_BYTES = 1 << 62


def room_on_disk_bytes(path: Path) -> int:
    """Where `path` lies, or will once it is made.

    A FUSE file system that keeps no count reports zero for its size too. It is not full.
    """
    usage = shutil.disk_usage(next(each for each in (path, *path.parents) if each.exists()))
    return usage.free if usage.total else _UNLIMITED_BYTES
