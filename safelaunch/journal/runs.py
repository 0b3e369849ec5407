"""The state folder and its runs: finding them, telling the live ones, and taking hold of one."""

import errno
import fcntl
import hashlib
import json
import os
import socket
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from safelaunch.errors import UsageError
from safelaunch.host.processes import is_running
from safelaunch.journal.file import JOURNAL_NAME, Journal, read_records
from safelaunch.journal.policy import rewriting as relocation
from safelaunch.journal.policy.history import History
from safelaunch.journal.policy.identity import PastRun
from safelaunch.journal.policy.records import Kept, Record, Relocated, Saved
from safelaunch.protocol.debug import log_swallowed, suppress


def fallback_folders(environ: Mapping[str, str]) -> list[Path]:
    name = hashlib.sha256(os.fsencode(Path.cwd())).hexdigest()[:12]
    home = environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return [Path(home, "safelaunch", name), Path(tempfile.gettempdir(), f"safelaunch-state-{name}")]


def secret_files(state_folder: Path, environ: Mapping[str, str]) -> list[Path]:
    """Where a job's nodes may find a secret in common."""
    name = f"peer-secret-{os.geteuid()}"
    return [fallback_folders(environ)[0].with_name(name), state_folder.absolute() / "runs" / name]


def writable_state_folder(
    wanted: Path, environ: Mapping[str, str], say: Callable[[str], None], node: int = 0
) -> Path:
    """Nodes may share it, so each but the first has its own folder inside."""
    problem = None
    for folder in (wanted, *fallback_folders(environ)):
        try:
            if problem:  # a fallback may lie in a folder that everyone can write
                folder.mkdir(0o700, parents=True, exist_ok=True)
                if folder.lstat().st_uid != os.geteuid():
                    continue
            if node:
                folder = folder / "nodes" / str(node)
            (folder / "runs").mkdir(parents=True, exist_ok=True)
            (folder / "runs" / ".gitignore").write_text("*\n")
            if not os.access(folder / "runs", os.W_OK):
                raise OSError(errno.EACCES, os.strerror(errno.EACCES))
        except OSError as error:
            log_swallowed()
            problem = problem or f"cannot write to {wanted} ({error.strerror})"
            continue
        if problem:
            say(f"{problem}: the journal goes to {folder}")
        return Path(os.path.realpath(folder))
    raise UsageError(f"{problem}: choose another folder with --state-dir")


def serial_of(folder: Path) -> int:
    return int(folder.name.rpartition("-")[2])


def run_folders(state_folder: Path, key: str = "*") -> list[Path]:
    """By the time that each was last written, oldest first."""
    written_ns = {}
    for path in state_folder.glob(f"runs/{key}-*/{JOURNAL_NAME}"):
        if path.parent.name.rpartition("-")[2].isdecimal():
            with suppress(OSError):
                written_ns[path.parent] = path.stat().st_mtime_ns
    return sorted(written_ns, key=lambda folder: (written_ns[folder], serial_of(folder)))


@contextmanager
def one_launch_at_a_time(state_folder: Path) -> Iterator[None]:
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
        log_swallowed()
        return None
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        # Some cluster file systems have no locks; then the journal's own word must do.
        log_swallowed()
        launch = history.launches[-1] if history.launches and history.outcome is None else None
        is_here = launch and launch.host == socket.gethostname() and is_running(launch.pid)
        if isinstance(error, BlockingIOError) or is_here:
            os.close(descriptor)
            return None
    return descriptor


def _if_relocated(folder: Path, past: list[Record], is_at_home: bool) -> list[Record] | None:
    """Its records as they are true here, unless they are so already.

    `is_at_home` if the command that found the run was given in the run's own working directory.
    """
    old, cwd = relocation.last_location(past, folder.name), Path.cwd()
    if old == folder:
        return None
    if old is None:  # then only what lies in this project is known to be ours
        is_marked = any(isinstance(each, Relocated) for each in past)
        if is_at_home or is_marked or not any(isinstance(each, Kept | Saved) for each in past):
            return None
    old_root, new_root = relocation.roots(old, folder, cwd) if old else (cwd, cwd)
    tag = hashlib.sha256(os.fsencode(cwd)).hexdigest()[:8]
    mark = Relocated(str(new_root), tag, time_s=time.time())
    return [*relocation.relocated(past, old_root, new_root), mark]


def past_run(folder: Path) -> PastRun:
    past = read_records(folder / JOURNAL_NAME)
    history = History(_if_relocated(folder, past, is_at_home=True) or past)
    if (descriptor := _hold(folder, history)) is not None:
        os.close(descriptor)
    return PastRun(folder.name, serial_of(folder), history, is_live=descriptor is None)


def folders_mentioning(state_folder: Path, *texts: str) -> Iterator[Path]:
    """Newest first. Searching is much cheaper than parsing, and there may be thousands of runs."""
    wanted = [json.dumps(text)[1:-1].encode() for text in texts]
    for folder in reversed(run_folders(state_folder)):
        with suppress(OSError):
            data = (folder / JOURNAL_NAME).read_bytes()
            if any(each in data for each in wanted):
                yield folder


def runs_mentioning(state_folder: Path, *texts: str) -> Iterator[PastRun]:
    return map(past_run, folders_mentioning(state_folder, *texts))


def open_journal(
    folder: Path, history: History, say: Callable[[str], None], is_at_home: bool = False
) -> Journal:
    if (descriptor := _hold(folder, history)) is None:
        raise UsageError(f"another launch holds the journal in {folder}")
    journal = Journal(folder / JOURNAL_NAME, descriptor, say)
    journal.end_lost_attempt()
    if records := _if_relocated(folder, read_records(folder / JOURNAL_NAME), is_at_home):
        journal.rewrite(records)
    return journal


def is_live_on_several_nodes(state_folder: Path, key: str) -> bool:
    with one_launch_at_a_time(state_folder):
        runs = map(past_run, run_folders(state_folder, key))
        return any(run.is_live and run.history.joined for run in runs)


def has_live_launch(state_folder: Path, slurm_job: str) -> bool:
    with suppress(OSError), one_launch_at_a_time(state_folder):
        live = (run.history for run in runs_mentioning(state_folder, slurm_job) if run.is_live)
        return any(launch.slurm_job == slurm_job for each in live for launch in each.launches[-1:])
    return False
