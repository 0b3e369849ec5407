"""The time and the memory that a look may take."""

import mmap
import resource
import time
from collections.abc import Callable

_CHECKED_EVERY = 128


def _touched_bytes() -> int:
    """Also of pages that were copied, since reading an object writes to its reference count."""
    return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt * mmap.PAGESIZE


class Bounds:
    def __init__(self, cpu_s: float, most_bytes: int, must_yield: Callable[[], bool]) -> None:
        self.most_bytes = most_bytes
        self.is_spent = False
        self._until_s = time.thread_time() + cpu_s
        self._until_bytes = _touched_bytes() + most_bytes
        self._must_yield = must_yield
        self._until_check = 0

    def allows(self, objects: int = 1) -> bool:
        """Whether so many more may be looked at."""
        self._until_check -= objects
        if self._until_check < 0 and not self.is_spent:
            self._until_check = _CHECKED_EVERY
            self.is_spent = (
                time.thread_time() > self._until_s
                or _touched_bytes() > self._until_bytes
                or self._must_yield()
            )
        return not self.is_spent
