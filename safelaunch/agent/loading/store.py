"""The node's shared tensors: one file each, written once by whichever rank needs it first.

A file has its final name only when it is whole, and is never written to again. Each use maps it
anew and copy-on-write, so that no two tensors alias, and a freed tensor's pages go with it.
"""

import ctypes
import errno
import mmap
import os
import weakref
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from safelaunch.agent.link import link
from safelaunch.agent.loading.contents import (
    Region,
    derive_name,
    memory_at,
    shared_regions,
    size_bytes_of,
)
from safelaunch.protocol.debug import log_swallowed, suppress
from safelaunch.protocol.loading import WroteShared
from safelaunch.protocol.locks import lock_after_writer

# Stays in the CPU's cache between the conversion and the write.
CHUNK_BYTES = 1 << 20
_DEFAULT_MAX_MAP_COUNT = 65530
_LONGEST_SILENCE_S = 60  # of a rank that is writing the file which we need

# Python's own mmap keeps a descriptor open for each mapping, and models have thousands of tensors.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long)
_libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)


class CannotShareError(Exception):
    """This tensor has to be private."""


def _max_map_count() -> int:
    try:
        return int(Path("/proc/sys/vm/max_map_count").read_text())
    except (OSError, ValueError):
        log_swallowed()
        return _DEFAULT_MAX_MAP_COUNT


def _unmap(region: Region) -> None:
    del shared_regions[region.address]
    _libc.munmap(region.address, region.size_bytes)


def _map(path: Path, size_bytes: int) -> Any:
    """A storage over the file, or None if the file is not there."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except FileNotFoundError:
        log_swallowed()
        return None
    try:
        if os.fstat(descriptor).st_size != size_bytes:
            raise CannotShareError("a shared file has been altered")
        protection = mmap.PROT_READ | mmap.PROT_WRITE
        address = _libc.mmap(None, size_bytes, protection, mmap.MAP_PRIVATE, descriptor, 0)
    finally:
        os.close(descriptor)
    if address == -1:
        raise CannotShareError(os.strerror(ctypes.get_errno()))
    region = shared_regions[address] = Region(path.name, address, size_bytes)
    buffer = (ctypes.c_char * size_bytes).from_address(address)
    weakref.finalize(buffer, _unmap, region).atexit = False
    return torch.frombuffer(buffer, dtype=torch.uint8).untyped_storage()


def _converted_chunks(source: Any, dtype: Any) -> Iterator[memoryview]:
    flat = source.detach().as_strided((source.numel(),), (1,))
    # Not from malloc, which would keep dozens of these after they are freed.
    scratch = torch.frombuffer(mmap.mmap(-1, CHUNK_BYTES, mmap.MAP_PRIVATE), dtype=dtype)
    for start in range(0, len(flat), len(scratch)):
        chunk = flat[start : start + len(scratch)]
        if chunk.dtype != dtype:
            chunk = scratch[: len(chunk)].copy_(chunk)
        yield memory_at(chunk.data_ptr(), size_bytes_of(chunk))


def _write_once(path: Path, source: Any, dtype: Any, keep_free_bytes: int) -> None:
    size_bytes = source.numel() * dtype.itemsize
    draft = path.with_suffix(".part")
    descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT, 0o600)
    try:
        # The kernel frees this lock if its holder dies, and the next rank starts the file again.
        # Where locks do nothing, the ranks write the same bytes to the same places.
        lock_after_writer(descriptor, _LONGEST_SILENCE_S)
        if path.exists():
            draft.unlink(missing_ok=True)
        elif os.path.samestat(os.fstat(descriptor), draft.stat()):
            _fill(draft, descriptor, source, dtype, size_bytes + keep_free_bytes)
            draft.rename(path)
            link.tell(WroteShared(size_bytes))
    finally:
        os.close(descriptor)


def _fill(draft: Path, descriptor: int, source: Any, dtype: Any, needed_bytes: int) -> None:
    space = os.fstatvfs(descriptor)
    if space.f_bavail * space.f_frsize + os.fstat(descriptor).st_size < needed_bytes:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    try:
        # Not through a mapping, where a full disk would be a SIGBUS.
        for chunk in _converted_chunks(source, dtype):
            while chunk:
                chunk = chunk[os.write(descriptor, chunk) :]
    except OSError:
        with suppress(OSError):
            draft.unlink()  # to cut it short would leave zeros under another writer
        raise


class Store:
    def __init__(self, keep_free_bytes_by_folder: Mapping[str, int]) -> None:
        self._keep_free_bytes_by_folder = keep_free_bytes_by_folder
        # The other half is for the allocator, which fails when it can map no more.
        self._most_mappings = _max_map_count() // 2

    def copy_of(self, source: Any, source_name: str, dtype: Any) -> Any:
        """What `source.to(dtype, copy=True)` gives, in pages that all ranks share."""
        if len(shared_regions) >= self._most_mappings:
            raise CannotShareError("vm.max_map_count is too low for so many tensors")
        is_cast = dtype != source.dtype
        name = derive_name(source_name, source.dtype, dtype) if is_cast else source_name
        storage = self._find_or_write(name, source, dtype)
        tensor = torch.empty(0, dtype=dtype, device="cpu")
        return tensor.set_(storage, 0, source.shape, source.stride())

    def _find_or_write(self, name: str, source: Any, dtype: Any) -> Any:
        size_bytes = source.numel() * dtype.itemsize
        for folder in self._keep_free_bytes_by_folder:
            if (storage := _map(Path(folder, name), size_bytes)) is not None:
                return storage
        reason: str | None = "a shared file vanished"
        for folder, keep_free_bytes in self._keep_free_bytes_by_folder.items():
            try:
                _write_once(Path(folder, name), source, dtype, keep_free_bytes)
            except OSError as error:
                log_swallowed()
                reason = error.strerror
                continue
            if (storage := _map(Path(folder, name), size_bytes)) is not None:
                return storage
        raise CannotShareError(reason)
