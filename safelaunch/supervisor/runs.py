"""Finding the run that a launch continues, or opening a new one."""

import fcntl
import os
import secrets
import socket
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from safelaunch.errors import UsageError
from safelaunch.host.processes import is_running
from safelaunch.job.command import Command
from safelaunch.journal import JOURNAL_NAME, Journal, read_history
from safelaunch.policy import continuation
from safelaunch.policy.continuation import LeadersRun, PastRun
from safelaunch.policy.history import History
from safelaunch.policy.records import FORMAT_VERSION, Launched, RunOpened
from safelaunch.policy.script import ScriptHints
from safelaunch.policy.stamps import without_stamps
from safelaunch.settings import Settings
from safelaunch.supervisor.disk.settling import Settler
from safelaunch.supervisor.disk.vault import Vault
from safelaunch.supervisor.state_folder import run_folders, serial_of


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


@contextmanager
def _one_launch_at_a_time(state_folder: Path) -> Iterator[None]:
    """Probing a journal's lock takes it for a moment, which would fool another launch."""
    with open(state_folder / "runs" / ".gitignore", "a") as file:
        with suppress(OSError):
            fcntl.flock(file, fcntl.LOCK_EX)
        yield


def _hold(folder: Path, history: History) -> int | None:
    """The journal, open and locked. None if its run is live."""
    try:
        descriptor = os.open(folder / JOURNAL_NAME, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
    except PermissionError:  # another user's run
        return None
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        # Some cluster file systems have no locks; then the journal's own word must do.
        launch = history.launches[-1] if history.launches and history.outcome is None else None
        is_here = launch and launch.host == socket.gethostname() and is_running(launch.pid)
        if isinstance(error, BlockingIOError) or is_here:
            os.close(descriptor)
            return None
    return descriptor


def _past_run(folder: Path) -> PastRun:
    history = read_history(folder / JOURNAL_NAME)
    if (descriptor := _hold(folder, history)) is not None:
        os.close(descriptor)
    return PastRun(folder.name, serial_of(folder), history, is_live=descriptor is None)


def is_live_on_several_nodes(state_folder: Path, key: str) -> bool:
    with _one_launch_at_a_time(state_folder):
        runs = map(_past_run, run_folders(state_folder, key))
        return any(run.is_live and run.history.joined for run in runs)


def has_live_launch(state_folder: Path, slurm_job: str) -> bool:
    with suppress(OSError), _one_launch_at_a_time(state_folder):
        live = (run.history for run in map(_past_run, run_folders(state_folder)) if run.is_live)
        return any(launch.slurm_job == slurm_job for each in live for launch in each.launches[-1:])
    return False


def _has_checkpoint(run: PastRun | None) -> bool:
    saves = run.history.saves.values() if run else ()
    return any(
        not (save.is_adopted or save.problem) and os.path.exists(save.path) for save in saves
    )


def _open(folder: Path, history: History, say: Callable[[str], None]) -> Journal:
    if (descriptor := _hold(folder, history)) is None:
        raise UsageError(f"another launch holds the journal in {folder}")
    journal = Journal(folder / JOURNAL_NAME, descriptor, say)
    journal.end_lost_attempt()
    return journal


def _open_new(
    state_folder: Path, key: str, runs: list[PastRun], say: Callable[[str], None]
) -> Journal:
    serial = max((run.serial for run in runs), default=0)
    while True:
        serial += 1
        folder = state_folder / "runs" / f"{key}-{serial}"
        with suppress(FileExistsError):
            folder.mkdir()
            return _open(folder, History(), say)


def _retire(journal: Journal, say: Callable[[str], None]) -> None:
    """A new run takes this one's place."""
    vault = Vault(journal, say)
    vault.forget_deleted_folders()
    if journal.history.outcome is None:  # it crashed before it could tidy up
        for line in Settler(journal, vault).settle():
            say(line)
    vault.release_all(keep_rescue=True)
    journal.close()


def open_run(
    state_folder: Path,
    command: Command,
    settings: Settings,
    hints: ScriptHints,
    environ: Mapping[str, str],
    say: Callable[[str], None],
    leader: LeadersRun | None = None,
) -> Journal:
    key, loose_key = (key_of(command, settings, environ, loose) for loose in (False, True))
    launch = Launched(
        pid=os.getpid(),
        host=socket.gethostname(),
        script_digest=hints.digest,
        config_digest=hints.config_digest,
        variables=continuation.variable_marks(environ),
        slurm_job=environ.get("SLURM_JOB_ID"),
        slurm_restart=environ.get("SLURM_RESTART_COUNT"),
    )
    with _one_launch_at_a_time(state_folder):
        runs = [_past_run(folder) for folder in run_folders(state_folder, key)]
        requeued = None
        if launch.slurm_job and launch.slurm_restart not in (None, "0"):
            all_runs = [_past_run(folder) for folder in run_folders(state_folder)]
            requeued = continuation.requeued_match(all_runs, launch, loose_key, hints.variables)
        past = requeued or continuation.latest_match(runs, launch.variables, hints.variables)
        choice = continuation.choose(
            past.history if past else None,
            is_requeue=requeued is not None,
            resume=settings.resume,
            fresh=settings.fresh,
            script_digest=hints.digest,
            has_checkpoint=_has_checkpoint(past),
        )
        if leader:
            all_runs = [_past_run(folder) for folder in run_folders(state_folder)]
            alone = past.history if past and choice.continues else None
            own_part, choice = continuation.follow(all_runs, leader, alone)
            past = own_part or past
        if choice.refusal:
            raise UsageError(choice.refusal)
        if choice.notice:
            say(choice.notice)
        if past and choice.continues:
            journal = _open(state_folder / "runs" / past.name, past.history, say)
            if journal.damaged_lines:
                say(f"passing over a torn record in {journal.folder / JOURNAL_NAME}")
        else:
            if past:
                _retire(_open(state_folder / "runs" / past.name, past.history, say), say)
            journal = _open_new(state_folder, key, runs, say)
        if journal.history.opened is None:
            seed, is_beside = secrets.randbits(63), any(run.is_live for run in runs)
            journal.append(RunOpened(FORMAT_VERSION, command.script, seed, loose_key, is_beside))
        journal.append(launch)
    return journal
