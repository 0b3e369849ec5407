"""The plain values in a pickle. Each class or function that it names becomes an inert stand-in."""

import io
import pickle
import pickletools
import re
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import IO, Any

from safelaunch.protocol.debug import log_swallowed
from safelaunch.sizes import MIB

# torch's format from before zip: three short pickles, the value, the storages' keys, their bytes.
LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_LEGACY_COUNT_BYTES = 8
_ELEMENT_BYTES = {
    **dict.fromkeys(("Bool", "Byte", "Char", "Untyped"), 1),
    **dict.fromkeys(("BFloat16", "Half", "Short"), 2),
    **dict.fromkeys(("Float", "Int"), 4),
    **dict.fromkeys(("Double", "Long"), 8),
}


class Inert:
    """Takes whatever a pickle does to an object, and keeps only its arguments and attributes."""

    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *arguments: object, **_: object) -> None:
        self.arguments = arguments

    def __setstate__(self, state: object) -> None:
        self.state = state

    def _ignore(self, *_: object) -> "Inert":
        return self

    __call__ = __setitem__ = append = extend = add = _ignore


class _InertUnpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        self.storages: dict[str, tuple[str, int]] = {}  # by key: type, and number of elements

    def find_class(self, module: str, name: str) -> type:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        return type(name, (Inert,), {})

    def persistent_load(self, reference: Any) -> Inert:
        if reference[0] == "storage":
            _, kind, key, _, count, *_ = reference
            self.storages[key] = (kind.__name__.removesuffix("Storage"), count)
        return Inert()


def read_bare(file: IO[bytes]) -> Any:
    """A pickle outside any zip. Raises EOFError if torch's storages after it are cut short."""
    value = _InertUnpickler(file).load()
    if value != LEGACY_MAGIC:
        return value
    _, _, reader = _InertUnpickler(file).load(), _InertUnpickler(file).load(), _InertUnpickler(file)
    value = reader.load()
    storages = [reader.storages[key] for key in _InertUnpickler(file).load()]
    end = file.tell() + sum(
        _LEGACY_COUNT_BYTES + count * _ELEMENT_BYTES.get(kind, 1) for kind, count in storages
    )
    if file.seek(0, io.SEEK_END) < end:
        raise EOFError
    return value


def read_outline(path: Path) -> Any:
    """Of a file that torch or pickle wrote. None if it cannot be read."""
    try:
        with open(path, "rb") as file:
            if file.peek(1).startswith(pickle.PROTO):
                return read_bare(file)
            with zipfile.ZipFile(file) as archive:
                name = next(name for name in archive.namelist() if name.endswith("/data.pkl"))
                return _InertUnpickler(io.BytesIO(archive.read(name))).load()
    except Exception:  # damaged input raises a dozen types; the check of the file names the cause
        log_swallowed()
        return None


def entry(outline: Any, *keys: str) -> Any:
    """From nested dicts. None if it is not there."""
    for key in keys:
        outline = outline.get(key) if isinstance(outline, dict) else None
    return outline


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
        log_swallowed()
        return None
    return None
