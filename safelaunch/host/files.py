"""What the file system knows and does beyond `os`, and how our lines name a path."""

import ctypes
import os
import struct
from pathlib import Path

from safelaunch.protocol.debug import log_swallowed

# From statx(2).
_AT_FDCWD = -100
_AT_SYMLINK_NOFOLLOW = 0x100
_STATX_BTIME = 0x800
_STRUCT_BYTES = 256
_BTIME_OFFSET = 80

_FALLOC_FL_KEEP_SIZE = 1  # from fallocate(2)
_libc = ctypes.CDLL(None)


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


def shown(path: Path | str) -> str:
    """A path as the user would type it here."""
    path = Path(path)
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def reserve_past_end(descriptor: int, size_bytes: int) -> None:
    """Does nothing where the file system cannot, or has no room."""
    end = ctypes.c_int64(os.fstat(descriptor).st_size)
    _libc.fallocate(descriptor, _FALLOC_FL_KEEP_SIZE, end, ctypes.c_int64(size_bytes))
