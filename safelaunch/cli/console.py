"""Our own lines on stderr, and a command's answer on stdout."""

import sys

from safelaunch.protocol import debug
from safelaunch.protocol.debug import suppress
from safelaunch.wording import printable


def show(text: str) -> None:
    """Whatever the locale can encode."""
    encoding = sys.stdout.encoding or "ascii"
    print(text.encode(encoding, "backslashreplace").decode(encoding))


def write(text: str, *, on_a_new_line: bool = False) -> None:
    """The first line is the cause; the others are indented beneath it."""
    debug.log(text)
    first, *rest = text.split("\n")
    lines = [f"safelaunch: {first}", *(f"safelaunch:   {line}" for line in rest)]
    with suppress(OSError, AttributeError):  # a closed terminal must not end the job
        sys.stderr.write("\n" * on_a_new_line + "\n".join(map(printable, lines)) + "\n")
        sys.stderr.flush()


class Console:
    def __init__(self) -> None:
        self._said: set[str] = set()

    def say(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            write(text)

    def report(self, text: str) -> None:
        """The job's last progress bar may have left its line open."""
        self._said.clear()
        write(text, on_a_new_line=True)
