"""The parts that the layouts have in common. Each function names the files that a resume reads."""

import json
import os
import re
from collections.abc import Collection
from itertools import filterfalse
from pathlib import Path

from msgspec import Struct

from safelaunch.checkpoints.layouts.files import Piece
from safelaunch.host.files import is_deleted_but_open
from safelaunch.protocol.debug import log_swallowed

_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_ADAPTERS = ("adapter_model.safetensors", "adapter_model.bin")


class IncompleteError(Exception):
    """Something is missing that has no single file name."""


class NoWeightsError(IncompleteError):
    """None under a name that we know. A save hook or a subclass may have put them elsewhere."""


class Ranks(Struct, frozen=True):
    count: int  # that saved
    only: Collection[int] | None = None  # those whose resume we ask about; None means all
    any_weights: bool = False  # we saw the save finish, and the script's own code loads them

    @property
    def resuming(self) -> list[int]:
        return [rank for rank in range(self.count) if self.only is None or rank in self.only]


class Indexed(Struct, frozen=True):
    """A file that only an index elsewhere can show to be whole."""

    name: str
    pieces: tuple[Piece, ...]


Needed = list[str | Indexed]


def names_in(folder: Path) -> set[str]:
    try:
        return set(filterfalse(is_deleted_but_open, os.listdir(folder)))
    except OSError:
        log_swallowed()
        return set()


def numbers_in(names: Collection[str], pattern: str) -> list[int]:
    return [int(match[1]) for name in names if (match := re.fullmatch(pattern, name))]


def weight_files(folder: Path, names: Collection[str], is_needed: bool = True) -> Needed:
    for name in _WEIGHTS:
        if name in names:
            return [name]
        if (index := f"{name}.index.json") in names:
            try:
                shards = json.loads((folder / index).read_bytes())["weight_map"].values()
                return [index, *sorted(set(map(str, shards)))]
            except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
                raise IncompleteError(f"{index} is cut short or damaged") from error
    # PEFT keeps each adapter but the default one in a folder of its own.
    adapters = [
        str(path.relative_to(folder))
        for name in _ADAPTERS
        for path in (*folder.glob(name), *folder.glob(f"*/{name}"))
    ]
    if not adapters and is_needed:
        raise NoWeightsError("it has no weights")
    return [*adapters, *(str(Path(name).with_name("adapter_config.json")) for name in adapters)]
