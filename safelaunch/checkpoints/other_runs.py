"""Earlier runs that saved where this launch turns out to save.

Often only the running script shows its output folder. The launch may then belong to such a run
after all, or else must not let rotation take that run's work.
"""

import os
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from safelaunch.causes import Cause
from safelaunch.checkpoints.manager import CheckpointManager
from safelaunch.checkpoints.recovery import Recovery
from safelaunch.errors import UsageError
from safelaunch.journal.file import Journal
from safelaunch.journal.policy.identity import PastRun
from safelaunch.journal.policy.records import LOOP_CALL
from safelaunch.journal.runs import one_launch_at_a_time, open_journal, runs_mentioning

# Whether the launch continues this run, which has this output folder or, if true, this very save.
Belongs = Callable[[PastRun, str, bool], bool]


class OtherRunError(UsageError):
    """The launch begins again, as one of that run's."""

    def __init__(self, run_name: str) -> None:
        super().__init__(f"this output folder is run {run_name}'s: give --run-id {run_name}")
        self.run_name = run_name


def has_checkpoint(run: PastRun | None) -> bool:
    if run is None:
        return False
    own = (save for save in run.history.saves.values() if save.is_usable and not save.is_adopted)
    return any(os.path.exists(x.location) or x.serial in run.history.backups for x in own)


def latest_saving_in(state_folder: Path, folder: str, but: str = "") -> PastRun | None:
    """By its last part, which a project that has been moved still has."""
    runs = runs_mentioning(state_folder, Path(folder).name)
    idle = (run for run in runs if run.name != but and not run.is_live)
    return next((x for x in idle if folder in x.history.save_folders() and has_checkpoint(x)), None)


def retire(journal: Journal, say: Callable[[str], None]) -> None:
    """A new run takes this one's place."""
    with closing(journal):
        manager = CheckpointManager(journal, say)
        manager.forget_deleted_folders()
        if journal.history.outcome is None:  # it crashed before it could tidy up
            for line in Recovery(journal, manager).recover():
                say(line)
        has_finished = journal.history.outcome == Cause.SUCCESS
        manager.release_all(but=manager.keep_newest(only_an_emergency_save=has_finished))


class OtherRuns:
    def __init__(self, journal: Journal, belongs: Belongs, say: Callable[[str], None]) -> None:
        self.found: dict[str, PastRun | None] = {}  # by output folder
        self._journal = journal
        self._state_folder = journal.folder.parent.parent
        self._belongs = belongs
        self._say = say

    def check_save(self, path: str) -> None:
        """Before a loop's first save."""
        self.check_folder(str(Path(path).parent), path)

    def check_folder(self, folder: str, save: str | None = None) -> None:
        history = self._journal.history
        is_news = folder not in self.found
        if is_news and folder in history.save_folders():
            return
        with one_launch_at_a_time(self._state_folder):
            if is_news:
                but = self._journal.folder.name
                self.found[folder] = latest_saving_in(self._state_folder, folder, but)
            if (other := self.found[folder]) is None:
                return
            has_begun = history.saves or set(history.calls) - {LOOP_CALL}
            if not has_begun and self._belongs(other, save or folder, save is not None):
                raise OtherRunError(other.name)
            if is_news and other.history.outcome != Cause.SUCCESS:
                other_folder = self._state_folder / "runs" / other.name
                with closing(open_journal(other_folder, other.history, self._say)) as journal:
                    CheckpointManager(journal, self._say).keep_newest()
