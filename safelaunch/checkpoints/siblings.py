"""Files whose loss shows only beside the other checkpoints of a series."""

import re
from collections.abc import Sequence
from pathlib import Path

from safelaunch.checkpoints import save_state, zero
from safelaunch.checkpoints.needs import names_in
from safelaunch.checkpoints.outline import entry, read_outline

# Of these, a checkpoint's other files do not say whether it should have them.
_UNRECORDED = re.compile(
    r"(optimizer|scheduler|sampler|dl_state_dict|custom_checkpoint|random_states)(_\d+)?\.(bin|pkl)"
    r"|(model|pytorch_model|pytorch_model_fsdp)_\d+\.(safetensors|bin)|scaler\.pt"
    r"|layer_\d+-.*model_states\.pt|expp_rank_.*_optim_states\.pt"
)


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
    files = {folder: _unrecorded_files(folder) for folder in folders}
    found = {}
    for folder, own in files.items():
        siblings = [
            each for each in files if each != folder and series_of(each) == series_of(folder)
        ]
        if any(files[each] == own for each in siblings):
            continue
        for sibling in siblings:
            if own < files[sibling] and not _is_another_job(folder, sibling):
                found[folder] = f"{min(files[sibling] - own)} is missing, and {sibling.name} has it"
                break
    return found
