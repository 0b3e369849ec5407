"""The state folder: finding the run that a launch continues, or opening a new one."""

import errno
import fcntl
import hashlib
import os
import secrets
import socket
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from safelaunch.errors import UsageError
from safelaunch.host.processes import is_running
from safelaunch.job.command import Command
from safelaunch.journal import JOURNAL_NAME, Journal, read_history
from safelaunch.policy import continuation
from safelaunch.policy.continuation import PastRun
from safelaunch.policy.history import History
from safelaunch.policy.records import FORMAT_VERSION, Launched, RunOpened
from safelaunch.policy.script import ScriptHints
from safelaunch.settings import Settings
from safelaunch.supervisor.vault import Vault

_MOST_RUNS_READ = 500  # of one command


def _fallback_folders(environ: Mapping[str, str]) -> list[Path]:
    name = hashlib.sha256(os.fsencode(Path.cwd())).hexdigest()[:12]
    home = environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return [Path(home, "safelaunch", name), Path(tempfile.gettempdir(), f"safelaunch-state-{name}")]


def writable_state_folder(
    wanted: Path, environ: Mapping[str, str], say: Callable[[str], None]
) -> Path:
    problem = None
    for folder in (wanted, *_fallback_folders(environ)):
        try:
            if problem:  # a fallback may lie in a folder that everyone can write
                folder.mkdir(0o700, parents=True, exist_ok=True)
                if folder.lstat().st_uid != os.geteuid():
                    continue
            (folder / "runs").mkdir(parents=True, exist_ok=True)
            (folder / "runs" / ".gitignore").write_text("*\n")
            if not os.access(folder / "runs", os.W_OK):
                raise OSError(errno.EACCES, os.strerror(errno.EACCES))
        except OSError as error:
            problem = problem or f"cannot write to {wanted} ({error.strerror})"
            continue
        if problem:
            say(f"{problem}: the journal goes to {folder}")
        return Path(os.path.realpath(folder))
    raise UsageError(f"{problem}: choose another folder with --state-dir")


def key_of(command: Command, settings: Settings, environ: Mapping[str, str]) -> str:
    words = (command.launcher, command.script, *command.script_args)
    array_task = environ.get("SLURM_ARRAY_TASK_ID")
    return continuation.run_key(
        str(Path.cwd()), command.options, words, array_task, settings.run_id
    )


def _serial(folder: Path) -> int:
    return int(folder.name.rpartition("-")[2])


def run_folders(state_folder: Path, key: str = "*") -> list[Path]:
    """Oldest first, for one key."""
    folders = (path.parent for path in state_folder.glob(f"runs/{key}-*/{JOURNAL_NAME}"))
    numbered = (folder for folder in folders if folder.name.rpartition("-")[2].isdecimal())
    return sorted(numbered, key=_serial)[-_MOST_RUNS_READ:]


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
    return PastRun(folder.name, _serial(folder), history, is_live=descriptor is None)


def _has_checkpoint(run: PastRun | None) -> bool:
    saves = run.history.saves.values() if run else ()
    return any(
        not (save.is_adopted or save.problem) and os.path.exists(save.path) for save in saves
    )


def _open(folder: Path, history: History, say: Callable[[str], None]) -> Journal:
    if (descriptor := _hold(folder, history)) is None:
        raise UsageError(f"another launch holds the journal in {folder}")
    return Journal(folder / JOURNAL_NAME, descriptor, say)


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


def _requeued_run(state_folder: Path, command: Command, slurm_job: str) -> PastRun | None:
    """The batch script may have made another command this time, with a timestamp in it."""
    return next(
        (
            run
            for run in map(_past_run, run_folders(state_folder))
            if continuation.is_requeued_as(run, slurm_job)
            and run.history.opened
            and run.history.opened.script == command.script
            and continuation.was_cut_short(run.history)
        ),
        None,
    )


def open_run(
    state_folder: Path,
    command: Command,
    settings: Settings,
    hints: ScriptHints,
    environ: Mapping[str, str],
    say: Callable[[str], None],
) -> Journal:
    key = key_of(command, settings, environ)
    marks = continuation.variable_marks(environ)
    slurm_job = environ.get("SLURM_JOB_ID")
    is_requeue = environ.get("SLURM_RESTART_COUNT", "0") not in ("", "0")
    with _one_launch_at_a_time(state_folder):
        runs = [_past_run(folder) for folder in run_folders(state_folder, key)]
        requeued = None
        if is_requeue and slurm_job:
            same_job = [run for run in runs if continuation.is_requeued_as(run, slurm_job)]
            requeued = continuation.latest_match(same_job, marks, ()) or _requeued_run(
                state_folder, command, slurm_job
            )
        past = requeued or continuation.latest_match(runs, marks, hints.variables)
        choice = continuation.choose(
            past.history if past else None,
            is_requeue=requeued is not None,
            resume=settings.resume,
            fresh=settings.fresh,
            script_digest=hints.digest,
            has_checkpoint=_has_checkpoint(past),
        )
        if choice.refusal:
            raise UsageError(choice.refusal)
        if choice.notice:
            say(choice.notice)
        journal = _open(state_folder / "runs" / past.name, past.history, say) if past else None
        if journal and journal.damaged_lines and choice.continues:
            say(f"passing over a torn record in {journal.folder / JOURNAL_NAME}")
        if journal and not choice.continues:
            vault = Vault(journal, say)
            vault.forget_deleted_folders()
            if journal.history.outcome is None:  # it crashed before it could tidy up
                for line in vault.settle():
                    say(line)
            vault.release_all()
            journal.close()
        if journal is None or not choice.continues:
            journal = _open_new(state_folder, key, runs, say)
        if journal.history.opened is None:
            is_beside = any(run.is_live for run in runs)
            journal.append(
                RunOpened(FORMAT_VERSION, command.script, secrets.randbits(63), is_beside)
            )
        journal.append(Launched(os.getpid(), socket.gethostname(), hints.digest, marks, slurm_job))
    return journal
