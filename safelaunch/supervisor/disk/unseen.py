"""Saves that the agent cannot see: we go by --checkpoint-dir, the files and their times."""

import re
from pathlib import Path

from safelaunch.checkpoints.distributed import shards_problem
from safelaunch.checkpoints.files import file_problem
from safelaunch.checkpoints.manifest import state_files, take_manifest, written_s
from safelaunch.checkpoints.needs import names_in
from safelaunch.checkpoints.siblings import series_of
from safelaunch.checkpoints.verify import is_checkpoint, problem_of, step_of
from safelaunch.host.processes import boot_id
from safelaunch.journal import Journal
from safelaunch.policy.records import LOOP_CALL, SaveBegan, Saved
from safelaunch.protocol.training import Trait

_STATE_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".pkl", ".safetensors")
_STATE_NAME = re.compile(r".*(\d|last|latest|checkpoint|ckpt|state|snapshot).*", re.IGNORECASE)


def _could_be_a_save(path: Path) -> bool:
    is_state_file = path.suffix in _STATE_SUFFIXES and bool(_STATE_NAME.fullmatch(path.name))
    return is_checkpoint(path) or (is_state_file and path.is_file())


def _shape(names: list[str]) -> set[str]:
    return {re.sub(r"step\d+", "", name) for name in names}


def _is_whole(path: Path, previous: Saved | None) -> bool:
    names = state_files(path)
    if previous and not _shape(names) >= _shape(list(previous.files)) - {"."}:
        return False
    if shards_problem(path):
        return False
    if previous is None and {"training_args.bin", "optimizer.bin"} & set(names):
        return problem_of(path) is None
    return bool(names) and not any(
        file_problem(path / name) for name in names if Path(path, name).suffix
    )


def record_unseen_saves(journal: Journal, folder: Path) -> None:
    """Journal what the latest attempt wrote: whole saves, and a last one that is torn."""
    history = journal.history
    if (
        any(Trait.UNSEEN_SAVE not in save.traits for save in history.saves.values())
        or history.unfinished
    ):
        return
    paths = filter(_could_be_a_save, (folder / name for name in names_in(folder)))
    written = sorted((written_s(path), path) for path in paths)
    new = [path for time_s, path in written if history.is_during_attempt(time_s)]
    for path in new:
        previous = next(iter(history.candidates(LOOP_CALL)), None)
        files = take_manifest(path)
        if any(save.files == files for save in history.saves_at(str(path))):
            continue
        if _is_whole(path, previous):
            step = step_of(path) or (previous.step + 1 if previous else 0)
            traits = (Trait.OWN_RESUME_CODE, Trait.UNSEEN_SAVE)
            serial = history.next_serial
            journal.append(
                Saved(
                    serial, str(path), LOOP_CALL, step, None, files, boot_id(), True, traits=traits
                )
            )
        elif path == new[-1] and (
            path.is_dir() or (previous and series_of(Path(previous.path)) == series_of(path))
        ):
            journal.append(SaveBegan(str(path), existed=False, over_foreign_files=True))
