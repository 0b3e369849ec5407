"""The state folder and its runs: finding them, telling the live ones, and taking hold of one."""

import errno
import fnmatch
import hashlib
import json
import os
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from safelaunch.errors import UsageError
from safelaunch.journal.file import JOURNAL_NAME, Journal, lock_if_local, read_records
from safelaunch.journal.heartbeat import Claim, latest_claim
from safelaunch.journal.policy import rewriting as relocation
from safelaunch.journal.policy.history import History
from safelaunch.journal.policy.identity import PastRun
from safelaunch.journal.policy.liveness import Liveness
from safelaunch.journal.policy.records import (
    Kept,
    Launched,
    LaunchEnded,
    Record,
    Relocated,
    RunOpened,
    Saved,
)
from safelaunch.journal.watcher import RunWatcher
from safelaunch.protocol.debug import log_swallowed, suppress


class RunIsLiveError(UsageError):
    def __init__(self, folder: Path) -> None:
        super().__init__(f"another launch holds the journal in {folder}")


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
    runs, order = state_folder / "runs", {}
    with suppress(OSError):
        for name in fnmatch.filter(os.listdir(runs), f"{key}-*"):
            if (serial := name.rpartition("-")[2]).isdecimal():
                with suppress(OSError):
                    order[name] = os.stat(f"{runs}/{name}/{JOURNAL_NAME}").st_mtime_ns, int(serial)
    return [runs / name for name in sorted(order, key=order.__getitem__)]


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


class _LazyHistory(History):
    """Reads a run's launches at once, and the rest when any of it is first asked for.

    A launch looks at the launches of every run of its command, and at the saves of one or two.
    """

    def __init__(self, folder: Path) -> None:
        outline = History(read_records(folder / JOURNAL_NAME, RunOpened, Launched, LaunchEnded))
        self.opened, self.launches, self.outcome = outline.opened, outline.launches, outline.outcome
        self._unread: Path | None = folder

    def __getattr__(self, name: str) -> object:
        if folder := vars(self).pop("_unread", None):
            past = read_records(folder / JOURNAL_NAME)
            whole = History(_if_relocated(folder, past, is_at_home=True) or past)
            vars(self).update(vars(whole) | vars(self))
        return object.__getattribute__(self, name)


def past_run(folder: Path, watcher: RunWatcher) -> PastRun:
    """Does not wait, so `is_live` may be a guess. Opening the journal makes sure."""
    history = _LazyHistory(folder)
    look = watcher.look(folder, history)
    is_another_users = not os.access(folder / JOURNAL_NAME, os.W_OK)
    return PastRun(
        folder.name,
        serial_of(folder),
        history,
        is_live=look.liveness.is_live or is_another_users,
        is_stopping=bool(look.sighting and look.sighting.heartbeat.is_stopping),
    )


def settled(state_folder: Path, run: PastRun, watcher: RunWatcher) -> PastRun:
    """Waits, if need be, to see whether a run that looks live is."""
    if not run.is_live:
        return run
    folder = state_folder / "runs" / run.name
    watcher.settle(folder, run.history)
    return past_run(folder, watcher)


def folders_mentioning(state_folder: Path, *texts: str) -> Iterator[Path]:
    """Newest first. Searching is much cheaper than parsing, and there may be thousands of runs."""
    wanted = [json.dumps(text)[1:-1].encode() for text in texts]
    for folder in reversed(run_folders(state_folder)):
        with suppress(OSError):
            data = (folder / JOURNAL_NAME).read_bytes()
            if any(each in data for each in wanted):
                yield folder


def runs_mentioning(state_folder: Path, text: str, watcher: RunWatcher) -> Iterator[PastRun]:
    return (past_run(folder, watcher) for folder in folders_mentioning(state_folder, text))


def open_journal(
    folder: Path,
    history: History,
    watcher: RunWatcher,
    say: Callable[[str], None],
    is_at_home: bool = False,
) -> Journal:
    """Raises RunIsLiveError if another launch has the run, or takes it first."""
    path, before = folder / JOURNAL_NAME, latest_claim(folder)
    look = watcher.settle(folder, history)
    if look.liveness is not Liveness.DEAD or look.claim != before:  # `history` is out of date
        raise RunIsLiveError(folder)
    number, previous = look.claim
    try:
        claim = Claim(folder, number + 1, say)
    except FileExistsError as error:
        raise RunIsLiveError(folder) from error
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
    except OSError:
        claim.withdraw()
        raise
    if not claim.begin(lock_if_local(descriptor, path), previous):
        claim.withdraw()
        os.close(descriptor)
        raise RunIsLiveError(folder)
    journal = Journal(path, descriptor, say, claim)
    if (seen := look.sighting) and not seen.heartbeat.has_ended and seen.is_process_alive is None:
        journal.detach_earlier_writers()
    journal.end_lost_attempt()
    was_here = [each.run_folder for each in journal.history.launches[-1:]] == [str(folder)]
    if not was_here and (records := _if_relocated(folder, read_records(path), is_at_home)):
        journal.rewrite(records)
    return journal


def is_live_on_several_nodes(state_folder: Path, key: str, watcher: RunWatcher) -> bool:
    runs = (past_run(folder, watcher) for folder in run_folders(state_folder, key))
    return any(settled(state_folder, run, watcher).is_live for run in runs if run.history.joined)


def has_live_launch(state_folder: Path, slurm_job: str) -> bool:
    runs = runs_mentioning(state_folder, slurm_job, RunWatcher())
    live = (run.history for run in runs if run.is_live)
    return any(launch.slurm_job == slurm_job for each in live for launch in each.launches[-1:])
