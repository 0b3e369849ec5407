"""Finding the run that a launch continues, or opening a new one."""

import os
import secrets
import socket
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from msgspec.structs import replace

from safelaunch.checkpoints.importing import Importer
from safelaunch.checkpoints.link_record import Link
from safelaunch.checkpoints.other_runs import (
    LiveRunError,
    has_checkpoint,
    latest_saving_in,
    retire,
    state_of_live,
)
from safelaunch.errors import UsageError
from safelaunch.job.command import Command
from safelaunch.job.policy import ScriptHints
from safelaunch.journal.file import Journal
from safelaunch.journal.policy import identity as continuation
from safelaunch.journal.policy.history import History
from safelaunch.journal.policy.identity import Choice, LeadersRun, PastRun, without_stamps
from safelaunch.journal.policy.records import FORMAT_VERSION, Launched, RunOpened
from safelaunch.journal.runs import (
    RunIsLiveError,
    folders_mentioning,
    open_journal,
    past_run,
    run_folders,
    runs_mentioning,
    settled,
)
from safelaunch.journal.watcher import RunWatcher, pause
from safelaunch.protocol.debug import suppress
from safelaunch.settings import Settings

# Each launch that takes a run from under us costs one more look at the runs.
_MOST_LOOKS = 20
_MOST_BACKOFF_MS = 100


def key_of(
    command: Command, settings: Settings, environ: Mapping[str, str], loose: bool = False
) -> str:
    """A loose key leaves out the timestamps in the command."""
    words = [command.launcher, command.script, *command.script_args]
    if loose:
        words = list(map(without_stamps, words))
    array_task = environ.get("SLURM_ARRAY_TASK_ID")
    return continuation.run_key(
        str(Path.cwd()), command.options, words, array_task, settings.run_id
    )


def _portable_key(command: Command, environ: Mapping[str, str], output_folder: str | None) -> str:
    """The same in a copy of the project, or with a copy of its output folder."""

    def placeless(word: str) -> str:
        flag, equals, value = word.rpartition("=")
        is_output = value and os.path.realpath(value) == output_folder
        return flag + equals + ("" if is_output else value.removeprefix(f"{Path.cwd()}/"))

    words = [command.launcher, Path(command.script).name, *map(placeless, command.script_args)]
    return continuation.run_key(
        "", command.options, words, environ.get("SLURM_ARRAY_TASK_ID"), None
    )


class RunFinder:
    def __init__(
        self,
        state_folder: Path,
        command: Command,
        settings: Settings,
        hints: ScriptHints,
        environ: Mapping[str, str],
        watcher: RunWatcher,
        say: Callable[[str], None],
        output_folder: str | None,
        can_begin_again: bool,
    ) -> None:
        """`output_folder` is what the command and the script's text say, which may not be all."""
        self.run_name: str | None = None  # set once the running script has shown whose it is
        self.link: Link | None = None  # likewise, if it saves where a link lies
        self._state_folder = state_folder
        self._command = command
        self._settings = settings
        self._hints = hints
        self._watcher = watcher
        self._say = say
        self._output_folder = output_folder
        self._can_begin_again = can_begin_again
        self._undecided: set[str] = set()  # runs of this command, with other variables
        self._idle_names: set[str] = set()  # of this command's runs, when ours was chosen
        self._live_names: set[str] = set()
        self._launch = Launched(
            pid=os.getpid(),
            host=socket.gethostname(),
            script_digest=hints.digest,
            config_digest=hints.config_digest,
            variables=continuation.variable_marks(environ),
            slurm_job=environ.get("SLURM_JOB_ID"),
            slurm_restart=environ.get("SLURM_RESTART_COUNT"),
            key=key_of(command, settings, environ),
            loose_key=key_of(command, settings, environ, loose=True),
            array_task=environ.get("SLURM_ARRAY_TASK_ID"),
            has_heartbeat=True,
            portable_key=_portable_key(command, environ, output_folder),
        )
        self.importer = Importer(
            state_folder,
            self._launch,
            None if command.launcher == "none" else command.script,
            hints.variables,
            watcher,
            say,
            resume=settings.resume and not settings.fresh,
            is_one_node=can_begin_again,
        )

    def _runs_of_command(self) -> list[PastRun]:
        """Those that it began, those that it has continued, and one that it names by its id."""
        state_folder, key = self._state_folder, self._launch.key
        folders = {*run_folders(state_folder, key), *folders_mentioning(state_folder, key)}
        if run_id := self._settings.run_id:
            folders.update(each for each in run_folders(state_folder) if each.name == run_id)
        return [past_run(folder, self._watcher) for folder in folders]

    def start_watching(self) -> None:
        """On a node that waits for node 0, so that its own wait for a heartbeat runs meanwhile."""
        self._runs_of_command()

    def _settled(self, run: PastRun) -> PastRun:
        return settled(self._state_folder, run, self._watcher)

    def _once_ended(self, run: PastRun) -> PastRun:
        """For a run that this launch must not train beside."""
        if not (run := self._settled(run)).is_live:
            return run
        folder, wait_s = self._state_folder / "runs" / run.name, self._settings.grace_period
        self._say(f"{state_of_live(run)}: waiting up to {wait_s:g} s for it to end")
        deadline_s = time.monotonic() + wait_s
        while (now := past_run(folder, self._watcher)).is_live:
            if now.history.launches != run.history.launches:  # another launch has continued it
                raise RunIsLiveError(folder)
            if time.monotonic() > deadline_s:
                raise LiveRunError(run)
            pause()
        return now

    def _would_be_saved_over(self, run: PastRun, place: str | None, is_save: bool) -> bool:
        resume = self._settings.resume and not self._settings.fresh
        return continuation.would_be_saved_over(
            run, self._launch, self._hints.variables, place, is_save=is_save, resume=resume
        )

    def _made_way(self, run: PastRun) -> PastRun:
        run = self._settled(run)
        is_replaced = continuation.is_being_replaced(run, self._launch, self._hints.variables)
        if is_replaced or self._would_be_saved_over(run, self._output_folder, False):
            return self._once_ended(run)
        return run

    def in_the_way(self, place: str, is_save: bool) -> PastRun | None:
        """Asked when the running script has shown where it saves. That run may have died since."""
        for name in self._live_names:
            run = past_run(self._state_folder / "runs" / name, self._watcher)
            is_unfinished = continuation.was_cut_short(run.history)
            if self._would_be_saved_over(replace(run, is_live=is_unfinished), place, is_save):
                return run
        return None

    def _changed_variables(self, run: PastRun) -> set[str]:
        before, now = run.history.launches[-1].variables, self._launch.variables
        return continuation.changed_variables(before, now) & self._hints.variables

    def _choose(self, past: PastRun | None, is_requeue: bool = False) -> Choice:
        return continuation.choose(
            past.history if past else None,
            is_requeue=is_requeue,
            resume=self._settings.resume,
            fresh=self._settings.fresh,
            script_digest=self._hints.digest,
            has_checkpoint=has_checkpoint(past),
        )

    def _would_continue(self, run: PastRun, place: str, is_save: bool) -> bool:
        history, settings = run.history, self._settings
        if not continuation.saves_at(history, place, is_save, bool(self._changed_variables(run))):
            return False
        if run.name not in self._undecided:
            script = None if self._command.launcher == "none" else self._command.script
            is_same = continuation.is_same_job(history, self._launch, script)
            if not (settings.resume and is_same) or settings.run_id:
                return False
        choice = self._choose(run)
        return choice.continues or choice.refusal is not None

    def belongs(self, run: PastRun, place: str, is_save: bool) -> bool:
        """Asked when the running script has shown where it saves."""
        may_change = self._can_begin_again and self.run_name is None
        return may_change and self._would_continue(run, place, is_save)

    def _find(self, runs: list[PastRun]) -> PastRun | None:
        if self.run_name:
            folder = self._state_folder / "runs" / self.run_name
            return self._once_ended(past_run(folder, self._watcher))
        past = continuation.latest_match(runs, self._launch.variables, self._hints.variables)
        changed = self._changed_variables(past) if past and not self._settings.run_id else set()
        if past and continuation.may_save_elsewhere(
            past.history,
            changed,
            self._hints.output_variables,
            self._output_folder,
            self._can_begin_again,
        ):
            self._undecided, past = {run.name for run in runs}, None
        if self._output_folder and not has_checkpoint(past):
            may_be_elsewhere = self._undecided or self._settings.resume
            other = may_be_elsewhere and latest_saving_in(
                self._state_folder, self._output_folder, self._watcher
            )
            if isinstance(other, PastRun) and self._would_continue(
                other, self._output_folder, False
            ):
                return other
        return past

    def _requeued(self) -> PastRun | None:
        launch = self._launch
        if not launch.slurm_job or launch.slurm_restart in (None, "0") or self.run_name:
            return None
        runs = list(runs_mentioning(self._state_folder, launch.slurm_job, self._watcher))
        run = continuation.requeued_match(runs, launch, launch.loose_key, self._hints.variables)
        return run and self._once_ended(run)

    def _open(self, run: PastRun) -> Journal:
        is_at_home = not self._settings.run_id and run.name.startswith(self._launch.key)
        folder = self._state_folder / "runs" / run.name
        return open_journal(folder, run.history, self._watcher, self._say, is_at_home)

    def _open_new(self, runs: list[PastRun]) -> Journal:
        key = self._launch.key
        serial = max((run.serial for run in runs if run.name.startswith(key)), default=0)
        while True:
            serial += 1
            folder = self._state_folder / "runs" / f"{key}-{serial}"
            with suppress(FileExistsError):
                folder.mkdir()
                return open_journal(folder, History(), self._watcher, self._say)

    def _link_to_continue(self, past: PastRun | None) -> Link | None:
        """`past` is the run that the launch would continue otherwise."""
        own = past.history if past else History()
        folders = [*filter(None, [self._output_folder]), *own.outputs]
        if own.link:
            folders.append(str(Path(own.link.path).parent))
        if self._settings.resume and not folders:
            folders = self.importer.folders_of_this_command()
        is_under_way = has_checkpoint(past) or own.link is not None
        return self.link or self.importer.to_continue(folders, own, is_under_way)

    def _import(self, link: Link, past: PastRun | None, runs: list[PastRun]) -> Journal:
        record = self.importer.check(link)
        if past:
            retire(self._open(past), self._say)
        journal = self._open_new(runs)
        self.importer.fill(journal, link, record)
        return journal

    def _open_chosen(self, leader: LeadersRun | None) -> Journal:
        requeued = self._requeued()
        runs = self._runs_of_command()
        runs = runs if requeued else list(map(self._made_way, runs))
        self._idle_names = {run.name for run in runs if not run.is_live}
        self._live_names = {run.name for run in runs if run.is_live} - {self.run_name}
        past = requeued or self._find(runs)
        choice = self._choose(past, is_requeue=requeued is not None)
        if leader:
            parts = list(runs_mentioning(self._state_folder, leader.name, self._watcher))
            alone = past.history if past and choice.continues else None
            own_part, choice = continuation.follow(parts, leader, alone)
            past = self._once_ended(own_part) if own_part else past
        if choice.refusal:
            raise UsageError(choice.refusal)
        if not leader and (link := self._link_to_continue(past if choice.continues else None)):
            self.link = link  # should another launch take a run from under us
            return self._import(link, past, runs)
        if choice.notice:
            self._say(choice.notice)
        if not (past and choice.continues):
            if past:
                retire(self._open(past), self._say)
            return self._open_new(runs)
        journal = self._open(past)
        if journal.damaged_lines:
            self._say(f"passing over a torn record in {journal.path}")
        return journal

    def _open_first(self, leader: LeadersRun | None) -> Journal:
        """Launches that start together may choose the same run. Those that lose choose again."""
        for _ in range(_MOST_LOOKS - 1):
            with suppress(RunIsLiveError):
                return self._open_chosen(leader)
            time.sleep(secrets.randbelow(_MOST_BACKOFF_MS) / 1000)
        return self._open_chosen(leader)

    def _has_live_sibling(self, own: Path) -> bool:
        """Asked after our claim, so that of two launches which start together, one sees it."""
        folders = set(run_folders(self._state_folder, self._launch.key)) - {own}
        new = (past_run(x, self._watcher) for x in folders if x.name not in self._idle_names)
        return bool(self._live_names) or any(run.is_live for run in new)

    def open_run(self, leader: LeadersRun | None = None) -> Journal:
        journal = self._open_first(leader)
        if journal.history.opened is None:
            seed, is_beside = secrets.randbits(63), self._has_live_sibling(journal.folder)
            script, loose_key = self._command.script, self._launch.loose_key
            journal.append(RunOpened(FORMAT_VERSION, script, seed, loose_key, is_beside))
        journal.append(replace(self._launch, run_folder=str(journal.folder)))
        return journal
