"""The layout of `torch.distributed.checkpoint`, and FSDP's files as accelerate writes them."""

import re
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path

from safelaunch.checkpoints.layouts.files import Piece, file_problem
from safelaunch.checkpoints.layouts.needs import (
    IncompleteError,
    Indexed,
    Needed,
    Ranks,
    names_in,
    numbers_in,
)
from safelaunch.checkpoints.layouts.outline import read_outline
from safelaunch.protocol.debug import log_swallowed

_SHARD = r"__(\d+)_\d+\.distcp"

_WHOLE = re.compile(r"pytorch_model_fsdp(_\d+)?\.bin")
_FOLDER = re.compile(r"(pytorch_model_fsdp|optimizer)_\d+")
_PER_RANK = re.compile(r"((?:pytorch_model_fsdp|optimizer)(?:_\d+)?)_rank\d+\.bin")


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
        log_swallowed()
        return str(error)
    problems = ((each.name, file_problem(folder / each.name, pieces=each.pieces)) for each in files)
    return next((f"{name} {problem}" for name, problem in problems if problem), None)


def fsdp_files(folder: Path, names: Collection[str], ranks: Ranks) -> Needed | None:
    """None if FSDP did not write this checkpoint."""
    whole = sorted(filter(_WHOLE.fullmatch, names))
    parts = set(filter(_FOLDER.fullmatch, names))
    stems = {match[1] for match in map(_PER_RANK.fullmatch, names) if match}
    if whole:
        return [*whole, "pytorch_model_fsdp.bin", "optimizer.bin"]
    if not parts and not stems:
        return None
    if not parts:
        stems |= {"pytorch_model_fsdp_0", "optimizer_0"}
    elif not stems:  # with both, it is a local state dict beside a sharded optimizer
        parts |= {"pytorch_model_fsdp_0", "optimizer_0"}
    own = [f"{stem}_rank{rank}.bin" for stem in sorted(stems) for rank in ranks.resuming]
    return [*own, *(file for part in sorted(parts) for file in indexed_files(folder, part))]
