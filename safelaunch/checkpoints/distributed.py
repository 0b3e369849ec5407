"""The layout of `torch.distributed.checkpoint`: `.metadata` says what lies where in the rest."""

from collections import defaultdict
from collections.abc import Collection
from pathlib import Path

from safelaunch.checkpoints.files import Piece, file_problem
from safelaunch.checkpoints.needs import IncompleteError, Indexed, Needed, Ranks, numbers_in
from safelaunch.checkpoints.outline import read_outline

_SHARD = r"__(\d+)_\d+\.distcp"


def matches(folder: Path, names: Collection[str]) -> bool:
    if any(name.startswith(("rng_state", "random_states")) for name in names):
        return False  # shards that lie among the Trainer's or accelerate's own files
    return bool(numbers_in(names, _SHARD)) or (
        ".metadata" in names and (folder / ".metadata").is_file()
    )


def count_ranks(folder: Path, names: Collection[str]) -> int:
    return max(numbers_in(names, _SHARD), default=0) + 1


def indexed_files(folder: Path, part: str) -> Needed:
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


def needed_files(folder: Path, names: Collection[str], ranks: Ranks) -> Needed:
    return indexed_files(folder, ".")
