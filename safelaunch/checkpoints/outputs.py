"""The job's output folders: what was there before the run, and what it has left there."""

import os
from collections.abc import Callable, Collection
from pathlib import Path

from safelaunch.causes import Cause
from safelaunch.checkpoints.layouts.needs import names_in
from safelaunch.checkpoints.layouts.verify import find_checkpoints, step_of
from safelaunch.checkpoints.manager import CheckpointManager, own
from safelaunch.checkpoints.manifest import list_files, written_s
from safelaunch.checkpoints.mover import Mover
from safelaunch.host.files import birth_time_s, shown
from safelaunch.journal.file import JOURNAL_NAME, Journal, read_history
from safelaunch.journal.policy.records import OutputSeen
from safelaunch.protocol.debug import log_swallowed, suppress


class Outputs:
    def __init__(self, journal: Journal, say: Callable[[str], None]) -> None:
        self._journal = journal
        self._history = journal.history
        self._say = say
        self._mover = Mover(journal)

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

    def foreign_checkpoints(self, folder: Path) -> list[Path]:
        """Lowest step first."""
        found = (path for path in find_checkpoints(folder) if not self._history.saves_at(str(path)))
        older = (
            x for x in found if list_files(x) and not self._history.is_during_run(written_s(x))
        )
        return sorted(older, key=lambda path: step_of(path) or 0)

    def warn_of_foreign_checkpoints(self, folder: Path, started_from: str | None) -> None:
        first_step = step_of(Path(started_from)) or 0 if started_from else -1
        foreign = [x for x in self.foreign_checkpoints(folder) if (step_of(x) or 0) > first_step]
        if foreign:
            more = f" and {len(foreign) - 1} more" if len(foreign) > 1 else ""
            self._say(
                f"{shown(foreign[-1])}{more} came from another run: no retry resumes from there, "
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

    def _is_in_use(self, path: Path, in_use: Collection[str]) -> bool:
        if any(Path(each).is_relative_to(path) for each in in_use):
            return True
        for stream in (1, 2):  # the job's own log
            with suppress(OSError):
                if os.path.samestat(path.lstat(), os.fstat(stream)):
                    return True
        return bool(self.foreign_checkpoints(path))

    def leftovers(self, manager: CheckpointManager) -> dict[Path, list[str]]:
        """What may make a stock script refuse its folder: nothing, if it could see a checkpoint."""
        history = self._history
        found = (own(manager.newest_good(call)) for call in history.calls_with_saves())
        newest = [each[0] for each in found if each]
        public = [save for save in newest if not save.is_private]
        if any(ending.cause == Cause.SUCCESS for ending in history.endings):
            return {}  # they are a finished run's results
        if history.passive_reason or (public and public[0].call not in history.ended_calls):
            return {}
        if any(save.is_emergency for save in newest):  # beside it may lie the weights alone
            saves = history.saves.values()
            public += (save for save in saves if not save.is_private and os.path.exists(save.path))
        return self._created_beside_none_of([save.path for save in public])

    def _created_beside_none_of(self, checkpoints: Collection[str]) -> dict[Path, list[str]]:
        """What the run has made in those of its folders that hold none of these checkpoints."""
        history = self._history
        finished = {history.first_record(call).output_folder for call in sorted(history.calls)[:-1]}
        in_use = [
            *self._shared_with_other_runs(),
            *filter(None, finished),
            str(self._journal.folder),
        ]
        found = {}
        for folder in map(Path, history.outputs):
            if str(folder) in in_use or Path.cwd().is_relative_to(folder):
                continue  # we cannot tell who made what there, or it holds a finished call's work
            if not any(Path(checkpoint).is_relative_to(folder) for checkpoint in checkpoints):
                created = self._mover.created_in(folder)
                found[folder] = [x for x in created if not self._is_in_use(folder / x, in_use)]
        return {folder: names for folder, names in found.items() if names}

    def set_aside(self, leftovers: dict[Path, list[str]]) -> list[str]:
        lines = []
        for folder, names in leftovers.items():
            if not self._history.keeps_folder(folder):
                continue
            made = f"what the run had made in {shown(folder)}"
            try:
                label = f"attempt-{self._history.attempts - 1}"
                target = self._mover.set_aside_created(folder, names, label)
                lines.append(
                    f"the script may want an unused folder: {made} is moved to {shown(target)}"
                )
            except OSError as error:
                log_swallowed()
                lines.append(f"{made} cannot be moved ({error.strerror})")
        return lines
