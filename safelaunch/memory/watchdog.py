"""Follows the job's headroom from step to step, and says when to relieve, save or end it."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median

from safelaunch.causes import Sign
from safelaunch.memory import gauge
from safelaunch.memory.cgroups.reading import Cgroup
from safelaunch.memory.gauge import Reading
from safelaunch.memory.policy import watchdog
from safelaunch.memory.policy.watchdog import Outlook, Trend
from safelaunch.protocol import Phase
from safelaunch.protocol.emergency import CanSave
from safelaunch.ranks.registry import ProgressClock
from safelaunch.ranks.server import Rank

_SPIKE_SAMPLE_S = 0.02
_SAMPLE_OUTSIDE_TRAINING_S = 0.05
_RISE_REMEMBERED_S = 0.2
_THRASH_WATCHED_AFTER_S = 1
_STEPS_TIMED = 5  # one alone seems to take no time if it is over before a spike's end is seen


@dataclass
class Spikes:
    """What saves and evaluations have taken. It lasts through a launch's attempts."""

    save_bytes: int | None = None
    evaluation_bytes: int = 0
    save_s: float | None = None
    safety_save_s: float | None = None  # for which the ranks stood still


@dataclass
class _Spike:
    """A save or an evaluation that is under way."""

    phase: str
    before: Reading
    start: Reading
    low_bytes: int


class Watchdog:
    def __init__(
        self, spikes: Spikes, progress_clock: ProgressClock, group: Cgroup | None, first: Reading
    ) -> None:
        self.spikes = spikes
        self.growth_bytes_per_step = 0.0
        self._progress_clock = progress_clock
        self._group = group
        self._trend = Trend()
        self._now = first
        self._rises: deque[tuple[float, float]] = deque()  # recent ones, with their times
        self._is_training = False
        self._boundaries = 0
        self._step_began_s = first.time_s
        self._step_times_s: deque[float] = deque(maxlen=_STEPS_TIMED)
        self._lows = [first.headroom_bytes] * 2  # of the last step, and of this one
        self._rest_bytes = first.headroom_bytes
        self._best_rest_bytes = 0
        self._spike: _Spike | None = None
        self._refaulted_before: int | None = None
        self._relieved: tuple[int, int] | None = None  # at which boundary, and with what headroom

    def observe(self, reading: Reading, ranks: Sequence[Rank]) -> None:
        before, self._now = self._now, reading
        fall_bytes = before.headroom_bytes - reading.headroom_bytes
        self._rises.append((reading.time_s, fall_bytes / max(reading.time_s - before.time_s, 1e-3)))
        while self._rises[0][0] < reading.time_s - _RISE_REMEMBERED_S:
            self._rises.popleft()
        phases = {rank.phase for rank in ranks}
        self._follow_spike(
            next((each for each in (Phase.SAVE, Phase.EVALUATE) if each in phases), None), before
        )
        self._is_training = bool(phases) and phases <= {Phase.TRAIN, Phase.EVALUATE}
        if phases == {Phase.TRAIN} and reading.is_fresh:
            self._follow_steps(max(rank.boundaries for rank in ranks))

    def _follow_spike(self, phase: str | None, before: Reading) -> None:
        now = self._now
        if (ended := self._spike) and ended.phase != phase:
            self._measure(ended)
            if ended.phase == Phase.SAVE:
                self.spikes.save_s = now.time_s - ended.start.time_s
            self._step_began_s += now.time_s - ended.start.time_s
            self._spike = None
        if phase is None:
            return
        self._spike = spike = self._spike or _Spike(phase, before, now, now.headroom_bytes)
        spike.low_bytes = min(spike.low_bytes, now.headroom_bytes)
        self._measure(spike)

    def _measure(self, spike: _Spike) -> None:
        base_bytes = watchdog.headroom_under_spike_bytes(
            spike.before.headroom_bytes, spike.start.headroom_bytes, self._now.headroom_bytes
        )
        size_bytes, spikes = base_bytes - spike.low_bytes, self.spikes
        if spike.phase == Phase.SAVE:
            spikes.save_bytes = max(spikes.save_bytes or 0, size_bytes)
        else:
            spikes.evaluation_bytes = max(spikes.evaluation_bytes, size_bytes)

    def _follow_steps(self, boundaries: int) -> None:
        now = self._now
        if boundaries < self._boundaries:  # another process, of a shell script's
            self._trend, self._boundaries = Trend(), 0
        self._lows[1] = min(self._lows[1], now.headroom_bytes)
        if boundaries > self._boundaries:
            self._trend.add(boundaries, self._lows[1])
            steps = boundaries - self._boundaries
            self._step_times_s.append((now.time_s - self._step_began_s) / steps)
            self._boundaries, self._step_began_s = boundaries, now.time_s
            self._lows = [self._lows[1], now.headroom_bytes]
            self._rest_bytes = now.headroom_bytes
            self._best_rest_bytes = max(self._best_rest_bytes, now.headroom_bytes)

    @property
    def _rise_bytes_per_s(self) -> float:
        return max((rise for _, rise in self._rises), default=0)

    def sample_every_s(self) -> float:
        now = self._now
        every_s = watchdog.sample_every_s(
            now.headroom_bytes, now.limit.bytes, self._rise_bytes_per_s
        )
        is_brief_spike = self._spike and now.time_s - self._spike.start.time_s < 1
        if not self._is_training:  # a start or an end should be noticed at once
            every_s = min(every_s, _SAMPLE_OUTSIDE_TRAINING_S)
        return min(every_s, _SPIKE_SAMPLE_S) if is_brief_spike else every_s

    def save_s(self, can_save: CanSave | None) -> float:
        """How long a save takes: measured, or else a cautious guess."""
        if self.spikes.save_s is not None:
            return self.spikes.save_s
        return watchdog.guess_save_s(can_save.state_bytes) if can_save else 0.0

    def _save_spike_bytes(self, can_save: CanSave | None, engine_spike_bytes: int) -> int:
        guess_bytes = engine_spike_bytes or (can_save.weights_bytes if can_save else 0)
        return guess_bytes if self.spikes.save_bytes is None else self.spikes.save_bytes

    def has_room_to_save(self, can_save: CanSave, engine_spike_bytes: int) -> bool:
        spike_bytes, now = self._save_spike_bytes(can_save, engine_spike_bytes), self._now
        return watchdog.has_room_for(spike_bytes, now.headroom_bytes, now.limit.bytes)

    def spare_bytes(self, can_save: CanSave | None, engine_spike_bytes: int) -> int:
        spike_bytes = self._save_spike_bytes(can_save, engine_spike_bytes)
        return watchdog.spare_bytes(spike_bytes, min(self._lows), self._now.limit.bytes)

    def outlook(
        self,
        can_save: CanSave | None,
        step: int,
        engine_spike_bytes: int,
        steps_to_next_chance: int = 0,
    ) -> Outlook | None:
        """None unless headroom is shrinking steadily."""
        if (growth := self._trend.growth(steps_to_next_chance // 3)) is None:
            return None
        self.growth_bytes_per_step = growth.bytes_per_step
        spikes, last_step = self.spikes, can_save.last_step if can_save else None
        return Outlook(
            limit_bytes=self._now.limit.bytes,
            low_bytes=min(self._lows),
            rest_bytes=self._rest_bytes,
            first_rest_bytes=self._best_rest_bytes,
            growth=growth,
            step_s=median(self._step_times_s),
            steps_left=None if last_step is None else last_step - step,
            measured_spike_bytes=max(spikes.save_bytes or 0, spikes.evaluation_bytes),
            save_spike_bytes=self._save_spike_bytes(can_save, engine_spike_bytes),
            save_s=self.save_s(can_save),
            steps_to_next_chance=steps_to_next_chance,
        )

    def takes_relief(self, outlook: Outlook) -> bool:
        """Whether to ask for it now. It is asked for again only once it has helped."""
        if self._relieved:
            boundary, low_bytes = self._relieved
            if self._boundaries > boundary and outlook.low_bytes > low_bytes:
                self._relieved = None
            return False
        if watchdog.wants_relief(outlook):
            self._relieved = (self._boundaries, outlook.low_bytes)
        return self._relieved is not None

    def _has_no_time(self) -> bool:
        now = self._now
        return now.kernel_headroom_bytes < watchdog.margin_bytes(
            now.limit.bytes, self._rise_bytes_per_s
        )

    def sign_of_end(self, may_stop_early: Callable[[], bool]) -> str | None:
        """Why the attempt must end at once, if it must."""
        if self._has_no_time() and may_stop_early():
            return Sign.NO_TIME_TO_SAVE
        now, progress_clock = self._now, self._progress_clock
        if progress_clock.silence_s < _THRASH_WATCHED_AFTER_S or not watchdog.is_near(
            now.kernel_headroom_bytes, now.limit.bytes
        ):
            self._refaulted_before = None
            return None
        refaulted_bytes = gauge.refaulted_bytes(self._group)
        if self._refaulted_before is None:
            self._refaulted_before = refaulted_bytes
        refaulted_bytes -= self._refaulted_before
        is_thrashing = watchdog.is_thrashing(
            now.kernel_headroom_bytes,
            refaulted_bytes,
            progress_clock.silence_s,
            progress_clock.usual_gap_s,
        )
        return Sign.THRASHING if is_thrashing else None
