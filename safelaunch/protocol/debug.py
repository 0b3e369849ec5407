"""The debug log, which the supervisor and each agent append to. It is off unless a file is named.

`logging` is imported only then, since that would cost every process some milliseconds.
"""

import contextlib
import functools
import os
import sys
from collections import Counter
from types import TracebackType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import logging

DEBUG_LOG_VARIABLE = "SAFELAUNCH_DEBUG_LOG"
_MOST_REPEATS = 5  # of one exception at one place: some are polled many times a second

_repeats: Counter[tuple[object, ...]] = Counter()


@functools.cache
def _logger(path: str) -> "logging.Logger":
    import logging

    # Outside the tree of loggers, where the script's own configuration would reach it.
    logger = logging.Logger("safelaunch", logging.DEBUG)
    with contextlib.suppress(OSError):  # as on a node that lacks the folder
        handler = logging.FileHandler(path, encoding="utf-8", errors="backslashreplace")
        handler.setFormatter(logging.Formatter("%(asctime)s pid %(process)d: %(message)s"))
        logger.addHandler(handler)
    return logger


def log(text: str, error: BaseException | None = None) -> None:
    if path := os.environ.get(DEBUG_LOG_VARIABLE):
        _logger(path).debug("%s", text, exc_info=error)


def log_swallowed(error: BaseException | None = None) -> None:
    """For an exception that goes no further: this one, or the one that is being handled."""
    error = error or sys.exc_info()[1]
    if error and (trace := error.__traceback__) and os.environ.get(DEBUG_LOG_VARIABLE):
        _repeats[place := (trace.tb_frame.f_code, trace.tb_lineno, type(error), str(error))] += 1
        if _repeats[place] <= _MOST_REPEATS:
            log("going on after an exception", error)


class suppress(contextlib.suppress):
    """As the standard library's, and what it swallows goes to the log."""

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> bool:
        if is_swallowed := bool(super().__exit__(kind, error, trace)):
            log_swallowed(error)
        return is_swallowed
