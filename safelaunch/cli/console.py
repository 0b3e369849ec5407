"""Our own lines on stderr, and a command's answer on stdout."""

import os
import stat
import sys

from safelaunch.protocol import debug
from safelaunch.protocol.debug import suppress
from safelaunch.wording import printable

_ERASE_BELOW = "\x1b[J"


def show(text: str) -> None:
    """Whatever the locale can encode."""
    encoding = sys.stdout.encoding or "ascii"
    print(text.encode(encoding, "backslashreplace").decode(encoding))


def _log_ends_mid_line() -> bool | None:
    """None unless stderr is a file that we can read. Nothing else can be looked back at."""
    with suppress(OSError, AttributeError):
        descriptor = sys.stderr.fileno()
        if stat.S_ISREG((status := os.fstat(descriptor)).st_mode):
            with open(f"/proc/self/fd/{descriptor}", "rb") as log:  # ours is for writing only
                log.seek(max(0, status.st_size - 1))
                return log.read(1) not in (b"", b"\n")
    return None


def _line_break() -> str:
    # The rows below the cursor hold the inner ones of nested progress bars.
    can_erase = sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
    return "\n" + _ERASE_BELOW * can_erase


def write(text: str, *, on_a_new_line: bool = False) -> None:
    """The first line is the cause; the others are indented beneath it."""
    debug.log(text)
    first, *rest = text.split("\n")
    lines = [f"safelaunch: {first}", *(f"safelaunch:   {line}" for line in rest)]
    with suppress(OSError, AttributeError):  # a closed terminal must not end the job
        start = _line_break() if on_a_new_line or _log_ends_mid_line() else ""
        # In one write, so that no bar is drawn between the break and the text.
        sys.stderr.write(start + "\n".join(map(printable, lines)) + "\n")
        sys.stderr.flush()


class Console:
    """Shares stderr with the job, whose progress bars leave their line open.

    While the job runs, each message brings its own line break: any look at the stream could be
    overtaken by the next redraw. Where no bar is open, that costs one blank line.
    """

    def __init__(self) -> None:
        self._said: set[str] = set()
        self._is_job_running = False
        self._has_job_written_last = False
        self._verdict: str | None = None

    def note_job(self, is_running: bool) -> None:
        self._is_job_running, self._has_job_written_last = is_running, True
        self._verdict = None

    def say(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self._write(text)

    def report(self, text: str) -> None:
        """Of a hang or an ending. What was said before it may be said again."""
        self._said.clear()
        self._verdict = text
        self._write(text)

    def repeat_verdict(self) -> None:
        """For when another program's output has come after it."""
        if self._verdict:
            self._write(self._verdict)

    def _write(self, text: str) -> None:
        may_be_open = self._has_job_written_last and _log_ends_mid_line() is None
        write(text, on_a_new_line=self._is_job_running or may_be_open)
        self._has_job_written_last = False
