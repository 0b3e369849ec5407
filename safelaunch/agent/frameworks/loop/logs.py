"""`accelerator.log` on a retry: a step that a continued tracker has been given is left out."""

import os
import struct
from collections.abc import Callable
from typing import Any

from safelaunch.agent import trackers
from safelaunch.protocol.debug import suppress

_MARK = struct.Struct("<qq")  # the step, and how many calls it had made


class Logged:
    def __init__(self, path: str) -> None:
        self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        data = os.pread(self._descriptor, _MARK.size, 0)
        self._earlier = _MARK.unpack(data) if len(data) == _MARK.size else (-1, 0)

    def log(self, mark: tuple[int, int] | None, accelerator: Any, log: Callable[[], Any]) -> Any:
        """`mark` is None where the script has resumed at a step that we do not know."""
        if mark is None or mark > self._earlier:
            result = log()
            with suppress(OSError):
                os.pwrite(self._descriptor, _MARK.pack(*(mark or (-1, 0))), 0)
            return result
        every = accelerator.trackers
        accelerator.trackers = [each for each in every if each.name not in trackers.continued]
        try:
            return log()
        finally:
            accelerator.trackers = every
