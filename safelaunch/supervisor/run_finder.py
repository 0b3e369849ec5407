"""Finding the run that a launch continues, or opening a new one."""

import os
import secrets
import socket
from collections.abc import Callable, Mapping
from pathlib import Path

from msgspec.structs import replace

from safelaunch.checkpoints.other_runs import has_checkpoint, latest_saving_in, retire
from safelaunch.errors import UsageError
from safelaunch.job.command import Command
from safelaunch.job.policy import ScriptHints
from safelaunch.journal.file import Journal
from safelaunch.journal.policy import identity as continuation
from safelaunch.journal.policy.history import History
from safelaunch.journal.policy.identity import Choice, LeadersRun, PastRun, without_stamps
from safelaunch.journal.policy.records import FORMAT_VERSION, Launched, RunOpened
from safelaunch.journal.runs import (
    folders_mentioning,
    one_launch_at_a_time,
    open_journal,
    past_run,
    run_folders,
    runs_mentioning,
)
from safelaunch.protocol.debug import suppress
from safelaunch.settings import Settings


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


class RunFinder:
    def __init__(
        self,
        state_folder: Path,
        command: Command,
        settings: Settings,
        hints: ScriptHints,
        environ: Mapping[str, str],
        say: Callable[[str], None],
        output_folder: str | None,
        can_begin_again: bool,
    ) -> None:
        """`output_folder` is what the command and the script's text say, which may not be all."""
        self.run_name: str | None = None  # set once the running script has shown whose it is
        self._state_folder = state_folder
        self._command = command
        self._settings = settings
        self._hints = hints
        self._say = say
        self._output_folder = output_folder
        self._can_begin_again = can_begin_again
        self._undecided: set[str] = set()  # runs of this command, with other variables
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
        )

    def _runs_of_command(self) -> list[PastRun]:
        """Those that it began, those that it has continued, and one that it names by its id."""
        state_folder, key = self._state_folder, self._launch.key
        folders = {*run_folders(state_folder, key), *folders_mentioning(state_folder, key)}
        if run_id := self._settings.run_id:
            folders.update(each for each in run_folders(state_folder) if each.name == run_id)
        return [past_run(folder) for folder in folders]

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
            return past_run(self._state_folder / "runs" / self.run_name)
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
            other = may_be_elsewhere and latest_saving_in(self._state_folder, self._output_folder)
            if isinstance(other, PastRun) and self._would_continue(
                other, self._output_folder, False
            ):
                return other
        return past

    def _requeued(self) -> PastRun | None:
        launch = self._launch
        if not launch.slurm_job or launch.slurm_restart in (None, "0") or self.run_name:
            return None
        runs = list(runs_mentioning(self._state_folder, launch.loose_key))
        return continuation.requeued_match(runs, launch, launch.loose_key, self._hints.variables)

    def _open(self, run: PastRun) -> Journal:
        is_at_home = not self._settings.run_id and run.name.startswith(self._launch.key)
        folder = self._state_folder / "runs" / run.name
        return open_journal(folder, run.history, self._say, is_at_home)

    def _open_new(self, runs: list[PastRun]) -> Journal:
        key = self._launch.key
        serial = max((run.serial for run in runs if run.name.startswith(key)), default=0)
        while True:
            serial += 1
            folder = self._state_folder / "runs" / f"{key}-{serial}"
            with suppress(FileExistsError):
                folder.mkdir()
                return open_journal(folder, History(), self._say)

    def open_run(self, leader: LeadersRun | None = None) -> Journal:
        with one_launch_at_a_time(self._state_folder):
            runs, requeued = self._runs_of_command(), self._requeued()
            past = requeued or self._find(runs)
            choice = self._choose(past, is_requeue=requeued is not None)
            if leader:
                parts = list(runs_mentioning(self._state_folder, leader.name))
                alone = past.history if past and choice.continues else None
                own_part, choice = continuation.follow(parts, leader, alone)
                past = own_part or past
            if choice.refusal:
                raise UsageError(choice.refusal)
            if choice.notice:
                self._say(choice.notice)
            if past and choice.continues:
                journal = self._open(past)
                if journal.damaged_lines:
                    self._say(f"passing over a torn record in {journal.path}")
            else:
                if past:
                    retire(self._open(past), self._say)
                journal = self._open_new(runs)
            if journal.history.opened is None:
                seed, is_beside = secrets.randbits(63), any(run.is_live for run in runs)
                script, loose_key = self._command.script, self._launch.loose_key
                journal.append(RunOpened(FORMAT_VERSION, script, seed, loose_key, is_beside))
            journal.append(replace(self._launch, run_folder=str(journal.folder)))
        return journal
