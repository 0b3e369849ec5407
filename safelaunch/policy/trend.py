"""Whether headroom is shrinking from step to step, and how fast.

A leak lowers the low point of one stretch of steps after another. A jump lowers it once, and a
plateau or a sawtooth not at all, once a stretch is as long as a tooth. So stretches of every
length are followed, at four numbers a length.
"""

from collections import deque
from dataclasses import dataclass
from itertools import pairwise
from statistics import median

from safelaunch.sizes import MIB

_NOISE_BYTES = MIB  # the kernel's counters lag by about this much
_STRETCHES_COMPARED = 4


@dataclass(frozen=True)
class Growth:
    bytes_per_step: float
    burst_bytes: float  # the most that one step has tended to take at once


@dataclass(frozen=True)
class _Stretch:
    last_step: int
    low_bytes: int
    burst_bytes: float


def _growth_over(stretches: deque[_Stretch]) -> Growth | None:
    pairs = list(pairwise(stretches))
    losses = [before.low_bytes - after.low_bytes for before, after in pairs]
    if len(stretches) < _STRETCHES_COMPARED or min(losses) < _NOISE_BYTES:
        return None
    steps = (after.last_step - before.last_step for before, after in pairs)
    rate = median(loss / count for loss, count in zip(losses, steps, strict=True))
    return Growth(rate, min(median(losses), median(after.burst_bytes for _, after in pairs)))


class Trend:
    def __init__(self) -> None:
        self._scales: list[deque[_Stretch]] = []  # each one's stretches are twice as long
        self._count = 0

    def add(self, step: int, low_bytes: int) -> None:
        """The least headroom since the last call, which was at an earlier step."""
        burst_bytes = 0.0
        if self._scales:
            last = self._scales[0][-1]
            burst_bytes = (last.low_bytes - low_bytes) / (step - last.last_step)
        stretch = _Stretch(step, low_bytes, burst_bytes)
        self._count += 1
        for level in range((self._count & -self._count).bit_length()):
            if level == len(self._scales):
                self._scales.append(deque(maxlen=_STRETCHES_COMPARED))
            if level:
                *_, first, second = self._scales[level - 1]
                low_bytes = min(first.low_bytes, second.low_bytes)
                stretch = _Stretch(step, low_bytes, max(first.burst_bytes, second.burst_bytes))
            self._scales[level].append(stretch)

    def growth(self, over_steps: int = 0) -> Growth | None:
        """The fastest steady growth that has lasted for at least so many steps."""
        lasting = (
            each for each in self._scales if each[-1].last_step - each[0].last_step >= over_steps
        )
        found = list(filter(None, map(_growth_over, lasting)))
        if not found:
            return None
        return Growth(
            max(each.bytes_per_step for each in found), max(each.burst_bytes for each in found)
        )
