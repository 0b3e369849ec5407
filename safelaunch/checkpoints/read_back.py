"""Reads, before a resume, the checkpoints that may not have reached the disk.

A machine that goes down can leave zeros in a file of the right size. Each file's verdict goes in
the journal, where the manager finds it, and where a reading that was stopped is taken up again.
"""

import time
from collections.abc import Callable, Collection
from pathlib import Path

from safelaunch.checkpoints.layouts.files import file_problem
from safelaunch.checkpoints.layouts.verify import needed_files
from safelaunch.checkpoints.manager import CheckpointManager, flaw, shown_save
from safelaunch.checkpoints.manifest import take_manifest, version_of
from safelaunch.host.processes import boot_id
from safelaunch.journal.file import Journal
from safelaunch.journal.policy.records import FileReadBack, Saved
from safelaunch.sizes import format_size

_FIRST_REPORT_AFTER_S = 5
_MOST_BETWEEN_REPORTS_S = 60

Marks = Collection[tuple[int, ...]]


class ReadingStopped(BaseException):
    """No `Exception`, which a file's parser would take for damage."""

    def __init__(self, stop_signal: int) -> None:
        self.stop_signal = stop_signal


class _Progress:
    def __init__(self, total_bytes: int, say: Callable[[str], None]) -> None:
        self._total_bytes = total_bytes
        self._say = say
        self._read_bytes = 0
        self._began_s = time.monotonic()
        self._report_after_s: float = _FIRST_REPORT_AFTER_S

    def advance(self, size_bytes: int) -> None:
        self._read_bytes += size_bytes
        taken_s = time.monotonic() - self._began_s
        if taken_s >= self._report_after_s and self._read_bytes < self._total_bytes:
            self._report_after_s = taken_s + min(taken_s, _MOST_BETWEEN_REPORTS_S)
            left_s = taken_s * (self._total_bytes / self._read_bytes - 1)
            left = f"{left_s / 60:.0f} min" if left_s >= 120 else f"{left_s:.0f} s"
            read, total = format_size(self._read_bytes), format_size(self._total_bytes)
            self._say(f"read {read} of {total}; about {left} to go")


class ReadBack:
    def __init__(
        self,
        journal: Journal,
        manager: CheckpointManager,
        wait_for_stop: Callable[[float], int | None],
        say: Callable[[str], None],
    ) -> None:
        self._journal = journal
        self._history = journal.history
        self._manager = manager
        self._wait_for_stop = wait_for_stop
        self._say = say

    def stop_if_asked(self) -> None:
        if stop_signal := self._wait_for_stop(0):
            raise ReadingStopped(stop_signal)

    def in_doubt(self) -> list[Saved]:
        """Those that another boot may have taken down with it, as far as this node wrote them."""
        history, this_boot = self._history, boot_id()
        unflushed = (x for x in history.saves.values() if x.serial not in history.flushed)
        return [save for save in unflushed if save.is_usable and save.boot_id != this_boot]

    def run(self, doubted_elsewhere: Marks = ()) -> None:
        """Of a shared disk, only node 0 reads."""
        history = self._history
        doubted = {save.serial for save in self.in_doubt()}
        doubted.update(x.serial for x in history.saves.values() if x.mark in doubted_elsewhere)
        if history.passive_reason or not doubted:
            return

        def is_good(save: Saved) -> bool:
            if save.serial in doubted and history.keeps(save.path) and not history.is_torn(save):
                for copy in self._manager.copies_of(save):
                    if self._read(save, copy):
                        break
            return self._manager.good_copy(save) is not None

        for call in history.calls_with_saves():
            any(map(is_good, history.candidates(call)))
        for ended in list(history.ended_calls.values()):
            all(is_good(history.saves[each]) for each in (ended.save, ended.best_save) if each)

    def _read(self, save: Saved, copy: Path) -> bool:
        """Whether the copy is good. It reads no further than it must to tell."""
        present = take_manifest(copy, save.files)
        changed = [name for name in present if present[name] != save.files[name]]
        if not changed and (len(present) < len(save.files) or flaw(save, copy)):
            return False
        pieces = {file.name: file.pieces for file in needed_files(copy)}
        # Files that have changed are damaged, or else someone has saved there.
        names = changed or [name for name in present if name in pieces or name not in save.added]
        unread = [name for name in names if not self._manager.reading_of(save, copy, name)]
        progress = _Progress(total_bytes := sum(present[name][0] for name in unread), self._say)

        def on_read(size_bytes: int) -> None:
            self.stop_if_asked()
            progress.advance(size_bytes)

        has_said = False
        for name in names:
            if not (reading := self._manager.reading_of(save, copy, name)):
                if not has_said:
                    has_said = True
                    self._say(
                        f"reading {format_size(total_bytes)} of {shown_save(save, str(copy))}: "
                        "the machine that saved it may have gone down before it reached the disk"
                    )
                path, version = copy / name, version_of(copy / name)
                problem = file_problem(path, True, on_read, pieces.get(name, ()))
                # What was no torch file when it was saved is none now either.
                is_news = problem and (changed or problem != file_problem(path))
                reading = FileReadBack(save.serial, name, version, problem if is_news else None)
                self._journal.append(reading)
            if bool(reading.problem) != bool(changed):
                return False
        return not changed
