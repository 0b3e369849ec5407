"""Copies of tensors in a temporary file's pages, which the kernel can reclaim.

The libraries then save them as they would any host tensor, and so write the same files.
"""

import mmap
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

from safelaunch.agent.engines import heap
from safelaunch.agent.hooks import stepping_aside
from safelaunch.agent.link import link
from safelaunch.agent.loading.contents import memory_at, size_bytes_of
from safelaunch.protocol.engines import AboutToSave, SaveLightly

_ALIGNMENT_BYTES = 64  # torch's own
_FIRST_SEGMENT_BYTES = 64 << 20
# glibc seldom reuses a freed aligned block for the next of the same size, so its heap would grow.
_TRIM_EVERY_BYTES = 16 << 20


def _rounded_up(size_bytes: int, unit_bytes: int) -> int:
    return -(-size_bytes // unit_bytes) * unit_bytes


class Spill:
    def __init__(self, folder: str | None) -> None:
        self._folder = folder
        self._file: IO[bytes] | None = None
        self._segment: mmap.mmap | None = None
        self._segment_start = self._position = self._end = self._trimmed_at = 0
        self._addresses: set[int] = set()

    def copy(self, tensor: Any) -> Any | None:
        """An equal host tensor with a storage of its own. None if we cannot make one."""
        import torch

        is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_quantized
        if not (self._folder and is_plain and tensor.layout == torch.strided):
            return None
        if tensor.is_meta or not tensor.numel() or not tensor.is_contiguous():
            return None
        with stepping_aside(f"a temporary file in {self._folder} for this save"):
            return self._write(tensor.detach().cpu().resolve_conj().resolve_neg())
        self._folder = None
        return None

    def moved(self, tensor: Any) -> Any:
        """For a tensor that is a host copy already: ours in its place, where we can."""
        if tensor.data_ptr() in self._addresses:  # tied weights stay tied
            return tensor
        return tensor if (copy := self.copy(tensor)) is None else copy

    def close(self) -> None:
        """The file has no name, and goes when the last of its tensors does."""
        if self._file:
            self._file.close()

    def _write(self, tensor: Any) -> Any:
        import torch

        size_bytes = size_bytes_of(tensor)
        self._file = self._file or tempfile.TemporaryFile(dir=self._folder, buffering=0)  # noqa: SIM115
        if self._position + size_bytes > self._end:
            self._grow(self._file.fileno(), size_bytes)
        # Through the mapping, a full disk would be a SIGBUS.
        data, written = memory_at(tensor.data_ptr(), size_bytes), 0
        while written < size_bytes:
            written += os.pwrite(self._file.fileno(), data[written:], self._position + written)
        offset = self._position - self._segment_start
        flat = torch.frombuffer(self._segment, dtype=torch.uint8, count=size_bytes, offset=offset)
        self._position += _rounded_up(size_bytes, _ALIGNMENT_BYTES)
        self._addresses.add(flat.data_ptr())
        if self._position - self._trimmed_at >= _TRIM_EVERY_BYTES:
            self._trimmed_at = self._position
            heap.trim()
        return flat.view(tensor.dtype).view(tensor.shape).detach()

    def _grow(self, descriptor: int, least_bytes: int) -> None:
        # Each mapping holds a file descriptor, so they grow with the file.
        wanted_bytes = max(least_bytes, self._end // 4, _FIRST_SEGMENT_BYTES)
        size_bytes = _rounded_up(wanted_bytes, mmap.ALLOCATIONGRANULARITY)
        self._segment_start = self._position = self._end
        self._end += size_bytes
        os.ftruncate(descriptor, self._end)
        self._segment = mmap.mmap(
            descriptor, size_bytes, access=mmap.ACCESS_COPY, offset=self._segment_start
        )


@contextmanager
def spill_if_told(request: AboutToSave) -> Iterator[Spill | None]:
    """None: let the engine have its way."""
    link.claim_rank()
    answer = link.ask(request, SaveLightly) if request.spike_bytes else None
    if answer is None:
        yield None
        return
    spill = Spill(answer.spill_folder)
    heap.trim()
    try:
        yield spill
    finally:
        spill.close()
        heap.trim()
