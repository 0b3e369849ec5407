"""A small shared file on which the ranks publish their steps and read the step to save at.

Asking each rank to "save at your next step" gives different steps whenever one is a moment ahead.
So a rank counts its step and reads the target under one lock, and the supervisor sets the target
under that lock. It also spares the supervisor a message for every step.
"""

import fcntl
import mmap
import os

from safelaunch.protocol.debug import log_swallowed
from safelaunch.protocol.locks import StillHeldError, lock_within

STEP_STATE_NAME = "board"
SLOTS = 512
_WORDS_PER_SLOT = 8
_SIZE_BYTES = (SLOTS + 1) * _WORDS_PER_SLOT * 8
_LONGEST_HOLD_S = 600  # longer than the nodes may take to agree on a target


class _Word:
    def __init__(self, index: int) -> None:
        self._index = index

    def __get__(self, owner: "Slot | SharedStepState", _: type) -> int:
        return owner.words[self._index]

    def __set__(self, owner: "Slot | SharedStepState", value: int) -> None:
        owner.words[self._index] = value


class Slot:
    """One process's part."""

    # Written by the process:
    steps_plus_one = _Word(0)  # 0 until it has a step number
    boundaries = _Word(1)  # places at which it could have saved, counted from its start
    beats = _Word(2)  # any sign of progress
    deferred_signal = _Word(3)
    own_handlers = _Word(4)  # a bit for each signal that the script handles itself
    # Written by the supervisor:
    defers_signals = _Word(5)

    def __init__(self, words: "memoryview[int]") -> None:
        self.words = words

    def clear(self) -> None:
        for index in range(_WORDS_PER_SLOT):
            self.words[index] = 0


class SharedStepState:
    target = _Word(0)  # the boundary at which every rank stops; 0 for none
    reliefs = _Word(1)  # how often the ranks have been asked to give memory back
    safety_target = _Word(2)  # the boundary at which every rank may save and go on
    looks = _Word(3)  # how often ranks and loader workers have been asked what grows in them
    oldest_look = _Word(4)  # with which the next may be compared
    look_bytes = _Word(5)  # that each process may take for it
    wants_sweep = _Word(6)  # of all Python objects

    def __init__(self, path: str, *, create: bool = False) -> None:
        self._descriptor = os.open(path, os.O_RDWR | (os.O_CREAT | os.O_TRUNC) * create, 0o600)
        if create:  # writing to a hole on a full disk would be a SIGBUS
            os.posix_fallocate(self._descriptor, 0, _SIZE_BYTES)
            lock_within(self._descriptor, 0, fcntl.lockf)  # some file systems have no locks
            fcntl.lockf(self._descriptor, fcntl.LOCK_UN)
        self.words = memoryview(mmap.mmap(self._descriptor, _SIZE_BYTES)).cast("q")
        self._patience_s: float = _LONGEST_HOLD_S

    def slot(self, index: int) -> Slot:
        start = (index + 1) * _WORDS_PER_SLOT
        return Slot(self.words[start : start + _WORDS_PER_SLOT])

    def pass_boundary(self, slot: Slot) -> bool:
        """For a rank. Whether this is the boundary to stop at."""
        try:
            # A POSIX lock, which a forked loader worker does not inherit.
            lock_within(self._descriptor, self._patience_s, fcntl.lockf)
            self._patience_s = _LONGEST_HOLD_S
        except StillHeldError:  # at worst this rank misses a target, and that save does not happen
            log_swallowed()
            self._patience_s = 0
        try:
            slot.boundaries += 1
            return slot.boundaries == self.target
        finally:
            fcntl.lockf(self._descriptor, fcntl.LOCK_UN)

    def hold(self) -> bool:
        """For the supervisor: keep the ranks from passing a boundary. False if one is passing."""
        try:
            fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            log_swallowed()
            return False
        return True

    def release(self, target: int) -> None:
        self.target = target
        fcntl.lockf(self._descriptor, fcntl.LOCK_UN)

    def close(self) -> None:
        os.close(self._descriptor)
