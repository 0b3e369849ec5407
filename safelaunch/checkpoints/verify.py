"""Finding checkpoints, and judging each from its files alone."""

import json
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from safelaunch.checkpoints import save_state, trainer
from safelaunch.checkpoints.files import file_problem
from safelaunch.checkpoints.needs import IncompleteError, weight_files

_NUMBERED = re.compile(r"(?:checkpoint|ckpt|step|epoch|iter)[-_]?(\d+)", re.IGNORECASE)


@dataclass(frozen=True)
class Verdict:
    path: Path
    step: int | None
    problem: str | None


def names_in(folder: Path) -> set[str]:
    try:
        return set(os.listdir(folder))
    except OSError:
        return set()


def layout_of(folder: Path) -> ModuleType | None:
    names = names_in(folder)
    return next((layout for layout in (save_state, trainer) if layout.matches(folder, names)), None)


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


def problem_of(folder: Path, ranks: int | None = None, deep: bool = False) -> str | None:
    """Why a resume from this folder would fail or go wrong; None if it is good."""
    if not folder.is_dir():
        return "it is gone"
    names = names_in(folder)
    layout = layout_of(folder)
    try:
        if layout is None:
            weight_files(folder, names)
            return "it has no optimizer or random state"
        needed = layout.needed_files(folder, names, ranks or ranks_of(folder))
    except IncompleteError as error:
        return str(error)
    for name in dict.fromkeys(needed):
        if problem := file_problem(folder / name, deep):
            return f"{name} {problem}"
    return None


def find_checkpoints(folder: Path) -> list[Path]:
    """Those in the folder, or in accelerate's `checkpoints` inside it, or the folder itself."""
    parents = (folder, folder / "checkpoints")
    paths = [parent / name for parent in parents for name in names_in(parent)]
    return sorted(filter(is_checkpoint, paths)) or ([folder] if is_checkpoint(folder) else [])


def judge_all(folder: Path, deep: bool) -> list[Verdict]:
    """Oldest first."""
    paths = find_checkpoints(folder)
    # save_state records no rank count, so the last rank's absence shows only beside its siblings.
    siblings = [path for path in paths if layout_of(path) is save_state]
    ranks = max(map(ranks_of, siblings), default=None)
    verdicts = [
        Verdict(path, step_of(path), problem_of(path, ranks if path in siblings else None, deep))
        for path in paths
    ]
    series = {re.sub(r"\d+", "", path.name) for path in paths}
    if len(series) > 1:  # epoch_1 and step_50 count different things
        return sorted(verdicts, key=lambda verdict: verdict.path.stat().st_mtime_ns)
    return sorted(verdicts, key=lambda verdict: verdict.step or 0)
