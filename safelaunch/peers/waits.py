"""Actions that wait for the other nodes while the attempt goes on."""

import math
import time
from collections.abc import Callable


class Waits:
    def __init__(self) -> None:
        self._waiting: list[tuple[Callable[[], object], Callable[[], None], float]] = []

    def add(
        self,
        is_ready: Callable[[], object],
        action: Callable[[], None],
        patience_s: float = math.inf,
    ) -> None:
        """The action also runs once the patience is used up."""
        self._waiting.append((is_ready, action, time.monotonic() + patience_s))

    def run_due(self) -> None:
        """In the order in which they came. One action may make another due."""
        while due := next((x for x in self._waiting if x[0]() or time.monotonic() > x[2]), None):
            self._waiting.remove(due)
            due[1]()

    def clear(self) -> None:
        self._waiting.clear()
