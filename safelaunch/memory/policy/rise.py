"""When memory has risen steadily, when to look at what grows, and when to call it a leak.

A rise is one of the floor: for each step, the least that has been in use from then on. A spike or a
jump is none, and each fall of a sawtooth ends the one before it.
"""

import math
from bisect import bisect_left
from itertools import pairwise
from operator import attrgetter

from msgspec import Struct

from safelaunch.sizes import MIB

_MOST_MARKS = 256
_FIRST_GRAIN_BYTES = 2 * MIB  # the kernel's counters lag by about half of this
_UNCONFIRMED_SHARE = 1 / 8  # of a rise's latest steps, whose readings may all be from a step's peak
_LEAST_SHARE_IN_PEAKS = 0.75  # noise after a jump can raise the floor, and not the peaks
_PARTS = 4  # of a rise's steps, each of which has between half and twice its share of the growth

_LEAST_BYTES = 32 * MIB  # between two looks: less is lost in a step's own allocations
_LOOKED_AT_FROM_SHARE_OF_ROOM = 1 / 64
_LOOKED_AT_FROM_SHARE_OF_USE = 1 / 16

# A tooth's first rise cannot be told from a leak, so a short rise must have taken more of the room:
# half of it after 36 steps, a quarter after 144, a tenth after 900.
_CLEAR_SHARE_AFTER_ONE_STEP = 3
_FEWEST_STEPS = 16
_NOTABLE_STEPS = 32
_NOTABLE_BYTES = 256 * MIB
_NOTABLE_SHARE_OF_USE = 0.25


class _Mark(Struct, frozen=True):
    step: int
    floor_bytes: int
    peak_bytes: int  # the most that had been in use by then


class Rise(Struct, frozen=True):
    first_step: int
    last_step: int
    size_bytes: int

    @property
    def steps(self) -> int:
        return self.last_step - self.first_step

    @property
    def bytes_per_step(self) -> float:
        return self.size_bytes / self.steps


class Floor:
    def __init__(self) -> None:
        self.peak_bytes = 0
        self._marks: list[_Mark] = []  # each at the last step with so low a reading
        self._grain_bytes = _FIRST_GRAIN_BYTES
        self._steps_apart = 1  # of the last two calls

    def add(self, step: int, low_bytes: int, high_bytes: int) -> None:
        """The least and the most in use since the last call, which was at an earlier step."""
        marks = self._marks
        self.peak_bytes = max(high_bytes, self.peak_bytes) if marks else high_bytes
        self._steps_apart = step - marks[-1].step if marks else 1
        while marks and marks[-1].floor_bytes >= low_bytes:
            marks.pop()
        if marks and low_bytes < marks[-1].floor_bytes + self._grain_bytes:
            low_bytes = marks.pop().floor_bytes
        marks.append(_Mark(step, low_bytes, self.peak_bytes))
        if len(marks) > _MOST_MARKS:
            del marks[1::2]
            self._grain_bytes *= 2

    def _at(self, step: float) -> int:
        return self._marks[bisect_left(self._marks, step, key=attrgetter("step"))].floor_bytes

    def has_ended(self, rise: Rise) -> bool:
        """Whether half of it has been given back, or the floor has been level for as long."""
        if self._at(rise.last_step) - self._at(rise.first_step) < rise.size_bytes / 2:
            return True
        step = self._marks[-1].step
        if step < rise.last_step + rise.steps:
            return False
        return self._at(step) - self._at(step - rise.steps) < rise.size_bytes / 8

    def rise(self) -> Rise | None:
        """The longest that goes on until now, and has taken the job above its earlier peaks."""
        for first in self._marks[:-_PARTS]:
            steps = self._marks[-1].step - first.step
            if (unconfirmed := int(steps * _UNCONFIRMED_SHARE)) >= self._steps_apart:
                steps -= unconfirmed
            floors = [self._at(first.step + steps * part / _PARTS) for part in range(_PARTS + 1)]
            size_bytes = floors[-1] - floors[0]
            above_peak_bytes = self.peak_bytes - first.peak_bytes
            if min(size_bytes, above_peak_bytes) < _LEAST_BYTES:
                return None
            shares = ((after - before) * _PARTS / size_bytes for before, after in pairwise(floors))
            is_even = all(0.5 <= share <= 2 for share in shares)
            if is_even and above_peak_bytes >= size_bytes * _LEAST_SHARE_IN_PEAKS:
                return Rise(first.step, first.step + steps, size_bytes)
        return None


def is_worth_a_look(rise: Rise, headroom_bytes: int, used_bytes: int) -> bool:
    return rise.size_bytes >= min(
        headroom_bytes * _LOOKED_AT_FROM_SHARE_OF_ROOM, used_bytes * _LOOKED_AT_FROM_SHARE_OF_USE
    )


def growth_until_next_look_bytes(rise: Rise, headroom_bytes: int) -> float:
    """Ever more, until the limit nears."""
    return max(_LEAST_BYTES, min(rise.size_bytes, headroom_bytes) / 3)


def share_of_room(rise: Rise, headroom_bytes: int) -> float:
    return rise.size_bytes / (rise.size_bytes + max(0, headroom_bytes))


def step_of_running_out(rise: Rise, step: int, headroom_bytes: int) -> int:
    return step + math.ceil(max(0, headroom_bytes) / rise.bytes_per_step)


def is_clear(rise: Rise, headroom_bytes: int) -> bool:
    evidence = share_of_room(rise, headroom_bytes) * math.sqrt(rise.steps)
    return rise.steps >= _FEWEST_STEPS and evidence >= _CLEAR_SHARE_AFTER_ONE_STEP


def is_notable(rise: Rise, used_bytes: int) -> bool:
    """Whether one that has lasted until training ended is worth a word, though it did no harm."""
    least_bytes = max(_NOTABLE_BYTES, used_bytes * _NOTABLE_SHARE_OF_USE)
    return rise.steps >= _NOTABLE_STEPS and rise.size_bytes >= least_bytes
