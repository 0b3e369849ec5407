"""How a launch and other terminals talk, with only the run's folder in common.

The launch rewrites `status-N.json`, where N is its heartbeat's number. A request is an empty file
whose name says it all, and the answer comes in the status file, so a full disk stops neither.
"""

import json
import os
import re
import secrets
import stat
import threading
from collections.abc import Callable
from pathlib import Path

import msgspec

from safelaunch.journal.heartbeat import latest_claim, overwrite, start_thread
from safelaunch.journal.policy.status import STATUS_FORMAT, Answer, Figures, Reply, Status, Wish
from safelaunch.protocol.debug import suppress

_LOOK_EVERY_S = 0.5
_PADDED_TO_BYTES = 4096
_ANSWERS_KEPT = 16
_STATUS_NAME = re.compile(r"status-(\d+)\.json")
_REQUEST_NAME = re.compile(r"request-1-(?P<address>[0-9a-f]+)-(?P<wish>save|stop)-[0-9a-f]+")


def _status_path(folder: Path, claim: int) -> Path:
    return folder / f"status-{claim}.json"


def read_status(folder: Path, claim: int) -> Status | None:
    """Of the launch whose heartbeat has this number."""
    with suppress(OSError, ValueError, msgspec.ValidationError):
        status = msgspec.convert(json.loads(_status_path(folder, claim).read_bytes()), Status)
        if status.format == STATUS_FORMAT:
            return status
    return None


def post(folder: Path, address: str, wish: Wish) -> Path:
    path = folder / f"request-1-{address}-{wish.value}-{secrets.token_hex(4)}"
    path.touch(exist_ok=False)
    return path


def withdraw(request: Path) -> bool:
    """False if the launch has taken it already."""
    with suppress(OSError):
        request.unlink()
        return True
    return False


class Mailbox:
    """The launch's side. A thread does the I/O, so that a slow disk never holds up the watchdog."""

    def __init__(self, folder: Path, say: Callable[[str], None]) -> None:
        self.figures = Figures()
        self._folder = folder
        self._address = secrets.token_hex(8)
        self._claim = latest_claim(folder)[0]
        self._waiting: dict[str, Wish] = {}
        self._answers: dict[str, Answer] = {}
        self._published: Status | None = None
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._remove_earlier_launches_files()
        self._publish()
        self._thread = start_thread("mailbox", self._keep_looking)
        if self._thread is None:
            say("going on without `safelaunch save` and `stop`: no thread can be started")

    def waiting(self, wish: Wish) -> list[str]:
        with self._lock:
            return [name for name, each in self._waiting.items() if each is wish]

    def is_stop_wanted(self) -> bool:
        return bool(self.waiting(Wish.STOP))

    def answer(self, name: str, answer: Answer) -> None:
        with self._lock:
            self._answers[name] = answer
            if answer.reply is not Reply.WAITING:
                del self._waiting[name]
            for old in [x for x in self._answers if x not in self._waiting][:-_ANSWERS_KEPT]:
                del self._answers[old]

    def _remove_earlier_launches_files(self) -> None:
        with suppress(OSError):
            for name in os.listdir(self._folder):
                status = _STATUS_NAME.fullmatch(name)
                if _REQUEST_NAME.fullmatch(name) or (status and int(status[1]) < self._claim):
                    with suppress(OSError):
                        (self._folder / name).unlink()

    def _keep_looking(self) -> None:
        while not self._closed.wait(_LOOK_EVERY_S):
            # A listing, since NFS may go on saying of a name that it does not exist.
            with suppress(OSError):
                for request in filter(None, map(_REQUEST_NAME.fullmatch, os.listdir(self._folder))):
                    if request["address"] == self._address:
                        with suppress(OSError):
                            self._take(request[0], Wish(request["wish"]))
            self._publish()

    def _take(self, name: str, wish: Wish) -> None:
        found = (self._folder / name).lstat()
        # Our own file shows our uid as this file system maps it.
        own_uid = _status_path(self._folder, self._claim).stat().st_uid
        if found.st_uid != own_uid or not stat.S_ISREG(found.st_mode):
            return
        (self._folder / name).unlink()  # fails if its sender has taken it back
        with self._lock:
            self._waiting[name], self._answers[name] = wish, Answer(Reply.WAITING)

    def _publish(self) -> None:
        is_stopping = self.is_stop_wanted()
        with self._lock:
            answers = dict(self._answers)
        status = Status(STATUS_FORMAT, self._address, self.figures, is_stopping, answers)
        if status != self._published:
            with suppress(OSError):
                path, is_first = _status_path(self._folder, self._claim), self._published is None
                overwrite(path, status, _PADDED_TO_BYTES, may_create=is_first)
                self._published = status

    def close(self) -> None:
        self._closed.set()
        if self._thread:
            self._thread.join()
        self._publish()
