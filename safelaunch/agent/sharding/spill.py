"""Copies of tensors in a temporary file's pages, which the kernel can reclaim.

The libraries then save them as they would any host tensor, and so write the same files.
"""

import mmap
import os
import tempfile
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import IO, Any

from safelaunch.agent import heap
from safelaunch.agent.features import (
    best_effort,
)
from safelaunch.agent.link import link
from safelaunch.agent.loading.contents import memory_at, size_bytes_of
from safelaunch.protocol.engines import AboutToSave, LowMemorySave

_ALIGNMENT_BYTES = 64  # torch's own
# Without it Linux refuses a mapping that is larger than the RAM. Python names it from 3.13.
_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x40 if "ppc" in os.uname().machine else 0x4000)
_FIRST_SEGMENT_BYTES = 64 << 20
# glibc seldom reuses a freed aligned block for the next of the same size, so its heap would grow.
_TRIM_EVERY_BYTES = 16 << 20
# Less is not worth a thread's waking, and more should not stay in RAM beside the next tensor.
_IN_BACKGROUND_BYTES = range(128 << 10, 128 << 20)


def _rounded_up(size_bytes: int, unit_bytes: int) -> int:
    return -(-size_bytes // unit_bytes) * unit_bytes


def _is_plain(tensor: Any) -> bool:
    import torch

    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.is_quantized:
        return False
    if tensor.layout != torch.strided or tensor.is_meta:
        return False
    return bool(tensor.numel() and tensor.is_contiguous())


def _on_host(tensor: Any) -> Any:
    return tensor.detach().cpu().resolve_conj().resolve_neg()


def write_all(descriptor: int, data: memoryview, position: int) -> None:
    """Through a mapping, a full disk would be a SIGBUS."""
    written = 0
    while written < len(data):
        written += os.pwrite(descriptor, data[written:], position + written)


def map_privately(descriptor: int, size_bytes: int, position: int = 0) -> mmap.mmap:
    """Writable, like any other memory: a page that is written to is copied into RAM."""
    return mmap.mmap(descriptor, size_bytes, mmap.MAP_PRIVATE | _MAP_NORESERVE, offset=position)


class Spill:
    def __init__(
        self, folder: str | None, purpose: str = "this save", is_synced: bool = False
    ) -> None:
        """If `is_synced`, a write waits for the disk, since some report a failure only then."""
        self._folder, self._can_write = folder, folder is not None
        self._purpose, self._is_synced = purpose, is_synced
        self._file: IO[bytes] | None = None
        self._segment: mmap.mmap | None = None
        self._segment_start = self._position = self._end = self._trimmed_at = 0
        self._addresses: set[int] = set()
        self._writer = ThreadPoolExecutor(1, "safelaunch-spill")
        self._under_way: tuple[Future[None], Any, Any] | None = None  # a write, from and to

    @property
    def can_write(self) -> bool:
        return self._can_write

    def copy(self, tensor: Any) -> Any | None:
        """An equal host tensor with a storage of its own. None if we cannot make one."""
        self._recover()
        if self._can_write and _is_plain(tensor):
            with self._or_give_up():
                source = _on_host(tensor)
                descriptor, position, copy = self._place_for(source)
                self._write(descriptor, source, position)
                return copy
        return None

    def moved(self, tensor: Any) -> Any:
        """For a tensor that is a host copy already: ours in its place, where we can."""
        self._recover()
        if tensor.data_ptr() in self._addresses:  # tied weights stay tied
            return tensor
        return tensor if (copy := self.copy(tensor)) is None else copy

    def moving(self, tensor: Any) -> Any:
        """Like `moved`, but written while the next is gathered, which all ranks are waiting for.

        The result has the right values at all times: it changes its storage once that is full.
        """
        self._recover()
        if not (self._can_write and _is_plain(tensor)):
            return tensor
        if (
            size_bytes_of(tensor) in _IN_BACKGROUND_BYTES
            and tensor.data_ptr() not in self._addresses
        ):
            with self._or_give_up():
                source = _on_host(tensor)
                descriptor, position, copy = self._place_for(source)
                self._under_way = (
                    self._writer.submit(self._write, descriptor, source, position),
                    source,
                    copy,
                )
                return source
        return self.moved(tensor)

    def close(self) -> None:
        """The file has no name, and goes when the last of its tensors does."""
        self._recover()
        self._writer.shutdown()
        if self._file:
            self._file.close()

    @contextmanager
    def _or_give_up(self) -> Iterator[None]:
        self._can_write = False
        with best_effort(f"a temporary file in {self._folder} for {self._purpose}"):
            yield
            self._can_write = True

    def _write(self, descriptor: int, tensor: Any, position: int) -> None:
        write_all(descriptor, memory_at(tensor.data_ptr(), size_bytes_of(tensor)), position)
        if self._is_synced:
            os.fdatasync(descriptor)

    def _recover(self) -> None:
        under_way, self._under_way = self._under_way, None
        if under_way:
            with self._or_give_up():
                write, source, copy = under_way
                write.result()
                source.data = copy
        if self._position - self._trimmed_at >= _TRIM_EVERY_BYTES:
            self._trimmed_at = self._position
            heap.trim()

    def _place_for(self, tensor: Any) -> tuple[int, int, Any]:
        """The file's descriptor, a position in it, and a tensor that is mapped from there."""
        import torch

        size_bytes = size_bytes_of(tensor)
        self._file = self._file or tempfile.TemporaryFile(dir=self._folder, buffering=0)  # noqa: SIM115
        if self._position + size_bytes > self._end:
            self._grow(self._file.fileno(), size_bytes)
        position, offset = self._position, self._position - self._segment_start
        flat = torch.frombuffer(self._segment, dtype=torch.uint8, count=size_bytes, offset=offset)
        self._position += _rounded_up(size_bytes, _ALIGNMENT_BYTES)
        self._addresses.add(flat.data_ptr())
        return self._file.fileno(), position, flat.view(tensor.dtype).view(tensor.shape).detach()

    def _grow(self, descriptor: int, least_bytes: int) -> None:
        # Each mapping holds a file descriptor, so they grow with the file.
        wanted_bytes = max(least_bytes, self._end // 4, _FIRST_SEGMENT_BYTES)
        size_bytes = _rounded_up(wanted_bytes, mmap.ALLOCATIONGRANULARITY)
        self._segment_start = self._position = self._end
        self._end += size_bytes
        os.ftruncate(descriptor, self._end)
        self._segment = map_privately(descriptor, size_bytes, self._segment_start)


@contextmanager
def spill_if_told(request: AboutToSave) -> Iterator[Spill | None]:
    """None: let the engine have its way.

    Every rank comes here, with a copy to make or not: in a low-memory save, each gives back what
    its steps have left in the heap, and afterwards what the save has.
    """
    link.claim_rank()
    answer = link.ask(request, LowMemorySave)
    if answer is None:
        yield None
        return
    spill = Spill(answer.spill_folder)
    heap.trim()
    try:
        yield spill if request.spike_bytes else None
    finally:
        spill.close()
        heap.trim()
