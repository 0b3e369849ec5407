"""Expected failures. Each prints as lines on stderr, never as a traceback."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from safelaunch.protocol.debug import log_swallowed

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
    import difflib

    close = difflib.get_close_matches(word, list(known), n=1)
    return f"; did you mean {close[0]}?" if close else ""


class DifferentJobError(Exception):
    """Ends the attempt before a step is taken, or a checkpoint is written."""

    def __init__(self, text: str = "", cause: str | None = None) -> None:
        """With a `cause`, the attempt counts as having failed of that, and may be retried."""
        super().__init__(text)
        self.cause = cause


@contextmanager
def best_effort(duty: str, say: Callable[[str], None]) -> Iterator[None]:
    """A failure of ours must neither end a healthy job, nor keep us from our other duties."""
    try:
        yield
    except (SafelaunchError, DifferentJobError):
        raise
    except Exception as error:
        log_swallowed()
        say(f"going on without {duty}: {type(error).__name__}: {error}")
