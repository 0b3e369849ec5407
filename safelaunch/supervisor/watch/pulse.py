"""When the ranks last made progress, and how long they usually take to."""

from collections.abc import Sequence

from safelaunch.protocol import Phase
from safelaunch.supervisor.server import Rank

_SUSPENDED_AFTER_S = 5  # between two of our ticks: Ctrl-Z, or Slurm's suspend
_SMOOTHING = 0.2
_RECURRING = {Phase.TRAIN, Phase.EVALUATE, Phase.SAVE}


class Pulse:
    def __init__(self, now_s: float) -> None:
        self.silence_s = 0.0
        self.usual_gap_s: float | None = None  # between steps
        self._longest_gaps_s: dict[frozenset[str], float] = {}
        self._phases: frozenset[str] = frozenset()
        self._mark: tuple[int, ...] = ()
        self._ticked_s = now_s

    @property
    def longest_gap_s(self) -> float | None:
        """That the ranks have got over, in the phases that they are in now."""
        return self._longest_gaps_s.get(self._phases) if self._phases <= _RECURRING else None

    def tick(self, now_s: float, ranks: Sequence[Rank]) -> None:
        elapsed_s, self._ticked_s = now_s - self._ticked_s, now_s
        self.silence_s += min(elapsed_s, _SUSPENDED_AFTER_S)
        mark = (
            len(ranks),
            sum(rank.beats for rank in ranks),
            sum(rank.boundaries for rank in ranks),
        )
        if mark == self._mark:
            return
        self._longest_gaps_s[self._phases] = max(
            self._longest_gaps_s.get(self._phases, 0), self.silence_s
        )
        if self._mark and mark[2] > self._mark[2] > 0:
            usual_s = self.silence_s if self.usual_gap_s is None else self.usual_gap_s
            self.usual_gap_s = usual_s + _SMOOTHING * (self.silence_s - usual_s)
        self._phases = frozenset(rank.phase for rank in ranks)
        self._mark, self.silence_s = mark, 0.0
