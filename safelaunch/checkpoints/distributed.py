"""The layout of `torch.distributed.checkpoint`: `.metadata` says what lies where in the rest."""

import re
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path

from safelaunch.checkpoints.files import Piece, file_problem
from safelaunch.checkpoints.needs import (
    IncompleteError,
    Indexed,
    Needed,
    Ranks,
    names_in,
    numbers_in,
)
from safelaunch.checkpoints.outline import read_outline

_SHARD = r"__(\d+)_\d+\.distcp"


def _has_shards(folder: Path, names: Collection[str]) -> bool:
    has_index = ".metadata" in names and (folder / ".metadata").is_file()
    return has_index or bool(numbers_in(names, _SHARD))


def matches(folder: Path, names: Collection[str]) -> bool:
    if any(name.startswith(("rng_state", "random_states")) for name in names):
        return False  # shards that lie among the Trainer's or accelerate's own files
    return _has_shards(folder, names)


def count_ranks(folder: Path, names: Collection[str]) -> int:
    return max(numbers_in(names, _SHARD), default=0) + 1


def indexed_files(folder: Path, part: str) -> list[Indexed]:
    """Any rank may read any of them: a value that all ranks hold is saved by just one."""
    index = str(Path(part, ".metadata"))
    pieces: dict[str, list[Piece]] = defaultdict(list)
    try:
        for place in read_outline(folder / index).state["storage_data"].values():
            name = place.state["relative_path"]
            is_zip = name.endswith(".distcp") and not place.state.get("transform_descriptors")
            pieces[name].append(Piece(place.state["offset"], place.state["length"], is_zip))
    except (AttributeError, KeyError, TypeError) as error:
        problem = file_problem(folder / index) or "is no index of shards"
        raise IncompleteError(f"{index} {problem}") from error
    return [Indexed(str(Path(part, name)), tuple(pieces[name])) for name in sorted(pieces)]


def added_files(folder: Path, names: Collection[str]) -> list[Indexed]:
    """Those that a script has put beside another layout's, or in a folder among them."""
    parts = [".", *sorted(name for name in names if not re.search(r"\d", name))]  # or a series
    parts = [part for part in parts if _has_shards(folder / part, names_in(folder / part))]
    return [file for part in parts for file in indexed_files(folder, part)]


def needed_files(folder: Path, names: Collection[str], ranks: Ranks) -> Needed:
    return [*indexed_files(folder, ".")]


def shards_problem(folder: Path) -> str | None:
    """For a checkpoint of a layout that we do not know: whether such shards in it are whole."""
    try:
        files = added_files(folder, names_in(folder))
    except IncompleteError as error:
        return str(error)
    problems = ((each.name, file_problem(folder / each.name, pieces=each.pieces)) for each in files)
    return next((f"{name} {problem}" for name, problem in problems if problem), None)
