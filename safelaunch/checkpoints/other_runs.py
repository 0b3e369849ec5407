"""Earlier runs that saved where this launch turns out to save.

Often only the running script shows its output folder. The launch may then belong to such a run
after all, or else must not let rotation take that run's work.
"""

import os
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from safelaunch.causes import Cause
from safelaunch.checkpoints.importing import Importer
from safelaunch.checkpoints.link_record import Link
from safelaunch.checkpoints.linking import take_link_away
from safelaunch.checkpoints.manager import CheckpointManager
from safelaunch.checkpoints.recovery import Recovery
from safelaunch.errors import EXIT_UNFINISHED, UsageError
from safelaunch.journal.file import Journal
from safelaunch.journal.policy.identity import PastRun
from safelaunch.journal.policy.records import LOOP_CALL
from safelaunch.journal.runs import RunIsLiveError, open_journal, runs_mentioning, settled
from safelaunch.journal.watcher import RunWatcher
from safelaunch.protocol.debug import suppress

# Whether the launch continues this run, which has this output folder or, if true, this very save.
Belongs = Callable[[PastRun, str, bool], bool]
# Likewise, the live run that the launch must not train beside.
InTheWay = Callable[[str, bool], PastRun | None]


class OtherRunError(UsageError):
    """The launch begins again, as one of that run's."""

    def __init__(self, run_name: str) -> None:
        super().__init__(f"this output folder is run {run_name}'s: give --run-id {run_name}")
        self.run_name = run_name


class LinkFoundError(OtherRunError):
    """That run is known only by its link."""

    def __init__(self, link: Link) -> None:
        super().__init__(link.path.name)
        self.link = link


class LiveRunError(OtherRunError):
    """That run has to end first."""

    exit_status = EXIT_UNFINISHED

    def __init__(self, run: PastRun) -> None:
        super().__init__(run.name)
        self.args = (
            f"not launching: {state_of_live(run)}\n"
            "once it has ended, the same command continues it\n"
            "to train beside it, give this launch another --run-id and output folder",
        )


def state_of_live(run: PastRun) -> str:
    hosts = "".join(f" on {launch.host}" for launch in run.history.launches[-1:])
    return f"run {run.name} is still {'stopping' if run.is_stopping else 'running'}{hosts}"


def has_checkpoint(run: PastRun | None) -> bool:
    if run is None:
        return False
    own = (save for save in run.history.saves.values() if save.is_usable and not save.is_adopted)
    return any(os.path.exists(x.location) or x.serial in run.history.backups for x in own)


def latest_saving_in(
    state_folder: Path, folder: str, watcher: RunWatcher, but: str = ""
) -> PastRun | None:
    """By its last part, which a project that has been moved still has."""
    runs = runs_mentioning(state_folder, f"/{Path(folder).name}", watcher)
    there = (x for x in runs if x.name != but and folder in x.history.save_folders())
    known = (settled(state_folder, run, watcher) for run in there if has_checkpoint(run))
    return next((run for run in known if not run.is_live), None)


def retire(journal: Journal, say: Callable[[str], None]) -> None:
    """A new run takes this one's place."""
    with closing(journal):
        manager = CheckpointManager(journal, say)
        take_link_away(journal, say)
        manager.forget_deleted_folders()
        if journal.history.outcome is None:  # it crashed before it could tidy up
            for line in Recovery(journal, manager).recover():
                say(line)
        has_finished = journal.history.outcome == Cause.SUCCESS
        manager.release_all(but=manager.keep_newest(only_an_emergency_save=has_finished))


class OtherRuns:
    def __init__(
        self,
        journal: Journal,
        belongs: Belongs,
        in_the_way: InTheWay,
        watcher: RunWatcher,
        say: Callable[[str], None],
        importer: Importer | None = None,
    ) -> None:
        self.found: dict[str, PastRun | None] = {}  # by output folder
        self._journal = journal
        self._state_folder = journal.folder.parent.parent
        self._belongs = belongs
        self._in_the_way = in_the_way
        self._importer = importer
        self._watcher = watcher
        self._say = say

    def give_way(self, place: str, is_save: bool = False) -> None:
        """To a live run that saves there, unless the script has trained or saved as another."""
        history = self._journal.history
        is_its_own = history.passive_reason or set(history.calls) - {LOOP_CALL}
        if is_its_own or (history.saves and not history.has_only_safety_saves_of_one_launch):
            return
        if live := self._in_the_way(place, is_save):
            raise LiveRunError(live)

    def check_save(self, path: str) -> None:
        """Before a loop's first save."""
        self.check_folder(str(Path(path).parent), path)

    def _check_for_link(self, folder: str) -> None:
        if self._importer is None:
            return
        history = self._journal.history
        has_resumed = any(x.time_s < history.launches[-1].time_s for x in history.saves.values())
        if link := self._importer.to_continue([folder], history, has_resumed):
            raise LinkFoundError(link)

    def check_folder(self, folder: str, save: str | None = None) -> None:
        history = self._journal.history
        self.give_way(folder)
        self._check_for_link(folder)
        is_news = folder not in self.found
        if is_news and folder in history.save_folders():
            return
        if is_news:
            but = self._journal.folder.name
            self.found[folder] = latest_saving_in(self._state_folder, folder, self._watcher, but)
        if (other := self.found[folder]) is None:
            return
        has_begun = history.saves or set(history.calls) - {LOOP_CALL}
        if not has_begun and self._belongs(other, save or folder, save is not None):
            raise OtherRunError(other.name)
        if is_news and other.history.outcome != Cause.SUCCESS:
            other_folder = self._state_folder / "runs" / other.name
            with suppress(RunIsLiveError):  # then its own launch looks after its checkpoints
                journal = open_journal(other_folder, other.history, self._watcher, self._say)
                with closing(journal):
                    take_link_away(journal, self._say)
                    CheckpointManager(journal, self._say).keep_newest()
