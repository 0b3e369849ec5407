"""What a run keeps on disk beside its journal, and removing it."""

import os
import stat
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from safelaunch.checkpoints.manager import CheckpointManager
from safelaunch.checkpoints.policy.cleaning import Kind
from safelaunch.journal.file import JOURNAL_NAME, read_records
from safelaunch.journal.policy.history import History
from safelaunch.journal.policy.records import Saved, SetAside
from safelaunch.journal.runs import open_journal
from safelaunch.journal.watcher import RunWatcher
from safelaunch.protocol.debug import suppress

Files = dict[str, os.stat_result]


@dataclass(frozen=True)
class Holding:
    kind: Kind
    what: str
    path: Path
    files: Files
    is_emergency_save: bool = False


def _files_at(paths: Iterable[Path]) -> Files:
    found = {}
    for path in paths:
        inside = (os.path.join(top, x) for top, _, names in os.walk(path) for x in names)
        for name in (str(path), *(() if path.is_symlink() else inside)):
            with suppress(OSError):
                if stat.S_ISREG((status := os.lstat(name)).st_mode):
                    found[name] = status
    return found


def size_bytes(files: Files) -> int:
    return sum({(x.st_dev, x.st_ino): x.st_size for x in files.values()}.values())


def freed_bytes(files: Files) -> int:
    """By removing them. A file with a further hard link frees nothing."""
    names = Counter((each.st_dev, each.st_ino) for each in files.values())
    return size_bytes({x: y for x, y in files.items() if names[y.st_dev, y.st_ino] >= y.st_nlink})


def _ours(save: Saved) -> str:
    return f"{save.our_kind if save.is_emergency else 'end state'} of step {save.step}"


def _torn_saves_of_ours(history: History) -> list[Path]:
    ours = (x for x in history.unfinished.values() if x.is_private and history.owns(x))
    return [Path(began.path) for began in ours if history.keeps(began.path)]


def _candidates(folder: Path, history: History) -> Iterator[Holding]:
    def holding(kind: Kind, what: str, top: Path, names: Iterable[str] = (".",)) -> Holding:
        return Holding(kind, what, top, _files_at(top / name for name in names))

    for save in filter(history.owns, history.saves.values()):
        if save.is_private and history.keeps(save.path):
            ours = holding(Kind.CHECKPOINT, _ours(save), Path(save.path))
            yield replace(ours, is_emergency_save=save.is_emergency)
        if backup := history.backups.get(save.serial):
            yield holding(Kind.CHECKPOINT, f"backup of step {save.step}", Path(backup))
    if (link := history.link) and history.owns(link):
        yield holding(Kind.CHECKPOINT, "its link in the output folder", Path(link.path), link.files)
    for path in _torn_saves_of_ours(history):
        yield holding(Kind.TORN, "torn save", path)
    if (torn := history.latest_torn) and history.owns(torn):
        yield holding(Kind.TORN, "torn save", Path(torn.to), torn.torn)
    for record in read_records(folder / JOURNAL_NAME, SetAside):
        if isinstance(record, SetAside) and history.owns(record):
            yield holding(Kind.MOVED, "files that were moved aside", Path(record.to))


def holdings(folder: Path, history: History) -> list[Holding]:
    """Those that are on disk. Each file is in one of them."""
    found, seen = [], set[str]()
    for each in _candidates(folder, history):
        if files := {name: status for name, status in each.files.items() if name not in seen}:
            seen.update(files)
            found.append(replace(each, files=files))
    return found


def remove(
    folder: Path,
    history: History,
    kinds: set[Kind],
    watcher: RunWatcher,
    say: Callable[[str], None],
) -> None:
    """Raises RunIsLiveError if a launch has the run."""
    before = (folder / JOURNAL_NAME).stat()
    with closing(open_journal(folder, history, watcher, say)) as journal:
        manager = CheckpointManager(journal, say)
        if Kind.CHECKPOINT in kinds:
            manager.mover.remove_link()
            manager.release_all()
        if Kind.TORN in kinds:
            manager.mover.delete_latest_torn()
            for path in _torn_saves_of_ours(journal.history):
                manager.mover.remove_private(path)
        with suppress(OSError):  # or it would pass for the latest run
            os.utime(journal.path, ns=(before.st_atime_ns, before.st_mtime_ns))
