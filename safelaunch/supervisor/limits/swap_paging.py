"""Noticing a job that lives in swap."""

import time
from collections import deque
from collections.abc import Callable

from safelaunch.host.cgroups import Cgroup
from safelaunch.policy.swap import PAGING_WINDOW_S, PagingSample, lives_in_swap
from safelaunch.sizes import format_size


class PagingWatch:
    """Says so, once, when a job keeps reading itself back from swap."""

    def __init__(self, say: Callable[[str], None]) -> None:
        self._say = say
        self._samples: deque[PagingSample] = deque()
        self._has_said = False

    def look_at(self, group: Cgroup) -> None:
        samples = self._samples
        if self._has_said or not (swapped_bytes := group.swapped_bytes()):
            samples.clear()
            return
        samples.append(PagingSample(time.monotonic(), swapped_bytes, group.pages_read_back()))
        while len(samples) > 1 and samples[-1].time_s - samples[1].time_s >= PAGING_WINDOW_S:
            samples.popleft()
        if lives_in_swap(samples):
            self._has_said = True
            size = format_size(swapped_bytes)
            self._say(
                f"the job is living in swap: {size} is there, and it has been paging for"
                f" {PAGING_WINDOW_S} s\na load or a save gets through that, but steady training is"
                f" many times slower: give it up to {size} more RAM"
            )
