"""Whether one file is whole, judged from its own structure."""

import json
import pickletools
import re
import struct
import zipfile
import zlib
from pathlib import Path

from safelaunch.sizes import MIB

_MOST_HEADER_BYTES = 100 * MIB  # safetensors' own limit
_TORCH_SUFFIXES = (".pt", ".pth", ".bin", ".pkl", ".ckpt")


def _check_safetensors(path: Path, size_bytes: int) -> None:
    with open(path, "rb") as file:
        (header_bytes,) = struct.unpack("<Q", file.read(8))
        if header_bytes > min(size_bytes - 8, _MOST_HEADER_BYTES):
            raise EOFError
        header = json.loads(file.read(header_bytes))
    ends = (entry["data_offsets"][1] for name, entry in header.items() if name != "__metadata__")
    if 8 + header_bytes + max(ends, default=0) != size_bytes:
        raise EOFError


def _check_torch_file(path: Path, deep: bool) -> None:
    with open(path, "rb") as file:
        start = file.read(4)
        file.seek(0)
        if start.startswith(b"\x80"):  # a bare pickle; walking its opcodes runs none of them
            for _ in pickletools.genops(file):
                pass
            return
        with zipfile.ZipFile(file) as archive:
            # torch writes zeros in place of checksums when it is told not to compute them.
            if deep and any(member.CRC for member in archive.infolist()) and archive.testzip():
                raise zlib.error


def file_problem(path: Path, deep: bool = False) -> str | None:
    """Why the file cannot be loaded, to follow its name. `deep` also checks zip checksums."""
    try:
        size_bytes = path.stat().st_size
        if size_bytes == 0:
            return "is empty"
        if path.suffix == ".safetensors":
            _check_safetensors(path, size_bytes)
        elif path.suffix == ".json":
            json.loads(path.read_bytes())
        elif path.suffix in _TORCH_SUFFIXES or path.name == ".metadata":
            _check_torch_file(path, deep)
    except (FileNotFoundError, NotADirectoryError):
        return "is missing"
    except OSError as error:
        return f"cannot be read ({error.strerror})"
    except zlib.error:
        return "fails its checksum"
    except Exception:  # the parsers raise a dozen types for damaged input
        return "is cut short or damaged"
    return None


def pickled_integer(path: Path, key: str) -> int | None:
    """The integer that follows `key` in a torch file's pickle, found without unpickling."""
    try:
        with zipfile.ZipFile(path) as archive:
            name = next(name for name in archive.namelist() if name.endswith("/data.pkl"))
            with archive.open(name) as member:
                data = member.read(16 * MIB)
        after_key = False
        for opcode, argument, _ in pickletools.genops(data):
            if re.search("PUT|MEMOIZE|FRAME", opcode.name):
                continue
            if after_key and opcode.name.startswith("BININT") and isinstance(argument, int):
                return argument
            after_key = argument == key
    except Exception:  # a damaged file is reported by file_problem
        return None
    return None
