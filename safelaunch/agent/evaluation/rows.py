"""One output's rows, batch after batch, joined into one array without a second copy.

They are written unpadded, since the widest batch is known only at the end. Then each moves to its
place in the same file, the last first, so that none is written over before it has been read.
"""

import math
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO, Any

import numpy

from safelaunch.agent import heap
from safelaunch.agent.features import best_effort
from safelaunch.agent.link import link
from safelaunch.agent.sharding.spill import map_privately, write_all

PIECE_BYTES = 16 << 20  # the most that is copied at once, unless one row is larger
_KEPT_FREE_BYTES = 32 << 20  # of the disk, for the script's logs


@dataclass(frozen=True)
class _Piece:
    shape: tuple[int, ...]
    position: int = 0  # in the file
    in_ram: Any = None  # the rows themselves, if the file did not take them


class Rows:
    """With no folder, or from the first write that fails, they wait in RAM."""

    def __init__(self, folder: str | None, dtype: Any, padding: int) -> None:
        self._folder, self._can_write = folder, folder is not None
        self._dtype, self._padding = dtype, numpy.array(padding).astype(dtype)
        self._file: IO[bytes] | None = None
        self._pieces: list[_Piece] = []
        self._end = 0

    @property
    def is_in_file(self) -> bool:
        return self._can_write

    def append(self, rows: Any) -> None:
        self._pieces.append(self._stored(rows, self._end))
        self._end += rows.nbytes

    def joined(self) -> Any:
        """A writable array, padded along its second axis. The file goes when the array does."""
        shapes = [piece.shape for piece in self._pieces]
        shape = (sum(each[0] for each in shapes), *max(each[1:] for each in shapes))
        try:
            if self._can_write and self._size_bytes(shape) > self._end:
                self._pad_in_file(shape)
            if self._can_write and self._file and self._end:
                with self._or_give_up():
                    pages = map_privately(self._file.fileno(), self._size_bytes(shape))
                    return numpy.frombuffer(pages, self._dtype).reshape(shape)
            return self._joined_in_ram(shape)
        finally:
            if self._file:
                self._file.close()

    def _size_bytes(self, shape: tuple[int, ...]) -> int:
        return math.prod(shape) * int(self._dtype.itemsize)

    @contextmanager
    def _or_give_up(self) -> Iterator[None]:
        self._can_write = False
        with best_effort(f"a temporary file in {self._folder} for the predictions"):
            yield
            self._can_write = True

    def _descriptor_with_room(self, end: int) -> int:
        self._file = self._file or tempfile.TemporaryFile(dir=self._folder, buffering=0)  # noqa: SIM115
        descriptor = self._file.fileno()
        space = os.fstatvfs(descriptor)
        if end > self._end and space.f_bavail * space.f_frsize < end - self._end + _KEPT_FREE_BYTES:
            raise OSError("the disk is full")
        return descriptor

    def _stored(self, rows: Any, position: int) -> _Piece:
        if self._can_write:
            with self._or_give_up():
                descriptor = self._descriptor_with_room(position + rows.nbytes)
                write_all(descriptor, _bytes_of(numpy.ascontiguousarray(rows)), position)
                os.fdatasync(descriptor)  # some disks report a failure only here
                return _Piece(rows.shape, position)
        return _Piece(rows.shape, in_ram=rows.copy())

    def _read(self, piece: _Piece) -> Any:
        link.beat()
        if piece.in_ram is not None or self._file is None:
            return piece.in_ram
        rows = numpy.empty(piece.shape, self._dtype)
        unread, position = _bytes_of(rows), piece.position
        while len(unread):
            if not (count := os.preadv(self._file.fileno(), [unread], position)):
                raise OSError(f"the predictions' temporary file in {self._folder} has shrunk")
            unread, position = unread[count:], position + count
        return rows

    def _pad_into(self, place: Any, rows: Any) -> Any:
        if rows.shape == place.shape:
            place[...] = rows
        else:
            place[:, : rows.shape[1]], place[:, rows.shape[1] :] = rows, self._padding
        return place

    def _split(self, piece: _Piece, most_rows: int) -> Iterator[_Piece]:
        count, *row_shape = piece.shape
        for first in range(0, count, most_rows):
            position = piece.position + self._size_bytes((first, *row_shape))
            yield _Piece((min(most_rows, count - first), *row_shape), position)

    def _pad_in_file(self, shape: tuple[int, ...]) -> None:
        """If the disk fails on the way, each piece is still whole, in one place or the other."""
        position = self._size_bytes(shape)
        with self._or_give_up():
            self._descriptor_with_room(position)
        self._end = position
        most_rows = max(1, PIECE_BYTES // self._size_bytes(shape[1:]))
        self._pieces = [part for piece in self._pieces for part in self._split(piece, most_rows)]
        for index, piece in reversed(list(enumerate(self._pieces))):
            padded_shape = (piece.shape[0], *shape[1:])
            position -= self._size_bytes(padded_shape)
            if self._can_write and piece != _Piece(padded_shape, position):
                rows = self._pad_into(numpy.empty(padded_shape, self._dtype), self._read(piece))
                self._pieces[index] = self._stored(rows, position)

    def _joined_in_ram(self, shape: tuple[int, ...]) -> Any:
        """The array's pages are taken only as they are filled, and each piece is freed at once."""
        joined, end, untrimmed_bytes = numpy.empty(shape, self._dtype), shape[0], 0
        while self._pieces:
            rows = self._read(self._pieces.pop())
            self._pad_into(joined[end - len(rows) : end], rows)
            end, untrimmed_bytes = end - len(rows), untrimmed_bytes + rows.nbytes
            if untrimmed_bytes >= PIECE_BYTES:
                untrimmed_bytes = 0
                heap.trim()
        return joined


def _bytes_of(rows: Any) -> memoryview:
    return memoryview(rows.reshape(-1).view(numpy.uint8))
