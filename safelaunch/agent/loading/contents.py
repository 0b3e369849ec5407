"""Naming the bytes of a tensor, so that equal names mean equal bytes in every rank.

Bytes that are mapped from a file and have not been written to are named by where they lie in
it, which costs next to nothing. Any others can be named by their hash.
"""

import ctypes
import hashlib
import mmap
import os
import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from safelaunch.protocol.debug import log_swallowed

# Documentation/admin-guide/mm/pagemap.rst: the top byte of a page's 64-bit entry.
_PAGEMAP_ENTRY_BYTES = 8
_PRESENT, _SWAPPED, _FILE_PAGE = 0x80, 0x40, 0x20
_UNWRITTEN_TOP_BYTES = bytes(
    top for top in range(256) if top & _FILE_PAGE or not top & (_PRESENT | _SWAPPED)
)


@dataclass(frozen=True)
class Region:
    """A private mapping of a whole file."""

    name: str
    address: int
    size_bytes: int


# Ours hold one tensor each, so the address of a tensor's storage finds them.
shared_regions: dict[int, Region] = {}
_checkpoint_regions: "weakref.WeakKeyDictionary[Any, Region]" = weakref.WeakKeyDictionary()
_is_sharing = False


def derive_name(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def memory_at(address: int, size_bytes: int) -> memoryview:
    return memoryview((ctypes.c_char * size_bytes).from_address(address))


def size_bytes_of(tensor: Any) -> int:
    return int(tensor.numel() * tensor.element_size())


def is_dense_on_host(tensor: Any) -> bool:
    """Whether this is an ordinary tensor whose elements fill one stretch of host memory."""
    import torch

    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or not tensor.is_cpu:
        return False
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
        return False
    if tensor.is_conj() or tensor.is_neg() or not tensor.numel():
        return False
    expected_stride = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride != expected_stride:
            return False
        expected_stride *= size
    return True


def _file_name(path: Any) -> str | None:
    try:
        status = os.stat(path)
    except (OSError, TypeError):
        log_swallowed()
        return None
    return derive_name(
        status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    )


def map_checkpoint(from_file: Callable[..., Any], filename: Any, *args: Any, **kwargs: Any) -> Any:
    """Stands in for `UntypedStorage.from_file`, by which safetensors and torch.load map files."""
    name = _file_name(filename)
    storage = from_file(filename, *args, **kwargs)
    is_private = not (args[0] if args else kwargs.get("shared"))
    if is_private and name and name == _file_name(filename):
        _checkpoint_regions[storage] = Region(name, storage.data_ptr(), storage.nbytes())
    return storage


def begin_sharing() -> None:
    """Checkpoints are noted before the supervisor decides, but count only once it says to share."""
    global _is_sharing
    _is_sharing = True


def has_regions() -> bool:
    return _is_sharing and bool(shared_regions or _checkpoint_regions)


def region_of(tensor: Any) -> Region | None:
    if not has_regions() or not is_dense_on_host(tensor):
        return None
    if region := shared_regions.get(tensor.untyped_storage().data_ptr()):
        return region
    address = tensor.data_ptr()
    regions = list(_checkpoint_regions.values())
    return next((each for each in regions if 0 <= address - each.address < each.size_bytes), None)


def _was_written_to(address: int, size_bytes: int) -> bool:
    """Raises OSError where the kernel does not tell, as in gVisor."""
    first_page = address // mmap.PAGESIZE
    page_count = (address + size_bytes - 1) // mmap.PAGESIZE - first_page + 1
    wanted_bytes = page_count * _PAGEMAP_ENTRY_BYTES
    with open("/proc/self/pagemap", "rb", buffering=0) as pagemap:
        raw = os.pread(pagemap.fileno(), wanted_bytes, first_page * _PAGEMAP_ENTRY_BYTES)
    if len(raw) != wanted_bytes:
        raise OSError("short read of the page map")
    top_bytes = raw[7::8] if sys.byteorder == "little" else raw[::8]
    return bool(top_bytes.translate(None, _UNWRITTEN_TOP_BYTES))


def name_by_hash(tensor: Any) -> str:
    return hashlib.sha256(memory_at(tensor.data_ptr(), size_bytes_of(tensor))).hexdigest()[:32]


def name_if_mapped(tensor: Any) -> str | None:
    """None for a tensor in private memory, and for one that this process has written to."""
    if (region := region_of(tensor)) is None:
        return None
    address, size_bytes = tensor.data_ptr(), size_bytes_of(tensor)
    try:
        if _was_written_to(address, size_bytes):
            return None
    except OSError:
        log_swallowed()
        return name_by_hash(tensor)
    if size_bytes == region.size_bytes:
        return region.name
    return derive_name(region.name, address - region.address, size_bytes)
