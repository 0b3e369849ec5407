"""What the file system knows and does beyond `os`, and how our lines name a path."""

import ctypes
import errno
import os
import re
import secrets
import stat
import struct
from collections.abc import Iterable
from pathlib import Path

from safelaunch.protocol.debug import log_swallowed, suppress

# From statx(2).
_AT_FDCWD = -100
_AT_SYMLINK_NOFOLLOW = 0x100
_STATX_BTIME = 0x800
_STRUCT_BYTES = 256
_BTIME_OFFSET = 80

_FALLOC_FL_KEEP_SIZE = 1  # from fallocate(2)
_libc = ctypes.CDLL(None)

_FOLDERS_ABOVE = 3  # from a shard up to the output folder
# What NFS and libfuse rename a file to that is deleted while it is open.
_DELETED_BUT_OPEN = re.compile(r"\.nfs[0-9a-f]{8,}|\.fuse_hidden[0-9a-f]{16}")


def birth_time_s(path: Path) -> float | None:
    """None where the C library or the file system does not know."""
    statx = getattr(ctypes.CDLL(None), "statx", None)
    result = ctypes.create_string_buffer(_STRUCT_BYTES)
    if not statx or statx(_AT_FDCWD, os.fsencode(path), _AT_SYMLINK_NOFOLLOW, _STATX_BTIME, result):
        return None
    (mask,) = struct.unpack_from("I", result)
    seconds, nanoseconds = struct.unpack_from("qI", result, _BTIME_OFFSET)
    return seconds + nanoseconds / 1e9 if mask & _STATX_BTIME else None


def read_text(path: Path) -> str:
    """A kernel file's text, or nothing where it is missing or hidden from us."""
    try:
        return path.read_text(errors="surrogateescape")
    except OSError:
        log_swallowed()
        return ""


def read_counters(path: Path) -> dict[str, int]:
    """The `name number` lines of a kernel file."""
    rows = (line.split() for line in read_text(path).splitlines())
    return {row[0].rstrip(":"): int(row[1]) for row in rows if len(row) > 1 and row[1].isdecimal()}


def nearest_existing(path: Path) -> Path:
    return next(folder for folder in (path, *path.parents) if folder.exists())


def is_deleted_but_open(name: str) -> bool:
    """Such a file goes by itself, when it is closed."""
    return bool(_DELETED_BUT_OPEN.fullmatch(name))


def look_afresh(path: Path) -> None:
    """NFS trusts what it knows of a file or a folder for up to a minute, unless that is opened."""
    with suppress(OSError):
        # To open a pipe would wake its writer.
        if stat.S_IFMT(path.stat().st_mode) in (stat.S_IFREG, stat.S_IFDIR):
            os.close(os.open(path, os.O_RDONLY | os.O_NONBLOCK))


def look_afresh_above(paths: Iterable[Path]) -> None:
    """A folder's cache also says which names it lacks, and what each of the others stands for."""
    for folder in sorted({folder for path in paths for folder in path.parents[:_FOLDERS_ABOVE]}):
        look_afresh(folder)


def are_apart(folder: Path, other: Path) -> bool:
    """Whether a file can get from one to the other only as a copy.

    Two bind mounts, GPFS filesets or quota projects have one device number, so a link is tried.
    """
    if folder == other or folder.stat().st_dev != other.stat().st_dev:
        return folder != other
    name = f".safelaunch-probe-{secrets.token_hex(8)}"
    paths = folder / name, other / f"{name}.link"
    try:
        paths[0].touch(exist_ok=False)
        os.link(*paths)
    except OSError as error:
        log_swallowed()
        return error.errno == errno.EXDEV
    finally:
        for path in paths:
            with suppress(OSError):
                path.unlink()
    return False


def shown(path: Path | str) -> str:
    """A path as the user would type it here."""
    path = Path(path)
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def reserve_past_end(descriptor: int, size_bytes: int) -> None:
    """Does nothing where the file system cannot, or has no room."""
    with suppress(OSError):  # on NFS, a file that another machine has replaced is stale
        end = ctypes.c_int64(os.fstat(descriptor).st_size)
        _libc.fallocate(descriptor, _FALLOC_FL_KEEP_SIZE, end, ctypes.c_int64(size_bytes))
