"""Finding checkpoints, and judging each from its files alone."""

import json
import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from safelaunch.checkpoints import distributed, save_state, siblings, trainer
from safelaunch.checkpoints.files import OnRead, file_problem
from safelaunch.checkpoints.needs import IncompleteError, Indexed, Ranks, names_in, weight_files

_NUMBERED = re.compile(r"(?:checkpoint|ckpt|step|epoch|iter)[-_]?(\d+)", re.IGNORECASE)


@dataclass(frozen=True)
class Verdict:
    path: Path
    step: int | None
    problem: str | None
    is_by_siblings: bool = False  # its own files show no problem


def layout_of(folder: Path) -> ModuleType | None:
    names = names_in(folder)
    layouts = (distributed, save_state, trainer)
    return next((layout for layout in layouts if layout.matches(folder, names)), None)


def has_checkpoint_name(folder: Path) -> bool:
    """A folder with any other name may hold more than the checkpoint."""
    return bool(_NUMBERED.fullmatch(folder.name))


def is_checkpoint(folder: Path) -> bool:
    return folder.is_dir() and bool(has_checkpoint_name(folder) or layout_of(folder))


def step_of(path: Path) -> int | None:
    with suppress(OSError, ValueError, KeyError, TypeError):
        return int(json.loads((path / "trainer_state.json").read_bytes())["global_step"])
    numbers = re.findall(r"\d+", path.stem)
    return int(numbers[-1]) if numbers else None


def ranks_of(folder: Path) -> int:
    layout = layout_of(folder)
    return int(layout.count_ranks(folder, names_in(folder))) if layout else 1


def _files_to_check(folder: Path, layout: ModuleType, ranks: Ranks, deep: bool) -> list[Indexed]:
    names = names_in(folder)
    needed = layout.needed_files(folder, names, ranks)
    needed += distributed.added_files(folder, names)
    if deep:  # DeepSpeed and FSDP resume without these, but they are the model that users take
        with suppress(IncompleteError):
            needed += weight_files(folder, names)
    return [Indexed(each, ()) if isinstance(each, str) else each for each in dict.fromkeys(needed)]


def problem_of(
    folder: Path,
    ranks: int | None = None,
    deep: bool = False,
    only_ranks: Collection[int] | None = None,
    on_read: OnRead = lambda _: None,
) -> str | None:
    """Why a resume from this folder would fail or go wrong; None if it is good.

    `only_ranks` is for one node's own folder: it leaves out what only other ranks need.
    """
    if not folder.is_dir():
        return "it is gone"
    layout = layout_of(folder)
    try:
        if layout is None:
            weight_files(folder, names_in(folder))
            return "it has no optimizer or random state"
        files = _files_to_check(folder, layout, Ranks(ranks or ranks_of(folder), only_ranks), deep)
    except IncompleteError as error:
        return str(error)
    for file in files:
        if problem := file_problem(folder / file.name, deep, on_read, file.pieces):
            return f"{file.name} {problem}"
    return None


def deep_read_bytes(folder: Path) -> int:
    """About how much a deep check of this checkpoint reads."""
    total_bytes = 0
    if layout := layout_of(folder):
        with suppress(IncompleteError, OSError):
            for file in _files_to_check(folder, layout, Ranks(ranks_of(folder)), deep=True):
                total_bytes += (folder / file.name).stat().st_size
    return total_bytes


def find_checkpoints(folder: Path) -> list[Path]:
    """Those in the folder, or in accelerate's `checkpoints` inside it, or the folder itself."""
    parents = (folder, folder / "checkpoints")
    paths = [parent / name for parent in parents for name in names_in(parent)]
    found = sorted(filter(is_checkpoint, paths))
    if layout_of(folder):  # then a folder of shards in it is a part of it
        found = [
            path
            for path in found
            if has_checkpoint_name(path) or layout_of(path) is not distributed
        ]
    return found or ([folder] if is_checkpoint(folder) else [])


def judge_all(folder: Path, deep: bool, on_read: OnRead = lambda _: None) -> list[Verdict]:
    """Oldest first."""
    paths = find_checkpoints(folder)
    problems = {path: problem_of(path, deep=deep, on_read=on_read) for path in paths}
    losses = siblings.losses([path for path in paths if not problems[path]])
    verdicts = [
        Verdict(path, step_of(path), problems[path] or losses.get(path), path in losses)
        for path in paths
    ]
    if len(set(map(siblings.series_of, paths))) > 1:  # epoch_1 and step_50 count different things
        return sorted(verdicts, key=lambda verdict: verdict.path.stat().st_mtime_ns)
    return sorted(verdicts, key=lambda verdict: verdict.step or 0)
