"""Expected failures. Each prints as lines on stderr, never as a traceback."""

import difflib
from collections.abc import Iterable

EXIT_USAGE = 2
EXIT_REFUSED = 78  # EX_CONFIG in sysexits.h
EXIT_UNFINISHED = 75  # EX_TEMPFAIL: the same command continues
EXIT_STALLED = 124  # as `timeout` has it
EXIT_OUT_OF_MEMORY = 137


class SafelaunchError(Exception):
    """The first line of the message is the cause; further lines are evidence and advice."""

    exit_status = 1


class UsageError(SafelaunchError):
    """Bad usage, or a file that cannot be read."""

    exit_status = EXIT_USAGE


class RefusedError(SafelaunchError):
    """The job cannot fit."""

    exit_status = EXIT_REFUSED


def did_you_mean(word: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(word, list(known), n=1)
    return f"; did you mean {close[0]}?" if close else ""
