"""The job's output folders: what was there before the run, and clearing what it left."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from safelaunch.checkpoints import shelf
from safelaunch.checkpoints.verify import find_checkpoints, is_checkpoint, names_in, step_of
from safelaunch.host.birth import birth_time_s
from safelaunch.journal import JOURNAL_NAME, Journal, read_history
from safelaunch.policy.records import OutputSeen, SetAside
from safelaunch.supervisor.vault import shown


class Outputs:
    def __init__(self, journal: Journal, say: Callable[[str], None]) -> None:
        self._journal = journal
        self._history = journal.history
        self._say = say

    def note(self, folder: Path) -> None:
        """Record what the folder held before this run wrote to it."""
        if str(folder) in self._history.outputs:
            return
        before = (name for name in names_in(folder) if self._is_older(folder / name))
        self._journal.append(OutputSeen(str(folder), sorted(before)))

    def _is_older(self, path: Path) -> bool:
        """A script may write to its folder before we learn which one that is."""
        born_s = birth_time_s(path)
        is_attempts = (
            self._history.attempt_is_open and born_s and born_s > self._history.attempt_began_s
        )
        return not is_attempts

    def warn_of_foreign_checkpoints(self, folder: Path, started_from: str | None) -> None:
        first_step = step_of(Path(started_from)) or 0 if started_from else -1
        foreign = [
            path
            for path in find_checkpoints(folder)
            if (step_of(path) or 0) > first_step and not self._history.saves_at(str(path))
        ]
        if foreign:
            latest = max(foreign, key=lambda path: step_of(path) or 0)
            more = f" and {len(foreign) - 1} more" if len(foreign) > 1 else ""
            self._say(
                f"{shown(latest)}{more} came from another run: no retry resumes from there, "
                "but the script's own saves may overwrite it or rotate it away"
            )

    def _shared_with_other_runs(self) -> set[str]:
        folders: set[str] = set()
        for path in self._journal.folder.parent.glob(f"*/{JOURNAL_NAME}"):
            with suppress(OSError):
                is_recent = path.stat().st_mtime >= self._history.first_attempt_s - 1
                if path.parent != self._journal.folder and is_recent:
                    other = read_history(path)
                    if other.outcome is None or other.last_alive_s > self._history.first_attempt_s:
                        folders.update(other.outputs)
        return folders

    def _is_leftover(self, path: Path, until_s: float) -> bool:
        if self._journal.folder.is_relative_to(path) or path.name == ".set-aside":
            return False
        if any(
            Path(save.path).is_relative_to(path) and save.is_adopted
            for save in self._history.saves.values()
        ):
            return False
        if is_checkpoint(path) and not self._history.saves_at(str(path)):
            return False  # another experiment's
        status = path.lstat()
        for stream in (1, 2):  # the job's own log
            with suppress(OSError):
                if os.path.samestat(status, os.fstat(stream)):
                    return False
        return (birth_time_s(path) or status.st_mtime) <= until_s

    def clear_leftovers(self, until_s: float) -> list[str]:
        """Move aside what failed attempts made by then: stock scripts refuse a used folder."""
        lines = []
        shared = self._shared_with_other_runs()
        for name, before in self._history.outputs.items():
            folder = Path(name)
            if name in shared or Path.cwd().is_relative_to(folder):
                continue  # we cannot tell who made what there
            try:
                made = sorted(names_in(folder) - before)
                if names := [each for each in made if self._is_leftover(folder / each, until_s)]:
                    shelves = shelf.shelves_for(folder, self._journal.folder)
                    label = f"attempt-{self._history.attempts}"
                    target = shelf.set_aside(folder, names, shelves, label)
                    for each in names:
                        self._journal.append(SetAside(str(folder / each), str(target), False))
                    lines.append(f"what it left in {shown(folder)} is moved to {shown(target)}")
            except OSError as error:
                lines.append(f"what it left in {shown(folder)} cannot be moved ({error.strerror})")
        return lines
