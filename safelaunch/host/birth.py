"""When a file was created, which `os.stat` does not tell on Linux."""

import ctypes
import os
import struct
from pathlib import Path

# From statx(2).
_AT_FDCWD = -100
_AT_SYMLINK_NOFOLLOW = 0x100
_STATX_BTIME = 0x800
_STRUCT_BYTES = 256
_BTIME_OFFSET = 80


def birth_time_s(path: Path) -> float | None:
    """None where the C library or the file system does not know."""
    statx = getattr(ctypes.CDLL(None), "statx", None)
    result = ctypes.create_string_buffer(_STRUCT_BYTES)
    if not statx or statx(_AT_FDCWD, os.fsencode(path), _AT_SYMLINK_NOFOLLOW, _STATX_BTIME, result):
        return None
    (mask,) = struct.unpack_from("I", result)
    seconds, nanoseconds = struct.unpack_from("qI", result, _BTIME_OFFSET)
    return seconds + nanoseconds / 1e9 if mask & _STATX_BTIME else None
