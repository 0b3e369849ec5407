"""Between two launches, the output folder holds all that a resume needs: a link of ours.

That is a folder with hard links to our checkpoint's files, and a record that stands alone.
"""

import errno
import os
import secrets
import shutil
import time
from collections.abc import Callable
from itertools import count
from pathlib import Path

from safelaunch.causes import Cause
from safelaunch.checkpoints.layouts.verify import find_checkpoints
from safelaunch.checkpoints.link_record import encode, read_record
from safelaunch.checkpoints.manager import CheckpointManager, own
from safelaunch.checkpoints.manifest import (
    LINK_FROM_BYTES,
    Manifest,
    list_files,
    take_manifest,
)
from safelaunch.checkpoints.mover import LINK_DRAFT_NAME, Mover
from safelaunch.checkpoints.policy import links
from safelaunch.checkpoints.policy.links import NAME_PREFIX, RECORD_NAME, LinkRecord
from safelaunch.errors import UsageError
from safelaunch.host.files import shown
from safelaunch.journal.file import Journal, read_records
from safelaunch.journal.policy.records import LOOP_CALL, LaunchEnded, Linked, Saved
from safelaunch.journal.policy.rewriting import compacted
from safelaunch.protocol.debug import log_swallowed, suppress
from safelaunch.protocol.disk import room_on_disk_bytes
from safelaunch.sizes import MIB

LINKING = "linking our checkpoint into the output folder"
# Without hard links the files are copied. A requeue waits for that, and a SIGKILL may be near.
_MOST_COPYING_S = 10
_COPIED_AT_ONCE_BYTES = 8 * MIB


def take_link_away(journal: Journal, say: Callable[[str], None]) -> None:
    """Before a script starts in the run's output folder."""
    try:
        left = Mover(journal).remove_link()
    except OSError as error:
        cause = f"cannot move {shown(error.filename or '.')} ({error.strerror})"
        raise UsageError(f"not launching: {cause}, and the run has no other copy of it") from error
    if left:
        say(f"{shown(left)} stays: it has files that were added or changed, or cannot be removed")


def _copy(source: Path, target: Path, deadline_s: float) -> None:
    with open(source, "rb") as reader, open(target, "wb") as writer:
        while data := reader.read(_COPIED_AT_ONCE_BYTES):
            if time.monotonic() > deadline_s:
                raise OSError(errno.ETIME, f"copying it takes over {_MOST_COPYING_S} s")
            writer.write(data)
    with suppress(OSError):
        shutil.copystat(source, target)


def _hard_link(source: Path, target: Path) -> bool:
    """False if it is to be copied. Raises if there is no room for that."""
    target.parent.mkdir(parents=True, exist_ok=True)
    if (size_bytes := source.stat().st_size) >= LINK_FROM_BYTES:
        with suppress(OSError):
            os.link(source, target)
            return True
        if room_on_disk_bytes(target.parent) < 2 * size_bytes:
            raise OSError(errno.ENOSPC, "there are no hard links here, and no room for a copy")
    return False


def _make_oldest(path: Path) -> None:
    """For scripts that resume from the newest folder."""
    with suppress(OSError):
        oldest_s = min(each.lstat().st_mtime for each in path.parent.iterdir())
        os.utime(path, (oldest_s - 1, oldest_s - 1))


class Linker:
    def __init__(self, journal: Journal, manager: CheckpointManager) -> None:
        self._journal = journal
        self._history = journal.history
        self._manager = manager

    def _output_folder(self, save: Saved) -> Path | None:
        """Not a loop's working directory, unless named: some resume from any folder there."""
        folder = self._manager.output_folder(save.call)
        if not folder.is_dir():  # the script may insist on making it
            return None
        if save.call > LOOP_CALL or str(folder) in self._history.outputs:
            return folder
        if folder.name == "checkpoints":  # accelerate rotates whatever lies in that one
            folder = folder.parent
        return None if Path.cwd().is_relative_to(folder) else folder

    def link(self, outcome: str, is_stop: bool) -> list[str]:
        """Returns what to say. A stop at one of the script's own checkpoints leaves a record."""
        history = self._history
        if history.passive_reason or not (latest := own(self._manager.latest_good())):
            return []
        has_had_link = (self._journal.folder / RECORD_NAME).exists()
        if outcome == Cause.DIFFERENT_JOB and not has_had_link:
            return []  # a launch that is refused leaves the output folder as it found it
        save, copy = latest
        folder = self._output_folder(save)
        if not save.is_private:
            is_inside = folder and copy == save.path and Path(copy).is_relative_to(folder)
            if folder and (is_stop or has_had_link) and is_inside and not history.joined:
                with suppress(OSError):
                    self._make(folder, save, outcome)
            return []
        name = self._journal.folder.name
        way_out = f"a copy of the project with its state folder continues with --run-id {name}"
        if history.joined:
            return [f"on several nodes it is not linked into the output folder: {way_out}"]
        if folder is None:
            return [f"we know of no output folder to link it into: {way_out}"]
        try:
            path = self._make(folder, save, outcome)
        except OSError as error:
            log_swallowed()
            return [f"cannot link it into {shown(folder)} ({error.strerror}): {way_out}"]
        return [f"it is linked as {shown(path)}: a copy of {shown(folder)} continues with --resume"]

    def _ours_needed(self) -> list[Saved]:
        """Each training's newest, since a script that trains twice goes through the first again."""
        found = (self._manager.newest_good(call) for call in self._history.calls_with_saves())
        return [each[0] for each in found if each and each[0].is_private]

    def _make(self, folder: Path, save: Saved, outcome: str) -> Path:
        self._manager.mover.remove_link()
        record = read_record(self._journal.folder)
        is_same = not isinstance(record, str) and record.serial == save.serial
        if isinstance(record, str) or not (is_same and outcome == Cause.DIFFERENT_JOB):
            record = self._record_of(folder, save, outcome)
            (self._journal.folder / RECORD_NAME).write_bytes(encode(record))
        name = f"{NAME_PREFIX}{save.step}"
        paths = (folder / (name if number == 1 else f"{name}.{number}") for number in count(1))
        path = next(each for each in paths if not os.path.lexists(each))
        self._write(path, record)
        return path

    def _record_of(self, folder: Path, save: Saved, outcome: str) -> LinkRecord:
        history, journal = self._history, self._journal
        if not journal.catch_up():
            raise OSError(errno.EIO, "the journal cannot be written")
        folders = links.folders_for(save, self._ours_needed())
        files: Manifest = {
            f"{folders[serial]}/{name}": identity
            for serial in folders
            for name, identity in history.saves[serial].files.items()
        }
        for end_folder in (Path(each.end_folder) for each in history.ended_calls.values()):
            names = (f"{end_folder.name}/{name}" for name in list_files(end_folder))
            files |= take_manifest(journal.folder, names)
        on_disk = set(filter(os.path.exists, (each.location for each in history.saves.values())))
        past = [*compacted(read_records(journal.path), on_disk)]
        past.append(LaunchEnded(outcome, time_s=time.time()))
        return LinkRecord(
            token=secrets.token_hex(8),
            run=journal.folder.name,
            step=save.step,
            serial=save.serial,
            working_folder=str(Path.cwd()),
            output_folder=str(folder),
            folders=folders,
            files=files,
            beside=[str(each.relative_to(folder)) for each in find_checkpoints(folder)],
            past=links.carried(past, folders),
        )

    def _write(self, path: Path, record: LinkRecord) -> None:
        """The journal hears of it first, and the record comes last, so a kill may come anywhere."""
        mover = self._manager.mover
        files = record.files | take_manifest(self._journal.folder, [RECORD_NAME])
        linked = Linked(str(path), record.token, record.folders, files)
        self._journal.append(linked, durable=True)
        draft, deadline_s = path / LINK_DRAFT_NAME, time.monotonic() + _MOST_COPYING_S
        try:
            path.mkdir()
            for name in files:
                if not _hard_link(source := mover.original_of(linked, name), path / name):
                    _copy(source, draft, deadline_s)
                    mover.complete_draft(name)
        except OSError:
            mover.remove_link()
            raise
        _make_oldest(path)
