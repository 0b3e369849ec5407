"""`safelaunch clean`: list what the runs keep on disk, and free what may go."""

import argparse
import os
from collections.abc import Sequence
from pathlib import Path

from safelaunch.causes import Cause
from safelaunch.checkpoints import cleaning
from safelaunch.checkpoints.cleaning import Holding, freed_bytes, holdings, size_bytes
from safelaunch.checkpoints.policy.cleaning import Condition, Kind, removable
from safelaunch.cli.console import show, write
from safelaunch.cli.parser import Parser, settings_of
from safelaunch.errors import SafelaunchError, UsageError
from safelaunch.host.files import shown
from safelaunch.journal.policy.history import History
from safelaunch.journal.runs import RunIsLiveError, past_run
from safelaunch.journal.watcher import RunWatcher
from safelaunch.protocol.debug import log_swallowed
from safelaunch.report.journals import find_run, is_node_0s, other_parts, runs_here
from safelaunch.report.standing import other_owner
from safelaunch.sizes import MIB, format_size
from safelaunch.wording import printable

_STATES = {
    Condition.FINISHED: "finished",
    Condition.UNFINISHED: "unfinished",
    Condition.LIVE: "running",
    Condition.ANOTHER_USERS: "another user's",
}


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    about = "Free what is kept for finished runs, or for this one. Journals stay."
    parser = Parser("clean", about, reads_journals=True)
    about = "a run's id, --run-id or output folder: its checkpoint goes even if it is unfinished"
    parser.add_argument("run", metavar="RUN", nargs="?", help=about)
    parser.add_argument("--dry-run", "--dry_run", action="store_true", help="only list")
    return parser.parse_args(argv)


def _size(amount_bytes: int) -> str:
    return format_size(amount_bytes) if amount_bytes >= MIB else "<1 MiB"


def _files_of(held: Sequence[Holding], kinds: set[Kind]) -> cleaning.Files:
    return {x: y for each in held if each.kind in kinds for x, y in each.files.items()}


def _parts(folder: Path, watcher: RunWatcher) -> dict[Path, History]:
    """Each node has a journal of its own."""
    history = past_run(folder, watcher).history
    others = other_parts(folder, history.joined) if history.joined else ()
    return {folder: history} | {each: past_run(each, watcher).history for each in others}


def _state_of(parts: dict[Path, History], watcher: RunWatcher, may_wait: bool) -> Condition:
    if any(other_owner(folder) is not None for folder in parts):
        return Condition.ANOTHER_USERS
    look = watcher.settle if may_wait else watcher.look
    if any(look(folder, history).liveness.is_live for folder, history in parts.items()):
        return Condition.LIVE
    has_finished = all(history.outcome == Cause.SUCCESS for history in parts.values())
    return Condition.FINISHED if has_finished else Condition.UNFINISHED


class _Cleaner:
    def __init__(self, is_dry_run: bool, is_named: bool) -> None:
        self.freed_bytes = 0
        self.has_listed = False
        self.has_failed = False
        self._is_dry_run = is_dry_run
        self._is_named = is_named
        self._watcher = RunWatcher(write)

    def _remove(self, folder: Path, history: History, kinds: set[Kind]) -> None:
        try:
            cleaning.remove(folder, history, kinds, self._watcher, write)
        except RunIsLiveError:
            log_swallowed()
            write(f"run {folder.name} is running after all: what it keeps stays")
        except OSError as error:
            log_swallowed()
            write(f"cannot clean run {folder.name}: {error.strerror}: {error.filename}")

    def _row(self, holding: Holding, was_to_go: bool) -> str:
        fate = "would go" if was_to_go else "stays"
        if was_to_go and not self._is_dry_run:
            fate = "not removed" if any(map(os.path.lexists, holding.files)) else "removed"
            self.has_failed |= fate != "removed"
        size = _size(size_bytes(holding.files))
        return f"  {fate:<11} {size:>9}  {holding.what}: {printable(shown(holding.path))}"

    def clean(self, folder: Path) -> None:
        parts = _parts(folder, self._watcher)
        state = _state_of(parts, self._watcher, may_wait=self._is_named)
        if self._is_named and state in (Condition.LIVE, Condition.ANOTHER_USERS):
            advice = f": `safelaunch stop {folder.name}` first" * (state is Condition.LIVE)
            raise UsageError(f"run {folder.name} is {_STATES[state]}, so not cleaned{advice}")
        held = {part: holdings(part, history) for part, history in parts.items()}
        if not (listed := [each for part in held.values() for each in part]):
            return
        has_emergency_save = any(each.is_emergency_save for each in listed)
        kinds = removable(state, self._is_named, has_emergency_save)
        for part, history in parts.items():
            if not self._is_dry_run and any(each.kind in kinds for each in held[part]):
                self._remove(part, history, kinds)
        going = _files_of(listed, kinds)
        self.freed_bytes += freed_bytes(
            {x: y for x, y in going.items() if self._is_dry_run or not os.path.lexists(x)}
        )
        self._show(folder, parts[folder], state, listed, kinds)

    def _show(
        self,
        folder: Path,
        history: History,
        state: Condition,
        held: list[Holding],
        kinds: set[Kind],
    ) -> None:
        self.has_listed = True
        script = f" of {printable(history.opened.script)}" if history.opened else ""
        show(f"run {folder.name}{script}: {_STATES[state]}")
        for each in held:
            show(self._row(each, each.kind in kinds))
        staying = {each.kind for each in held} - kinds
        if if_named := staying & removable(state, is_named=True, has_emergency_save=False):
            size = _size(freed_bytes(_files_of(held, if_named)))
            show(f"  `safelaunch clean {folder.name}` frees {size}, checkpoint and all")
        if Kind.MOVED in staying:
            show("  what was moved aside is yours to delete")


def clean(argv: Sequence[str]) -> int:
    arguments = _parse(argv)
    state_folder, is_named = settings_of(arguments).state_dir, arguments.run is not None
    if is_named:
        folders = [find_run(arguments.run, state_folder, os.environ)]
    else:
        folders = runs_here(state_folder, os.environ)
        folders = list(filter(is_node_0s, folders)) or folders
    cleaner = _Cleaner(arguments.dry_run, is_named)
    for folder in reversed(folders):
        cleaner.clean(Path(os.path.realpath(folder)))
    if cleaner.has_listed:
        verb = "would free" if arguments.dry_run else "freed"
        size = _size(cleaner.freed_bytes) if cleaner.freed_bytes else "nothing"
        show(f"{verb} {size}; journals stay, for `report` and `plan`")
    elif is_named:
        show(f"nothing to free: run {folders[0].name} keeps only its journal")
    else:
        why = "only journals are kept" if folders else "there is no run"
        show(f"nothing to free: {why} in {printable(shown(state_folder))}")
    return SafelaunchError.exit_status if cleaner.has_failed else 0
