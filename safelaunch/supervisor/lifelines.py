"""A FIFO for each Python process of the job, whose closing makes the kernel kill that process.

They cannot share one: before Linux 5.6, any reader's exit signals all the other readers.
"""

import os
from contextlib import suppress
from pathlib import Path


class Lifelines:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._writers: dict[Path, int] = {}

    def open(self) -> Path | None:
        path = self._folder / f"lifeline-{os.urandom(4).hex()}"
        try:
            os.mkfifo(path)
            self._writers[path] = os.open(path, os.O_RDWR)
        except OSError:
            return None
        return path

    def cut(self, path: Path) -> None:
        with suppress(KeyError):
            os.close(self._writers.pop(path))
        path.unlink(missing_ok=True)

    def close(self) -> None:
        for path in list(self._writers):
            self.cut(path)
