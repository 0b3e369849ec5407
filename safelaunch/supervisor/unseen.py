"""Saves that the agent cannot see: we go by --checkpoint-dir, the files and their times."""

import re
from pathlib import Path

from safelaunch.checkpoints.files import file_problem
from safelaunch.checkpoints.manifest import state_files, take_manifest
from safelaunch.checkpoints.verify import is_checkpoint, names_in, problem_of, step_of
from safelaunch.host.processes import boot_id
from safelaunch.journal import Journal
from safelaunch.policy.records import LOOP_CALL, SaveBegan, Saved
from safelaunch.protocol.training import Trait

_CLOCK_GRAIN_S = 0.02  # file times come from a clock that lags by up to a tick
_STATE_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".pkl", ".safetensors")


def _written_s(path: Path) -> float:
    times = ((path / name).stat().st_mtime for name in state_files(path))
    return max(times, default=path.stat().st_mtime)


def _shape(names: list[str]) -> set[str]:
    return {re.sub(r"step\d+", "", name) for name in names}


def _is_whole(path: Path, previous: Saved | None) -> bool:
    names = state_files(path)
    if previous and not _shape(names) >= _shape(list(previous.files)) - {"."}:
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
    paths = (folder / name for name in names_in(folder))
    written = sorted(
        (_written_s(path), path)
        for path in paths
        if is_checkpoint(path) or (path.suffix in _STATE_SUFFIXES and path.is_file())
    )
    new = [
        path for written_s, path in written if written_s >= history.attempt_began_s - _CLOCK_GRAIN_S
    ]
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
        elif path == new[-1]:
            journal.append(SaveBegan(str(path), existed=False, over_foreign_files=True))
