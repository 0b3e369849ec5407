"""Finding checkpoints, and judging each from its own files and its siblings'."""

import json
import re
from collections import Counter
from collections.abc import Collection, Sequence
from itertools import islice
from pathlib import Path
from types import ModuleType

from msgspec import Struct

from safelaunch.checkpoints.layouts import distributed, loop, save_state, trainer, zero
from safelaunch.checkpoints.layouts.files import OnRead, file_problem
from safelaunch.checkpoints.layouts.needs import (
    IncompleteError,
    Indexed,
    NoWeightsError,
    Ranks,
    names_in,
    weight_files,
)
from safelaunch.checkpoints.layouts.outline import entry, read_outline
from safelaunch.host.files import is_deleted_but_open, look_afresh_above
from safelaunch.protocol.debug import log_swallowed, suppress

# Of these, a checkpoint's other files do not say whether it should have them.
_UNRECORDED = re.compile(
    r"(optimizer|scheduler|sampler|dl_state_dict|custom_checkpoint|random_states)(_\d+)?\.(bin|pkl)"
    r"|(model|pytorch_model|pytorch_model_fsdp)_\d+\.(safetensors|bin)|scaler\.pt"
    r"|layer_\d+-.*model_states\.pt|expp_rank_.*_optim_states\.pt"
)

UNKNOWN_LAYOUT = "we do not know its layout, and did not see it saved"
_NUMBERED = re.compile(r"(?:checkpoint|ckpt|step|epoch|iter)[-_]?(\d+)", re.IGNORECASE)
_ENGINE_FILES = ("rng_state", "random_states", "training_args", "optimizer.bin", "latest")
_MOST_FILES_SEARCHED = 1000


def series_of(path: Path) -> str:
    return re.sub(r"\d+", "", path.name)


def _unrecorded_files(folder: Path) -> frozenset[str]:
    names = names_in(folder)
    names |= {name for tag in zero.tags_in(names) for name in names_in(folder / tag)}
    return frozenset(filter(_UNRECORDED.fullmatch, names))


def _had_a_scheduler(folder: Path) -> bool:
    """Most schedulers leave this mark, whether or not the script has them saved."""
    groups = entry(read_outline(folder / "optimizer.bin"), "param_groups")
    return isinstance(groups, list) and any(
        entry(each, "initial_lr") is not None for each in groups
    )


def _is_another_job(folder: Path, sibling: Path) -> bool:
    if save_state.recorded_ranks(folder) != save_state.recorded_ranks(sibling):
        return True
    has_optimizer = (folder / "optimizer.bin").exists()
    return has_optimizer and _had_a_scheduler(folder) != _had_a_scheduler(sibling)


def losses(folders: Sequence[Path]) -> dict[Path, str]:
    """For each checkpoint that has only a part of a sibling's files, one that it lacks.

    Two with the very same files have lost none: the job has changed, say to fewer ranks.
    """
    series: dict[str, dict[Path, frozenset[str]]] = {}
    for folder in folders:
        series.setdefault(series_of(folder), {})[folder] = _unrecorded_files(folder)
    found = {}
    for files in series.values():
        counts = Counter(files.values())
        for folder, own in files.items():
            for sibling, theirs in files.items() if counts[own] == 1 else ():
                if own < theirs and not _is_another_job(folder, sibling):
                    found[folder] = f"{min(theirs - own)} is missing, and {sibling.name} has it"
                    break
    return found


class Verdict(Struct, frozen=True):
    path: Path
    step: int | None
    problem: str | None
    is_by_siblings: bool = False  # its own files show no problem
    is_unverified: bool = False  # `problem` says why we cannot judge it
    our_kind: str | None = None  # None: the script's own


def layout_of(folder: Path, names: Collection[str] | None = None) -> ModuleType | None:
    names = names_in(folder) if names is None else names
    layouts = (loop, distributed, save_state, trainer)
    return next((layout for layout in layouts if layout.matches(folder, names)), None)


def has_checkpoint_name(folder: Path) -> bool:
    """It says where to look, and never whose the files are."""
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


def _files_to_check(
    folder: Path, layout: ModuleType, ranks: Ranks, deep: bool, names: Collection[str] | None = None
) -> list[Indexed]:
    names = names_in(folder) if names is None else names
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
    *,
    among: Collection[str] | None = None,
    any_weights: bool = False,
) -> str | None:
    """Why a resume from this folder would fail or go wrong; None if it is good.

    `only_ranks` is for one node's own folder: it leaves out what only other ranks need. `among`
    are the files of a save that we saw, so that others in its folder do not count.
    """
    look_afresh_above([folder])
    if not folder.is_dir():
        return "it is gone"
    names = names_in(folder) if among is None else {Path(each).parts[0] for each in among}
    layout = layout_of(folder, names)
    try:
        if layout is None:
            weight_files(folder, names)
            return "it has no optimizer or random state"
        wanted = Ranks(ranks or ranks_of(folder), only_ranks, any_weights)
        files = _files_to_check(folder, layout, wanted, deep, names)
    except IncompleteError as error:
        log_swallowed()
        return str(error)
    look_afresh_above(folder / file.name for file in files)
    for file in files:
        if problem := file_problem(folder / file.name, deep, on_read, file.pieces):
            return f"{file.name} {problem}"
    return None


def needed_files(folder: Path) -> list[Indexed]:
    """What a resume would read, if we know the layout."""
    if layout := layout_of(folder):
        with suppress(IncompleteError):
            ranks = Ranks(ranks_of(folder), any_weights=True)
            return _files_to_check(folder, layout, ranks, deep=True)
    return []


def needed_names(folder: Path) -> set[str]:
    return {file.name for file in needed_files(folder)}


def has_unknown_layout(folder: Path) -> bool:
    """Whether all that we can say against it is that its state is not where we look for it."""
    try:
        weight_files(folder, names_in(folder))
    except NoWeightsError:
        log_swallowed()
        needed = needed_names(folder)
        found = islice(folder.rglob("*"), _MOST_FILES_SEARCHED)
        paths = [path for path in found if path.is_file() and not is_deleted_but_open(path.name)]
        others = [path for path in paths if str(path.relative_to(folder)) not in needed]
        has_engine_files = any(path.name.startswith(_ENGINE_FILES) for path in paths)
        if has_engine_files and problem_of(folder, any_weights=True):
            return False
        state = [x for x in others if x.suffix != ".json" and x.name != "training_args.bin"]
        return bool(state) and not any(map(file_problem, state))
    except IncompleteError:
        log_swallowed()
    return False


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
    lost = losses([path for path in paths if not problems[path]])
    verdicts = [
        Verdict(path, step_of(path), UNKNOWN_LAYOUT, is_unverified=True)
        if problems[path] and has_unknown_layout(path)
        else Verdict(path, step_of(path), problems[path] or lost.get(path), path in lost)
        for path in paths
    ]
    if len(set(map(series_of, paths))) > 1:  # epoch_1 and step_50 count different things
        return sorted(verdicts, key=lambda verdict: verdict.path.stat().st_mtime_ns)
    return sorted(verdicts, key=lambda verdict: verdict.step or 0)
