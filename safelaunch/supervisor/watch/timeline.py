"""Keeps an attempt's peaks, and journals its memory over time."""

import time
from collections.abc import Sequence

from msgspec.structs import replace

from safelaunch.host import processes
from safelaunch.journal import Journal
from safelaunch.policy.records import Sampled
from safelaunch.protocol import Phase
from safelaunch.supervisor.server import Rank
from safelaunch.supervisor.watch.gauge import Reading

_SHORTEST_STRETCH_S = 0.5
_LONGEST_STRETCH_S = 60
_STRETCHES = 200  # in the time since the attempt began
_MOST_TELLING_FIRST = (Phase.SAVE, Phase.EVALUATE, Phase.RESUME, Phase.LOAD)


class Timeline:
    def __init__(self, journal: Journal, began_s: float) -> None:
        self.peak_bytes_by_phase: dict[str, int] = {}
        self._journal = journal
        self._began_s = self._stretch_began_s = began_s
        self._highest: Sampled | None = None

    def observe(self, reading: Reading, ranks: Sequence[Rank]) -> None:
        phases = {rank.phase for rank in ranks}
        for phase in phases:
            self.peak_bytes_by_phase[phase] = max(
                self.peak_bytes_by_phase.get(phase, 0), reading.used_bytes
            )
        phase = next(
            (each for each in _MOST_TELLING_FIRST if each in phases),
            min(phases, default=Phase.DATA),
        )
        stretch_s = min(_LONGEST_STRETCH_S, (reading.time_s - self._began_s) / _STRETCHES)
        is_over = reading.time_s > self._stretch_began_s + max(_SHORTEST_STRETCH_S, stretch_s)
        if self._highest and (is_over or phase != self._highest.phase):
            self.flush()
            self._stretch_began_s = reading.time_s
        if self._highest is None or reading.used_bytes > self._highest.used_bytes:
            sample = Sampled(
                used_bytes=reading.used_bytes,
                limit_bytes=reading.limit.bytes,
                phase=phase,
                step=max((rank.step for rank in ranks if rank.step is not None), default=None),
                bytes_by_rank={
                    rank.number: processes.footprint_of(rank.pid).anonymous_bytes for rank in ranks
                },
            )
            self._highest = replace(sample, time_s=time.time())

    def flush(self) -> None:
        if self._highest:
            self._journal.append(self._highest)
        self._highest = None
