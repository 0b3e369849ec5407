"""Where a time and a size lie on a chart, as shares of its width and height."""

import bisect
import math
from collections.abc import Iterable
from itertools import accumulate

from safelaunch.sizes import GIB, MIB

_MOST_TIME_TICKS = 5  # as many as fit on a phone
_MOST_SIZE_TICKS = 5
_HEADROOM = 1.08  # for the marks on a line at the very top
_TICKS_S = (1, 2, 5, 10, 20, 30, 60, 120, 300, 600, 1200, 1800, 3600, 7200, 10800, 21600, 43200)
_DAY_S = 86400
_UNITS_S = {"d": _DAY_S, "h": 3600, "min": 60, "s": 1}


class TimeScale:
    """Only the time in which an attempt ran, since a night in the queue would dwarf it."""

    def __init__(self, spans_s: Iterable[tuple[float, float]]) -> None:
        merged: list[tuple[float, float]] = []
        for began_s, ended_s in sorted(spans_s):
            if merged and began_s <= merged[-1][1]:
                merged[-1] = (merged[-1][0], max(merged[-1][1], ended_s))
            else:
                merged.append((began_s, ended_s))
        self._began_s = [began_s for began_s, _ in merged]
        self._before_s = [0.0, *accumulate(ended_s - began_s for began_s, ended_s in merged)]
        self._total_s = self._before_s[-1] or 1.0

    def share(self, time_s: float) -> float:
        index = bisect.bisect_right(self._began_s, time_s) - 1
        if index < 0:
            return 0.0
        running_s = self._before_s[index] + time_s - self._began_s[index]
        return min(running_s, self._before_s[index + 1]) / self._total_s

    def ticks(self) -> list[tuple[float, str]]:
        least_s = self._total_s / _MOST_TIME_TICKS
        days_s = math.ceil(least_s / _DAY_S) * _DAY_S
        tick_s = next((each for each in _TICKS_S if each >= least_s), days_s)
        times_s = range(0, int(self._total_s) + 1, tick_s)
        unit = next(name for name, unit_s in _UNITS_S.items() if unit_s <= tick_s)
        return [(each / self._total_s, f"{each // _UNITS_S[unit]} {unit}") for each in times_s]


class SizeScale:
    def __init__(self, highest_bytes: int) -> None:
        self.top_bytes = max(highest_bytes, MIB) * _HEADROOM

    def share(self, size_bytes: float) -> float:
        """From the top."""
        return 1 - min(1.0, size_bytes / self.top_bytes)

    def ticks(self) -> list[tuple[float, str]]:
        unit_bytes, unit = (GIB, "GiB") if self.top_bytes >= GIB else (MIB, "MiB")
        top = self.top_bytes / unit_bytes
        power = 10.0 ** math.floor(math.log10(top / _MOST_SIZE_TICKS))
        tick = next(
            each * power for each in (1, 2, 5, 10) if each * power * _MOST_SIZE_TICKS >= top
        )
        values = (index * tick for index in range(int(top / tick) + 1))
        return [(self.share(each * unit_bytes), f"{each:g} {unit}") for each in values]
