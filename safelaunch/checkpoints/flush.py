"""Sees to it that saves reach the disk, so that a resume on another machine need not read them."""

import os
import signal
import threading
import time
from collections.abc import Sequence
from pathlib import Path

from safelaunch.host.processes import boot_id
from safelaunch.journal.file import Journal
from safelaunch.journal.policy.records import Flushed, Saved
from safelaunch.protocol.debug import log_swallowed, suppress

FLUSHING = "flushing checkpoints to the disk"
# Linux writes a page out by itself after 30 s, and then a flush takes nothing from the training.
_WRITTEN_BACK_AFTER_S = 35
_MOST_WAIT_AT_THE_END_S = 30
_POLL_S = 0.05
_IMPATIENT_SIGNALS = {signal.SIGINT, signal.SIGTERM}


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class _Flush(threading.Thread):
    def __init__(self, save: Saved, copies: Sequence[Path]) -> None:
        super().__init__(daemon=True)
        self.save = save
        self.has_succeeded = False
        self._copies = copies

    def run(self) -> None:
        with suppress(OSError):
            self.has_succeeded = True in list(map(self._flush_copy, self._copies))

    def _flush_copy(self, copy: Path) -> bool:
        """False if it lacks a file, and so is not what a resume would use."""
        paths = [copy / name for name in self.save.files]
        try:
            for path in paths:
                _flush(path)
        except (FileNotFoundError, NotADirectoryError):
            log_swallowed()
            return False
        for folder in {copy.parent, *(path.parent for path in paths)}:
            with suppress(OSError):  # not every folder can be, and a lost name shows at once
                _flush(folder)
        return True


class Flusher:
    """One save at a time, in a thread. On several nodes each flushes what it holds of them."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._history = journal.history
        self._boot_id = boot_id()
        self._tried: set[int] = set()
        self._current: _Flush | None = None

    def _is_due(self, save: Saved, least_age_s: float) -> bool:
        is_new = save.serial not in self._tried and save.serial not in self._history.flushed
        if not (is_new and save.sealed and save.is_usable and save.boot_id == self._boot_id):
            return False
        # The ranks have flushed a safety checkpoint, but for what they added afterwards.
        return save.is_safety or time.time() >= save.time_s + least_age_s

    def tick(self, least_age_s: float = _WRITTEN_BACK_AFTER_S) -> None:
        history = self._history
        if current := self._current:
            if current.is_alive():
                return
            self._current, save = None, current.save
            if history.saves.get(save.serial) != save:  # it was renamed meanwhile
                self._tried.discard(save.serial)
            elif current.has_succeeded:
                self._journal.append(Flushed(save.serial))
        for save in reversed(history.saves.values()):
            if self._is_due(save, least_age_s):
                self._tried.add(save.serial)
                is_there = save.serial not in history.displaced
                copies = filter(None, [history.backups.get(save.serial), save.path * is_there])
                self._current = _Flush(save, list(map(Path, copies)))
                self._current.start()
                return

    def finish(self) -> None:
        """Before a launch ends that another may continue. A further signal ends the wait."""
        deadline_s, earlier = time.monotonic() + _MOST_WAIT_AT_THE_END_S, signal.sigpending()
        self.tick(least_age_s=0)
        while self._current and time.monotonic() < deadline_s:
            if (signal.sigpending() - earlier) & _IMPATIENT_SIGNALS:
                return
            self._current.join(_POLL_S)
            self.tick(least_age_s=0)
