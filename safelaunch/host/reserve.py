"""Disk space set aside for a file to grow into, which `os.posix_fallocate` would add to it."""

import ctypes
import os

_FALLOC_FL_KEEP_SIZE = 1  # from fallocate(2)
_libc = ctypes.CDLL(None)


def reserve_past_end(descriptor: int, size_bytes: int) -> None:
    """Does nothing where the file system cannot, or has no room."""
    end = ctypes.c_int64(os.fstat(descriptor).st_size)
    _libc.fallocate(descriptor, _FALLOC_FL_KEEP_SIZE, end, ctypes.c_int64(size_bytes))
