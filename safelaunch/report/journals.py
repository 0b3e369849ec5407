"""Finding a run's journals, and reading them without disturbing a launch."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from safelaunch.errors import UsageError
from safelaunch.journal.file import JOURNAL_NAME, parse
from safelaunch.journal.policy.history import History
from safelaunch.journal.policy.identity import run_key
from safelaunch.journal.policy.records import Joined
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
            if (status := os.stat(f"{folder}/{JOURNAL_NAME}")).st_size:
                written_s[folder] = status.st_mtime
    return sorted(written_s, key=lambda folder: (written_s[folder], str(folder)), reverse=True)


def runs_here(state_folder: Path, environ: Mapping[str, str]) -> list[Path]:
    """Every node's folders, newest first. A launch may have fallen back on another place."""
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
    return own if is_node_0s(run_folder) else own.parent.parent


def _saving_in(folder: str, runs: list[Path]) -> Iterator[Path]:
    """Those whose journals name it as an output folder, or show a save directly in it."""
    path = json.dumps(os.path.realpath(folder))[:-1].encode()
    pattern = re.compile(
        rb'"kind":"output_seen",[^\n]*"path":%b"|"output_folder":%b"'
        rb'|"kind":"save_began",[^\n]*"path":%b(/checkpoints)?(/[^/"]+)?"'
        % ((re.escape(path),) * 3)
    )
    for run in runs:
        with suppress(OSError):
            data = (run / JOURNAL_NAME).read_bytes()
            if path in data and pattern.search(data):
                yield run


def _runs_above(folder: str, state_folder: Path) -> list[Path]:
    """An output folder may be named from anywhere, and mostly lies where its job was launched."""
    for parent in Path(os.path.realpath(folder), "_").parents:
        with suppress(OSError):
            if runs := _newest_first(*_runs_folders(parent / state_folder)):
                return runs
    return []


def find_runs(wanted: str | None, state_folder: Path, environ: Mapping[str, str]) -> list[Path]:
    """The folders of all that `wanted` may mean, the likeliest first. There is at least one."""
    if wanted and os.path.isfile(Path(wanted, JOURNAL_NAME)):
        return [Path(wanted)]
    if wanted and Path(wanted).name == JOURNAL_NAME and os.path.isfile(wanted):
        return [Path(wanted).parent]
    runs = runs_here(state_folder, environ)
    if runs and wanted is None:
        return runs
    tasks = (environ.get("SLURM_ARRAY_TASK_ID"), None)
    keys = {run_key("", {}, [], task, wanted) for task in tasks}
    # Each node numbers its own folders, and a run goes by the name of node 0's.
    runs.sort(key=lambda folder: not is_node_0s(folder))
    found = [x for x in runs if x.name == wanted or x.name.rpartition("-")[0] in keys]
    found = list(filter(is_node_0s, found)) or found
    if wanted and not found:
        found = list(_saving_in(wanted, runs))
        if not found and os.path.isdir(wanted):
            found = list(_saving_in(wanted, _runs_above(wanted, state_folder)))
    if found:
        return found
    if not runs:
        raise UsageError(
            f"no run {f'named {wanted!r} ' if wanted else ''}in {state_folder}: "
            "ask from the folder that the job was launched in, or give its --state-dir"
        )
    latest = ", ".join(dict.fromkeys(folder.name for folder in runs[:_RUNS_SUGGESTED]))
    raise UsageError(
        f"no run named {wanted!r} in {_state_folder_of(runs[0])}\nthe latest: {latest}"
    )


def find_run(wanted: str | None, state_folder: Path, environ: Mapping[str, str]) -> Path:
    """The folder of the run with this path, id, `--run-id` or output folder, or of the latest."""
    return find_runs(wanted, state_folder, environ)[0]


def is_node_0s(run_folder: Path) -> bool:
    above = run_folder.parts[-4:-2]
    return not (len(above) == 2 and above[0] == "nodes" and above[1].isdecimal())


def other_parts(folder: Path, joined: Joined) -> Iterator[Path]:
    """The folders of the run's other nodes that are in the same state folder, node 0's first."""
    mark = f'"run":"{joined.run}"'.encode()
    for runs_folder in _runs_folders(_state_folder_of(folder)):
        with suppress(OSError):
            others = () if runs_folder == folder.parent else _newest_first(runs_folder)
            journals = (x / JOURNAL_NAME for x in others if os.access(x / JOURNAL_NAME, os.R_OK))
            # Searching is much cheaper than parsing, and there may be hundreds of runs.
            if path := next((x for x in journals if mark in x.read_bytes()), None):
                yield path.parent


def _read(folder: Path) -> NodeJournal:
    data = (folder / JOURNAL_NAME).read_bytes()
    past, damaged_lines = parse(data)
    is_live = RunWatcher().look(folder, History(past)).liveness.is_live
    if is_live and damaged_lines and not data.endswith(b"\n"):  # it is being written
        damaged_lines -= 1
    return NodeJournal(str(folder), past, damaged_lines, is_live)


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
    journals = [journal]
    for other in other_parts(folder, joined):
        with suppress(OSError):
            journals.append(_read(other))
    return journals
