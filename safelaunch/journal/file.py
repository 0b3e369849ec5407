"""One node's append-only record of a run: a JSON object a line, each with its checksum.

A line that was cut short or damaged is skipped, so the file survives SIGKILL at any byte.
A long one is replaced, in one rename, by a shorter one that adds up to the same.
"""

import json
import math
import os
import re
import time
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path

import msgspec

from safelaunch.causes import Cause
from safelaunch.host import mounts
from safelaunch.host.files import reserve_past_end
from safelaunch.journal.heartbeat import Claim
from safelaunch.journal.policy.history import History
from safelaunch.journal.policy.records import AttemptEnded, Record
from safelaunch.journal.policy.rewriting import compacted
from safelaunch.protocol import locks
from safelaunch.protocol.debug import log_swallowed, suppress
from safelaunch.sizes import MIB

JOURNAL_NAME = "journal.jsonl"
_BEAT_EVERY_S = 10
_LONGEST_PROBE_S = 1  # for so long another launch may hold the lock to see if it is free
_COMPACT_AFTER_BYTES = MIB // 2  # of growth, or else after doubling
# Room to finish a save and end the launch on a full disk, however many files a save has.
_RESERVED_BYTES = MIB // 16
_RESERVED_RECORDS = 8
_MOST_UNWRITTEN_BYTES = 8 * MIB
_KINDS = {kind.__struct_config__.tag: kind for kind in Record.__subclasses__()}
_BODY_AT = len('{"crc":"00000000","record":')


def encode(record: Record) -> bytes:
    # The standard encoder, since a file name need not be valid UTF-8 and msgspec's insists.
    body = json.dumps(msgspec.to_builtins(record), separators=(",", ":")).encode()
    return b'{"crc":"%08x","record":%b}\n' % (zlib.crc32(body), body)


def parse(data: bytes) -> tuple[list[Record], int]:
    """The records, and how many lines were damaged. Kinds from a later release are passed over."""
    return _parse_lines(filter(None, data.splitlines()))


def _parse_lines(lines: Iterable[bytes]) -> tuple[list[Record], int]:
    found, damaged_lines = [], 0
    for line in lines:
        body = line[_BODY_AT:-1]
        if line != b'{"crc":"%08x","record":%b}' % (zlib.crc32(body), body):
            damaged_lines += 1
            continue
        try:
            fields = json.loads(body.decode())
            found.append(msgspec.convert(fields, _KINDS[fields["kind"]], str_keys=True))
        except (ValueError, LookupError, TypeError, msgspec.ValidationError):
            log_swallowed()
            continue
    return found, damaged_lines


def _lines_of(data: bytes, kinds: Iterable[type[Record]]) -> Iterable[bytes]:
    tags = "|".join(str(kind.__struct_config__.tag) for kind in kinds)
    for match in re.finditer(rf'","record":{{"kind":"(?:{tags})"[^\r\n]*'.encode(), data):
        yield data[data.rfind(b"\n", 0, match.start()) + 1 : match.end()]


def read_records(path: Path, *kinds: type[Record]) -> list[Record]:
    """All, or only those of these kinds, which is far quicker."""
    try:
        data = path.read_bytes()
    except OSError:
        log_swallowed()
        return []
    return (_parse_lines(_lines_of(data, kinds)) if kinds else parse(data))[0]


def read_history(path: Path) -> History:
    return History(read_records(path))


def lock_if_local(descriptor: int, path: Path) -> bool:
    """There a free lock shows at once that its holder has died, even in another container.

    Elsewhere a lock may outlive its holder, as on NFSv3, or keep readers out, as on SMB.
    """
    with suppress(OSError):
        if mounts.is_local(path):
            locks.lock_within(descriptor, _LONGEST_PROBE_S)
            return locks.keeps_others_out(path)
    return False


class Journal:
    """Appends to the file and to `history` alike. If the disk fails, `history` goes on."""

    def __init__(
        self, path: Path, descriptor: int, say: Callable[[str], None], claim: Claim | None = None
    ) -> None:
        self._claim = claim
        self.folder = path.parent
        self.observers: list[Callable[[Record], None]] = []
        self.path = path
        self._replaced: int | None = None
        self._compact_at_bytes = _COMPACT_AFTER_BYTES
        self._descriptor = descriptor
        self._say = say
        self._last_written_s = path.stat().st_mtime
        self._beat_at_s = 0.0
        self._has_lost_records = False
        self._behind_since_save: int | None = None  # the next serial, when writes began to fail
        data = path.read_bytes()
        past, self.damaged_lines = parse(data)
        self.history = History(past)
        self._unwritten = bytearray(b"\n" if data and not data.endswith(b"\n") else b"")

    def confirm_claim(self) -> None:
        """Ends this process if another launch has taken the run over."""
        if self._claim:
            self._claim.confirm()

    def append(self, record: Record, *, durable: bool = False) -> None:
        """`durable` waits for the disk, for a record that must also survive a power loss."""
        self.confirm_claim()
        record = msgspec.structs.replace(record, time_s=record.time_s or time.time())
        self.history.apply(record)
        line = encode(record)
        if len(self._unwritten) < _MOST_UNWRITTEN_BYTES:
            self._unwritten += line
        else:
            self._has_lost_records = True
        if self._write_out(durable):
            reserve_past_end(self._descriptor, max(_RESERVED_BYTES, _RESERVED_RECORDS * len(line)))
        for observer in self.observers:
            observer(record)

    def _write_out(self, durable: bool) -> bool:
        """What the disk refuses waits, in order, for the next try."""
        try:
            while self._unwritten:
                del self._unwritten[: os.write(self._descriptor, self._unwritten)]
            if durable or self.is_behind:
                os.fdatasync(self._descriptor)
        except OSError as error:
            log_swallowed()
            self._has_lost_records |= not self._unwritten  # a failed sync drops what it held
            if self._behind_since_save is None:
                self._behind_since_save = self.history.next_serial
                self._say(
                    f"cannot write the journal in {self.folder} ({error.strerror}): retries still "
                    "work, but until it can, a later launch may resume from an older checkpoint"
                )
            return False
        self._behind_since_save = None
        return True

    @property
    def is_behind(self) -> bool:
        return self._behind_since_save is not None

    def later_launch_may_need(self, serial: int) -> bool:
        """Whether the file knows this save, and perhaps none that has superseded it."""
        return self._behind_since_save is not None and serial < self._behind_since_save

    def catch_up(self) -> bool:
        """Whether the file is up to date afterwards."""
        return not self.is_behind or self._write_out(durable=True)

    def beat(self, is_stopping: bool = False) -> None:
        """Keep the file's time fresh, so that after a crash it tells when the attempt ended."""
        self.confirm_claim()
        if self._claim:
            self._claim.announce_stop(is_stopping)
        if time.monotonic() >= self._beat_at_s:
            self._beat_at_s = time.monotonic() + _BEAT_EVERY_S
            self.catch_up()
            with suppress(OSError):
                os.utime(self._descriptor)
                self.compact_if_long()

    def compact_if_long(self) -> None:
        size_bytes = os.fstat(self._descriptor).st_size
        if size_bytes < self._compact_at_bytes or self._unwritten:
            return
        self._compact_at_bytes = 2 * size_bytes  # should this fail
        data = self.path.read_bytes()
        past, damaged_lines = parse(data)
        has_unknown_kinds = len(past) + damaged_lines < len(list(filter(None, data.splitlines())))
        if has_unknown_kinds or self._has_lost_records:
            return
        paths = {save.location for save in self.history.saves.values()}
        self.rewrite(compacted(past, set(filter(os.path.exists, paths))))

    def rewrite(self, records: list[Record]) -> None:
        data = b"".join(map(encode, records))
        self._replace_file(data)
        vars(self.history).update(vars(History(records)))  # others hold this very object
        self._compact_at_bytes = len(data) + max(len(data), _COMPACT_AFTER_BYTES)

    def detach_earlier_writers(self) -> None:
        """A machine that was cut off may yet send what it had buffered, to the old file."""
        with suppress(OSError):
            self._replace_file(self.path.read_bytes())

    def _replace_file(self, data: bytes) -> None:
        draft = self.path.with_suffix(".draft")
        descriptor = os.open(draft, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_TRUNC, 0o666)
        try:
            lock_if_local(descriptor, draft)
            while data:
                data = data[os.write(descriptor, data) :]
            os.fsync(descriptor)
            os.replace(draft, self.path)
        except OSError:
            os.close(descriptor)
            draft.unlink(missing_ok=True)
            raise
        # The old file stays locked, for a launch that has just opened it to see if we are live.
        if self._replaced is not None:
            os.close(self._replaced)
        self._replaced, self._descriptor = self._descriptor, descriptor
        # Or a power loss could bring back the old file, without what follows.
        with suppress(OSError):
            folder = os.open(self.folder, os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)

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
        self.catch_up()
        with suppress(OSError):  # NFS reports a failed write here
            if self._replaced is not None:
                os.close(self._replaced)
        with suppress(OSError):
            os.close(self._descriptor)
        if self._claim:  # last, so that whoever sees it finds the whole journal
            self._claim.close()
