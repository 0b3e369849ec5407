"""glibc's heap, which keeps freed blocks unless it is told otherwise. Other C libraries do not."""

import ctypes

_libc = ctypes.CDLL(None)


class _MallocInfo(ctypes.Structure):
    _fields_ = (
        ("_", ctypes.c_size_t * 8),
        ("free_bytes", ctypes.c_size_t),
        ("__", ctypes.c_size_t),
    )


def slack_bytes() -> int | None:
    """What is free inside the heap. None before glibc 2.33."""
    if mallinfo := getattr(_libc, "mallinfo2", None):
        mallinfo.restype = _MallocInfo
        return int(mallinfo().free_bytes)
    return None


def trim() -> None:
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(ctypes.c_size_t(0))
