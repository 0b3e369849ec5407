"""When to act on memory: as late as is safe, so that a job which would fit is left alone.

A leak lowers the low point of one stretch of steps after another. A jump lowers it once, and a
plateau or a sawtooth not at all, once a stretch is as long as a tooth. So stretches of every
length are followed, at four numbers a length.
"""

from collections import deque
from itertools import pairwise
from statistics import median

from msgspec import Struct

from safelaunch.remedies.row import WORTH_AN_ATTEMPT_BYTES
from safelaunch.sizes import GIB, MIB

_NOISE_BYTES = MIB  # the kernel's counters lag by about this much
_STRETCHES_COMPARED = 4

# We end an attempt inside this band below a kernel limit: at its far edge if memory is rising fast.
_LEAST_MARGIN_SHARE = 0.01  # page tables and the like count against the limit too
_MOST_MARGIN_SHARE = 0.02
_REACTION_S = 0.02
_ASSUMED_RISE_BYTES_PER_S = 4 * GIB  # a few ranks, each faulting pages in as fast as it can
_MOVING_BYTES_PER_S = 50 * MIB
_SLOWEST_SAMPLE_S = 0.25
_FASTEST_SAMPLE_S = 0.002
_FASTEST_SAMPLE_AT_REST_S = 0.02

_STEPS_TO_REACH_A_SAVE = 1.5  # the step under way, and some to spare
_NOTICING_S = 0.05
_SPIKE_SAFETY = 1.2
_RELIEF_AHEAD_STEPS = 8
_SLOW_DISK_BYTES_PER_S = 100 * MIB

_THRASH_BELOW_SHARE = 0.1
_THRASH_TURNOVERS = 20  # the same few pages, read again and again
_THRASH_AFTER_S = 10
_THRASH_AFTER_S_WITH_NO_HISTORY = 120


class Growth(Struct, frozen=True):
    bytes_per_step: float
    burst_bytes: float  # the most that one step has tended to take at once


class _Stretch(Struct, frozen=True):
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


class Outlook(Struct, frozen=True):
    limit_bytes: int
    low_bytes: int  # headroom at the last step's peak
    rest_bytes: int  # headroom between steps
    first_rest_bytes: int  # the same when training began, which is what a restart gives back
    growth: Growth
    step_s: float
    steps_left: int | None
    measured_spike_bytes: int  # at earlier saves and evaluations
    save_spike_bytes: int  # measured, or else a guess
    save_s: float
    steps_to_next_chance: int = 0  # for a script that can stop only at its own saves


def margin_bytes(limit_bytes: int, rise_bytes_per_s: float) -> float:
    least = limit_bytes * _LEAST_MARGIN_SHARE + max(0, rise_bytes_per_s) * _REACTION_S
    return min(least, limit_bytes * _MOST_MARGIN_SHARE)


def sample_every_s(headroom_bytes: int, limit_bytes: int, rise_bytes_per_s: float) -> float:
    room_bytes = headroom_bytes - limit_bytes * _MOST_MARGIN_SHARE
    safe_s = room_bytes / max(_ASSUMED_RISE_BYTES_PER_S, 4 * rise_bytes_per_s)
    is_moving = rise_bytes_per_s > _MOVING_BYTES_PER_S
    fastest_s = _FASTEST_SAMPLE_S if is_moving else _FASTEST_SAMPLE_AT_REST_S
    return min(_SLOWEST_SAMPLE_S, max(fastest_s, safe_s))


def guess_save_s(state_bytes: int) -> float:
    return state_bytes / _SLOW_DISK_BYTES_PER_S


def headroom_under_spike_bytes(before_bytes: int, at_start_bytes: int, now_bytes: int) -> int:
    """The level that a save's or an evaluation's spike stands on.

    The sample before it is from somewhere in the step, so the one at its start counts. That one
    may come late and hold part of the spike, which shows when the earlier level comes back.
    """
    return max(at_start_bytes, min(before_bytes, now_bytes))


def has_room_for(spike_bytes: int, headroom_bytes: int, limit_bytes: int) -> bool:
    return headroom_bytes >= spike_bytes * _SPIKE_SAFETY + limit_bytes * _MOST_MARGIN_SHARE


def spare_bytes(spike_bytes: int, headroom_bytes: int, limit_bytes: int) -> int:
    """What may be taken for good, and still leave room for a save if there is any now."""
    for_save_bytes = spike_bytes * _SPIKE_SAFETY if headroom_bytes > spike_bytes else 0
    return int(headroom_bytes - for_save_bytes - limit_bytes * _MOST_MARGIN_SHARE)


def _room_bytes(outlook: Outlook, spike_bytes: int) -> float:
    """How much more may leak before a step, or a spike of this size, meets the limit."""
    margin = outlook.limit_bytes * _MOST_MARGIN_SHARE
    safety = margin + spike_bytes * (_SPIKE_SAFETY - 1)
    # A job that never had that much to spare would be restarted over and over.
    safety = min(safety, max(0, outlook.first_rest_bytes - spike_bytes) / 2)
    return min(outlook.low_bytes - margin, outlook.rest_bytes - spike_bytes - safety)


def _lead_bytes(outlook: Outlook, more_steps: int = 0) -> float:
    growth = outlook.growth
    per_s = growth.bytes_per_step / max(outlook.step_s, 1e-3)
    steps = _STEPS_TO_REACH_A_SAVE + outlook.steps_to_next_chance * _SPIKE_SAFETY + more_steps
    # Most leaks pause while the ranks save, but a neighbour's or a thread's does not.
    during_save = min(per_s * outlook.save_s, outlook.limit_bytes * _MOST_MARGIN_SHARE)
    ahead = max(growth.bytes_per_step * steps, growth.burst_bytes * _STEPS_TO_REACH_A_SAVE)
    return ahead + per_s * _NOTICING_S + during_save


def must_save(outlook: Outlook, more_steps: int = 0) -> bool:
    """Whether this is the last safe moment, or will be within `more_steps`."""
    if outlook.first_rest_bytes - outlook.rest_bytes < WORTH_AN_ATTEMPT_BYTES:
        return False
    if outlook.steps_left is not None:
        to_come_bytes = outlook.growth.bytes_per_step * outlook.steps_left
        if to_come_bytes < _room_bytes(outlook, outlook.measured_spike_bytes):
            return False
    spike_bytes = max(outlook.save_spike_bytes, outlook.measured_spike_bytes)
    if outlook.rest_bytes < spike_bytes:  # too late to be safe, so wait until nothing is at stake
        spike_bytes = 0
    return _room_bytes(outlook, spike_bytes) < _lead_bytes(outlook, more_steps)


def wants_relief(outlook: Outlook) -> bool:
    return must_save(outlook, _RELIEF_AHEAD_STEPS + outlook.steps_to_next_chance)


def is_near(headroom_bytes: int, limit_bytes: int) -> bool:
    return headroom_bytes < limit_bytes * _THRASH_BELOW_SHARE


def is_thrashing(
    headroom_bytes: int, refaulted_bytes: int, silence_s: float, usual_gap_s: float | None
) -> bool:
    """`refaulted_bytes` were evicted and read again during the silence, near the limit."""
    after_s = _THRASH_AFTER_S_WITH_NO_HISTORY
    if usual_gap_s is not None:
        after_s = int(max(_THRASH_AFTER_S, 10 * usual_gap_s))
    return refaulted_bytes > _THRASH_TURNOVERS * max(headroom_bytes, MIB) and silence_s > after_s
