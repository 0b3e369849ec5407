"""Messages about the files that a job writes, renames and reads. Paths are real and absolute."""

import re
from collections.abc import Iterator, Mapping
from itertools import islice

from safelaunch.protocol import Message

SHARD_SUFFIX = ".distcp"  # of `torch.distributed.checkpoint`, which saves each tensor into one
_COUNTER_KEY = re.compile(r"step|epoch|iter|update", re.IGNORECASE)
_MOST_DEPTH = 4
_MOST_ITEMS = 10_000


class Holds:
    """What a value that a script saves has of a training's state. These appear in the journal."""

    WEIGHTS = "weights"
    TRAINED = "trained"  # the very tensors that the optimizer updates, unlike an average of them
    OPTIMIZER = "optimizer"
    COUNTER = "counter"


def parts_of(value: object, depth: int = _MOST_DEPTH) -> Iterator[object]:
    """The value, and what lies in its containers. An optimizer's moments look like weights."""
    yield value
    if isinstance(value, Mapping):
        value = [x for key, x in value.items() if key != "state" or "param_groups" not in value]
    if depth and isinstance(value, list | tuple):
        for item in value:
            yield from parts_of(item, depth - 1)


def counters_in(value: object) -> dict[str, int]:
    items = islice(value.items(), _MOST_ITEMS) if isinstance(value, Mapping) else ()
    return {str(key): x for key, x in items if type(x) is int and _COUNTER_KEY.search(str(key))}


def state_in(value: object) -> set[str]:
    """What its containers alone show. It takes a live value, or the outline of a saved one."""
    found = set()
    for part in islice(parts_of(value), _MOST_ITEMS):
        if not isinstance(part, Mapping):
            continue
        if "param_groups" in part:
            found.add(Holds.OPTIMIZER)
        if hasattr(part, "_metadata"):  # `Module.state_dict` leaves this mark
            found.add(Holds.WEIGHTS)
        if counters_in(part):
            found.add(Holds.COUNTER)
    return found


class FileWrite(Message):
    """Request, before a file is created or written over. Answer: Proceed."""

    path: str
    key: str | None = None  # of the save that it belongs to
    is_added: bool = False  # by the script around the save, and not by the call itself
    is_open: bool = False  # it has been emptied already
    is_by_rename: bool = False  # which leaves the bytes of the file that was there alone
    holds: list[str] = []
    counters: dict[str, int] = {}


class FileRename(Message):
    """Request, before a file or a folder is renamed. Answer: Proceed."""

    source: str
    target: str


class FileRead(Message):
    """Before the first step, of a file where checkpoints lie."""

    path: str
    has_torch: bool  # so that we would see a step
