"""glibc's heap, which keeps freed blocks unless it is told otherwise. Other C libraries do not."""

import ctypes

_libc = ctypes.CDLL(None)


def trim() -> None:
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(ctypes.c_size_t(0))
