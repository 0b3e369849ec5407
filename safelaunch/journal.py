"""One node's append-only record of a run: a JSON object a line, each with its checksum.

A line that was cut short or damaged is skipped, so the file survives SIGKILL at any byte.
"""

import functools
import json
import math
import operator
import os
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import msgspec

from safelaunch.policy.diagnose import Cause
from safelaunch.policy.history import History
from safelaunch.policy.records import AttemptEnded, Record

JOURNAL_NAME = "journal.jsonl"
_BEAT_EVERY_S = 10
_ANY_RECORD = functools.reduce(operator.or_, Record.__subclasses__())


def _encode(record: Record) -> bytes:
    # The standard encoder, since a file name need not be valid UTF-8 and msgspec's insists.
    body = json.dumps(msgspec.to_builtins(record), separators=(",", ":")).encode()
    return b'{"crc":"%08x","record":%b}\n' % (zlib.crc32(body), body)


def parse(data: bytes) -> tuple[list[Record], int]:
    """The records, and how many lines were damaged. Kinds from a later release are passed over."""
    found, damaged_lines = [], 0
    for line in filter(None, data.splitlines()):
        body = line[27:-1]
        if line != b'{"crc":"%08x","record":%b}' % (zlib.crc32(body), body):
            damaged_lines += 1
            continue
        try:
            found.append(msgspec.convert(json.loads(body), _ANY_RECORD, str_keys=True))
        except (ValueError, msgspec.ValidationError):
            continue
    return found, damaged_lines


def read_history(path: Path) -> History:
    try:
        return History(parse(path.read_bytes())[0])
    except OSError:
        return History()


class Journal:
    """Appends to the file and to `history` alike. If the disk fails, `history` goes on."""

    def __init__(self, path: Path, descriptor: int, say: Callable[[str], None]) -> None:
        self.folder = path.parent
        self._descriptor = descriptor
        self._say = say
        self._last_written_s = path.stat().st_mtime
        self._beat_at_s = 0.0
        data = path.read_bytes()
        past, self.damaged_lines = parse(data)
        self.history = History(past)
        self._ends_mid_line = bool(data) and not data.endswith(b"\n")

    def append(self, record: Record, *, durable: bool = False) -> None:
        """`durable` waits for the disk, for a record that must also survive a power loss."""
        record = msgspec.structs.replace(record, time_s=record.time_s or time.time())
        self.history.apply(record)
        line = b"\n" * self._ends_mid_line + _encode(record)
        self._ends_mid_line = True
        try:
            while line:
                line = line[os.write(self._descriptor, line) :]
            self._ends_mid_line = False
            if durable:
                os.fdatasync(self._descriptor)
        except OSError as error:
            self._say(
                f"cannot write the journal in {self.folder} ({error.strerror}): retries still "
                "work, but a later launch may resume from an older checkpoint"
            )

    def beat(self) -> None:
        """Keep the file's time fresh, so that after a crash it tells when the attempt ended."""
        if time.monotonic() >= self._beat_at_s:
            self._beat_at_s = time.monotonic() + _BEAT_EVERY_S
            with suppress(OSError):
                os.utime(self._descriptor)

    def end_lost_attempt(self) -> None:
        """Call this first, on a journal whose supervisor may have been killed."""
        history = self.history
        if history.attempt_ended_s == math.inf:
            ending = AttemptEnded(
                cause=Cause.SUPERVISOR_LOST,
                adjustments=history.adjustments,
                next_adjustments=history.adjustments,
                time_s=min(time.time(), self._last_written_s + 2 * _BEAT_EVERY_S),
            )
            self.append(ending)

    def close(self) -> None:
        os.close(self._descriptor)
