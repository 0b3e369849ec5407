"""Saves that no call of ours wraps: we go by --checkpoint-dir, the files and their times.

Such a checkpoint may be offered to the script. It is never moved or deleted.
"""

import mimetypes
import re
import zipfile
from pathlib import Path

from safelaunch.checkpoints.layouts.distributed import shards_problem
from safelaunch.checkpoints.layouts.files import file_problem
from safelaunch.checkpoints.layouts.needs import names_in
from safelaunch.checkpoints.layouts.outline import Inert, read_outline
from safelaunch.checkpoints.layouts.verify import (
    has_checkpoint_name,
    is_checkpoint,
    problem_of,
    step_of,
)
from safelaunch.checkpoints.manifest import file_times, list_files, take_manifest
from safelaunch.checkpoints.policy.saves import is_named_as_state, series_of
from safelaunch.host.processes import boot_id
from safelaunch.journal.file import Journal
from safelaunch.journal.policy.records import LOOP_CALL, Saved
from safelaunch.protocol.files import state_in
from safelaunch.protocol.training import Trait
from safelaunch.sizes import MIB

_STATE_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".pkl", ".safetensors")
_STATE_WORD = re.compile("state|model|weights|checkpoint|ckpt")
_MOST_BARE_PICKLE_BYTES = 64 * MIB  # unlike torch's, its outline is as large as the file


def _may_hold_state(path: Path) -> bool:
    """Not if it is known to hold other things, such as cached features."""
    is_torch_file = zipfile.is_zipfile(path)
    if not is_torch_file and path.stat().st_size > _MOST_BARE_PICKLE_BYTES:
        return path.suffix in _STATE_SUFFIXES
    if (outline := read_outline(path)) is None:
        return path.suffix in _STATE_SUFFIXES
    if state_in(outline.state if isinstance(outline, Inert) else outline):
        return True
    return not is_torch_file and not isinstance(outline, Inert | list)


def holds_state(path: Path) -> bool:
    """Of a file that the script reads. A pickled dict may as well be a vocabulary."""
    if is_named_as_state(path.name) or has_checkpoint_name(path.parent):
        return _may_hold_state(path)
    return zipfile.is_zipfile(path) and _may_hold_state(path)


def _is_for_people(name: str) -> bool:
    kind = (mimetypes.guess_type(name)[0] or "").partition("/")[0]
    return kind in ("image", "audio", "video") or (kind == "text" and not _STATE_WORD.search(name))


def could_be_a_save(path: Path) -> bool:
    """Not `epoch_3`, if all that it holds is that epoch's samples."""
    if path.is_dir():
        return is_checkpoint(path) and not all(map(_is_for_people, list_files(path)))
    is_named = path.suffix in _STATE_SUFFIXES and is_named_as_state(path.name)
    return is_checkpoint(path) or (is_named and path.is_file() and _may_hold_state(path))


def _state_written_s(path: Path) -> float:
    """New samples in an old folder do not make a new save of it."""
    times_s = file_times(path)
    return max((times_s[name] for name in times_s if not _is_for_people(name)), default=0.0)


def _is_whole(path: Path, previous: Saved | None) -> bool:
    names = list_files(path)
    if previous and not set(map(series_of, names)) >= set(map(series_of, previous.files)) - {"."}:
        return False
    if shards_problem(path):
        return False
    if previous is None and {"training_args.bin", "optimizer.bin"} & set(names):
        return problem_of(path, any_weights=True) is None
    return bool(names) and not any(
        file_problem(path / name) for name in names if Path(path, name).suffix
    )


def record_unseen_saves(journal: Journal, folder: Path) -> None:
    """Journal the whole saves that the latest attempt wrote."""
    history = journal.history
    saves = (save for save in history.saves.values() if not (save.is_export or save.is_adopted))
    if history.unfinished or any(Trait.UNSEEN_SAVE not in save.traits for save in saves):
        return
    written = sorted((_state_written_s(folder / name), folder / name) for name in names_in(folder))
    new = (path for time_s, path in written if history.is_during_attempt(time_s))
    for path in filter(could_be_a_save, new):
        previous = next(iter(history.candidates(LOOP_CALL)), None)
        files = take_manifest(path)
        is_known = any(save.files == files for save in history.saves_at(str(path)))
        if not is_known and _is_whole(path, previous):
            step = step_of(path) or (previous.step + 1 if previous else 0)
            traits = (Trait.OWN_RESUME_CODE, Trait.UNSEEN_SAVE)
            # That attempt's machine may be gone, with some of what it wrote.
            serial, boot = history.next_serial, history.begun[-1].boot_id or boot_id()
            journal.append(
                Saved(serial, str(path), LOOP_CALL, step, None, files, boot, True, traits=traits)
            )
