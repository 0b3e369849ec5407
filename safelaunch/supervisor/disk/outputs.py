"""The job's output folders: what was there before the run, and clearing what it left."""

import os
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path

from safelaunch.checkpoints import shelf
from safelaunch.checkpoints.manifest import written_s
from safelaunch.checkpoints.needs import names_in
from safelaunch.checkpoints.verify import find_checkpoints, step_of
from safelaunch.host.birth import birth_time_s
from safelaunch.journal import JOURNAL_NAME, Journal, read_history
from safelaunch.policy.records import OutputSeen, SetAside
from safelaunch.supervisor.naming import shown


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
        return born_s is None or not self._history.is_during_attempt(born_s)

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
                    if (
                        other.outcome is None
                        or other.attempt_ended_s > self._history.first_attempt_s
                    ):
                        folders.update(other.outputs)
        return folders

    def has_unrecorded_checkpoint(self) -> bool:
        """Whether the latest attempt seems to have saved one without our seeing it."""
        history = self._history
        found = (path for folder in history.outputs for path in find_checkpoints(Path(folder)))
        unrecorded = (path for path in found if not history.saves_at(str(path)))
        return any(history.is_during_attempt(written_s(path)) for path in unrecorded)

    def _is_leftover(self, path: Path, in_use: Collection[str]) -> bool:
        if path.name == ".set-aside" or any(Path(each).is_relative_to(path) for each in in_use):
            return False
        if not all(self._history.saves_at(str(each)) for each in find_checkpoints(path)):
            return False  # another experiment's
        status = path.lstat()
        for stream in (1, 2):  # the job's own log
            with suppress(OSError):
                if os.path.samestat(status, os.fstat(stream)):
                    return False
        return self._history.is_during_attempt(birth_time_s(path) or status.st_mtime)

    def put_back_leftovers(self) -> None:
        """A resume from a rescue checkpoint goes on with the logs that the folder held."""
        for record in self._history.set_aside:
            if record.is_leftover:
                shelf.move_back(Path(record.to, Path(record.path).name), Path(record.path))
                shelf.remove_if_empty(Path(record.to), Path(record.to).parent)

    def clear_leftovers(self, good_checkpoints: Collection[str]) -> list[str]:
        """Move aside what the attempt made in folders with no checkpoint: scripts refuse those."""
        history = self._history
        lines = []
        finished = {history.first_record(call).output_folder for call in sorted(history.calls)[:-1]}
        in_use = [
            *self._shared_with_other_runs(),
            *filter(None, finished),
            str(self._journal.folder),
        ]
        for name, before in history.outputs.items():
            folder = Path(name)
            if name in in_use or Path.cwd().is_relative_to(folder):
                continue  # we cannot tell who made what there, or it holds a finished call's work
            if not history.keeps_folder(folder):
                continue
            if any(Path(checkpoint).is_relative_to(folder) for checkpoint in good_checkpoints):
                continue
            try:
                made = sorted(names_in(folder) - before)
                if names := [each for each in made if self._is_leftover(folder / each, in_use)]:
                    shelves = shelf.shelves_for(folder, self._journal.folder)
                    label = f"attempt-{self._history.attempts}"
                    target = shelf.set_aside(folder, names, shelves, label)
                    for each in names:
                        self._journal.append(SetAside(str(folder / each), str(target), False, True))
                    lines.append(f"what it left in {shown(folder)} is moved to {shown(target)}")
            except OSError as error:
                lines.append(f"what it left in {shown(folder)} cannot be moved ({error.strerror})")
        return lines
