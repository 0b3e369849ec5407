"""Whether one file is whole, judged from its own structure."""

import io
import json
import os
import pickle
import pickletools
import struct
import zipfile
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO, NamedTuple, cast

from safelaunch.checkpoints.layouts.outline import LEGACY_MAGIC, read_bare
from safelaunch.host.files import look_afresh
from safelaunch.protocol.debug import log_swallowed
from safelaunch.sizes import MIB

_MOST_HEADER_BYTES = 100 * MIB  # safetensors' own limit
_TORCH_SUFFIXES = (".pt", ".pth", ".bin", ".pkl", ".ckpt")
_CHUNK_BYTES = MIB

OnRead = Callable[[int], object]  # is told of each chunk's size


class Piece(NamedTuple):
    """Where an index says that one value lies in a file."""

    offset: int
    size_bytes: int
    is_zip: bool


def _check_safetensors(path: Path, size_bytes: int) -> None:
    with open(path, "rb") as file:
        (header_bytes,) = struct.unpack("<Q", file.read(8))
        if header_bytes > min(size_bytes - 8, _MOST_HEADER_BYTES):
            raise EOFError
        header = json.loads(file.read(header_bytes))
    ends = (entry["data_offsets"][1] for name, entry in header.items() if name != "__metadata__")
    if 8 + header_bytes + max(ends, default=0) != size_bytes:
        raise EOFError


def _read_through(file: IO[bytes], on_read: OnRead) -> None:
    while chunk := file.read(_CHUNK_BYTES):
        on_read(len(chunk))


def _check_zip(file: IO[bytes], deep: bool, on_read: OnRead) -> None:
    with zipfile.ZipFile(file) as archive:
        members = archive.infolist() if deep else []
        # torch writes zeros in place of checksums when it is told not to compute them.
        has_checksums = any(member.CRC for member in members)
        for member in members:
            try:
                with archive.open(member) as stream:
                    _read_through(stream, on_read)
            except zipfile.BadZipFile as error:
                if has_checksums:
                    raise zlib.error from error


def _check_torch_file(path: Path, deep: bool, on_read: OnRead) -> None:
    with open(path, "rb") as file:
        if not file.peek(1).startswith(pickle.PROTO):
            _check_zip(file, deep, on_read)
            return
        # Walking a bare pickle's opcodes runs none of them.
        if [argument for _, argument, _ in pickletools.genops(file)][1:] == [LEGACY_MAGIC, None]:
            file.seek(0)
            read_bare(file)
        if deep:
            file.seek(0)
            _read_through(file, on_read)


class _Window(io.RawIOBase):
    """A stretch of a file, as a file."""

    def __init__(self, descriptor: int, piece: Piece) -> None:
        self._descriptor, self._piece, self._position = descriptor, piece, 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._piece.size_bytes)[whence])
        return self._position

    def read(self, size: int = -1) -> bytes:
        left = max(0, self._piece.size_bytes - self._position)
        wanted = left if size < 0 else min(size, left)
        data = os.pread(self._descriptor, wanted, self._piece.offset + self._position)
        self._position += len(data)
        return data


def _check_pieces(path: Path, pieces: Sequence[Piece], deep: bool, on_read: OnRead) -> None:
    if path.stat().st_size < max(piece.offset + piece.size_bytes for piece in pieces):
        raise EOFError
    with open(path, "rb") as file:
        for piece in pieces if deep else ():
            window = cast(IO[bytes], _Window(file.fileno(), piece))
            if piece.is_zip:
                _check_zip(window, deep, on_read)
            else:
                _read_through(window, on_read)


def _is_zip(path: Path) -> bool:
    with open(path, "rb") as file:
        return file.read(4) == b"PK\x03\x04"


def file_problem(
    path: Path, deep: bool = False, on_read: OnRead = lambda _: None, pieces: Sequence[Piece] = ()
) -> str | None:
    """Why the file cannot be loaded, to follow its name.

    `deep` reads every byte, and checks the checksums that the format has. `pieces` are for a
    file that has no structure of its own.
    """
    look_afresh(path)
    try:
        size_bytes = path.stat().st_size
        if size_bytes == 0:
            return "is empty"
        if pieces:
            _check_pieces(path, pieces, deep, on_read)
        elif path.suffix == ".json":
            json.loads(path.read_bytes())
        elif path.suffix in _TORCH_SUFFIXES or path.name == ".metadata" or _is_zip(path):
            _check_torch_file(path, deep, on_read)
        else:
            if path.suffix == ".safetensors":
                _check_safetensors(path, size_bytes)
            if deep:
                with open(path, "rb") as file:
                    _read_through(file, on_read)
    except (FileNotFoundError, NotADirectoryError):
        log_swallowed()
        return "is missing"
    except OSError as error:
        log_swallowed()
        return f"cannot be read ({error.strerror})"
    except zlib.error:
        log_swallowed()
        return "fails its checksum"
    except Exception:  # the parsers raise a dozen types for damaged input
        log_swallowed()
        return "is cut short or damaged"
    return None
