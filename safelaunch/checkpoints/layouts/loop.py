"""The layout of our own checkpoints of a hand-written loop, or of a Lightning fit."""

from collections.abc import Collection
from pathlib import Path

from safelaunch.checkpoints.layouts.needs import Needed, Ranks, numbers_in
from safelaunch.protocol.loops import LOOP_FILE_PREFIX, loop_file_names

_POSITION = rf"{LOOP_FILE_PREFIX}(\d+)\.json"


def matches(folder: Path, names: Collection[str]) -> bool:
    return bool(numbers_in(names, _POSITION))


def count_ranks(folder: Path, names: Collection[str]) -> int:
    return max(numbers_in(names, _POSITION)) + 1


def needed_files(folder: Path, names: Collection[str], ranks: Ranks) -> Needed:
    """An engine's shards are not among them: the journal knows which files it wrote."""
    return [name for rank in ranks.resuming for name in loop_file_names(rank)]
