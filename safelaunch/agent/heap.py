"""glibc's heap, which keeps freed blocks unless it is told otherwise. Other C libraries do not."""

import ctypes
from typing import NamedTuple

_libc = ctypes.CDLL(None)


class _MallocInfo(ctypes.Structure):
    _fields_ = (
        ("_", ctypes.c_size_t * 4),
        ("mapped_bytes", ctypes.c_size_t),
        ("__", ctypes.c_size_t * 2),
        ("used_bytes", ctypes.c_size_t),
        ("free_bytes", ctypes.c_size_t),
        ("___", ctypes.c_size_t),
    )


class Usage(NamedTuple):
    used_bytes: int  # with the large blocks, which are mapped one by one
    free_bytes: int  # inside the heap


def usage() -> Usage | None:
    """None before glibc 2.33."""
    if mallinfo := getattr(_libc, "mallinfo2", None):
        mallinfo.restype = _MallocInfo
        found = mallinfo()
        return Usage(found.used_bytes + found.mapped_bytes, found.free_bytes)
    return None


def trim() -> None:
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(ctypes.c_size_t(0))
