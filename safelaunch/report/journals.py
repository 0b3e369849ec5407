"""Finding a run's journals, and reading them without disturbing a launch."""

import os
from collections.abc import Mapping
from pathlib import Path

from safelaunch.errors import UsageError
from safelaunch.journal.file import JOURNAL_NAME, parse
from safelaunch.journal.policy.history import History
from safelaunch.journal.policy.identity import run_key
from safelaunch.journal.runs import fallback_folders
from safelaunch.journal.watcher import RunWatcher
from safelaunch.protocol.debug import suppress
from safelaunch.report.policy.run import NodeJournal, joined_in

_RUNS_SUGGESTED = 5


def _runs_folders(state_folder: Path) -> list[Path]:
    """Node 0's comes first."""
    return [state_folder / "runs", *state_folder.glob("nodes/*/runs")]


def _newest_first(*runs_folders: Path) -> list[Path]:
    folders: list[Path] = []
    for runs_folder in runs_folders:
        with suppress(FileNotFoundError, NotADirectoryError):
            folders += runs_folder.iterdir()
    written_s = {}
    for folder in folders:
        with suppress(OSError):
            if (status := (folder / JOURNAL_NAME).stat()).st_size:
                written_s[folder] = status.st_mtime
    return sorted(written_s, key=lambda folder: (written_s[folder], folder), reverse=True)


def _runs_here(state_folder: Path, environ: Mapping[str, str]) -> list[Path]:
    """A launch that cannot write the state folder falls back on others."""
    try:
        if runs := _newest_first(*_runs_folders(state_folder)):
            return runs
    except OSError as error:
        raise UsageError(f"cannot read {error.filename}: {error.strerror}") from error
    for folder in fallback_folders(environ):
        with suppress(OSError):
            is_ours = folder.lstat().st_uid == os.geteuid()
            if is_ours and (runs := _newest_first(*_runs_folders(folder))):
                return runs
    return []


def _state_folder_of(run_folder: Path) -> Path:
    own = run_folder.parent.parent
    return own.parent.parent if own.parent.name == "nodes" and own.name.isdecimal() else own


def find_run(wanted: str | None, state_folder: Path, environ: Mapping[str, str]) -> Path:
    """The folder of the run with this path, name or `--run-id`, or else of the latest one."""
    if wanted and os.path.isfile(Path(wanted, JOURNAL_NAME)):
        return Path(wanted)
    if wanted and Path(wanted).name == JOURNAL_NAME and os.path.isfile(wanted):
        return Path(wanted).parent
    runs = _runs_here(state_folder, environ)
    if not runs:
        raise UsageError(
            f"no run {f'named {wanted!r} ' if wanted else ''}in {state_folder}\n"
            "report from the folder that the job was launched in, or give its --state-dir"
        )
    if wanted is None:
        return runs[0]
    tasks = (environ.get("SLURM_ARRAY_TASK_ID"), None)
    keys = {run_key("", {}, [], task, wanted) for task in tasks}
    # Each node numbers its own folders, and a run goes by the name of node 0's.
    runs.sort(key=lambda folder: _state_folder_of(folder) != folder.parent.parent)
    for folder in runs:
        if folder.name == wanted or folder.name.rpartition("-")[0] in keys:
            return folder
    latest = ", ".join(dict.fromkeys(folder.name for folder in runs[:_RUNS_SUGGESTED]))
    raise UsageError(
        f"no run named {wanted!r} in {_state_folder_of(runs[0])}\nthe latest: {latest}"
    )


def _read(folder: Path) -> NodeJournal:
    data = (folder / JOURNAL_NAME).read_bytes()
    past, damaged_lines = parse(data)
    is_live = RunWatcher().look(folder, History(past)).liveness.is_live
    if is_live and damaged_lines and not data.endswith(b"\n"):  # it is being written
        damaged_lines -= 1
    return NodeJournal(str(folder), past, damaged_lines, is_live)


def _part_of(run: str, runs_folder: Path) -> NodeJournal | None:
    with suppress(OSError):
        for folder in _newest_first(runs_folder):
            # Searching is much cheaper than parsing, and there may be hundreds of runs.
            path = folder / JOURNAL_NAME
            if os.access(path, os.R_OK) and run.encode() in path.read_bytes():
                journal = _read(folder)
                if (joined := joined_in(journal.past)) and joined.run == run:
                    return journal
    return None


def read_run(folder: Path) -> list[NodeJournal]:
    """This journal, and those of the run's other nodes that are in the same state folder."""
    folder = Path(os.path.realpath(folder))
    try:
        journal = _read(folder)
    except OSError as error:
        raise UsageError(f"cannot read {folder / JOURNAL_NAME}: {error.strerror}") from error
    if not journal.past:
        raise UsageError(f"{folder / JOURNAL_NAME} holds no record that can be read")
    if (joined := joined_in(journal.past)) is None:
        return [journal]
    others = (each for each in _runs_folders(_state_folder_of(folder)) if each != folder.parent)
    return [journal, *filter(None, (_part_of(joined.run, each) for each in others))]
