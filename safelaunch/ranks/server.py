"""The socket that the agents connect to."""

import re
import selectors
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from safelaunch.protocol import (
    LINE_START,
    REQUEST_MARK,
    Message,
    Phase,
    Proceed,
    answer_heading,
    decode,
    encode,
)
from safelaunch.protocol.debug import log_swallowed, suppress
from safelaunch.protocol.emergency import MayStop
from safelaunch.protocol.loading import WantToLoad
from safelaunch.protocol.process import RankInfo
from safelaunch.protocol.step_state import Slot

_ANSWER_TIMEOUT_S = 5  # only a stopped process leaves its socket's buffer full
_REQUEST_HEADING = re.compile(re.escape(REQUEST_MARK) + rb"(\d+) (\w+) ")
# Their handlers queue the rank and not the request, so they answer once however often it has asked.
_ANSWERED_ONCE_A_RANK = (MayStop, WantToLoad)


@dataclass(frozen=True)
class Request:
    number: int
    answer_type_name: str
    kind: type

    def accepts(self, answer: Message) -> bool:
        names = (kind.__name__ for kind in type(answer).__mro__)
        return isinstance(answer, Proceed) or self.answer_type_name in names


class Rank:
    """One connected process. It has `info` once it has said that it is a rank."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self.pid = 0
        self.parent_pid = 0
        self.info: RankInfo | None = None
        self.phase = Phase.DATA
        self.step: int | None = None
        self.slot: Slot | None = None
        self.boundaries = self.beats = 0
        self.is_connected = True
        self.unread = b""
        self.unanswered: list[Request] = []  # oldest first
        self.request_in_hand: Request | None = None

    @property
    def number(self) -> int:
        return self.info.rank if self.info else 0

    @property
    def world_size(self) -> int:
        return self.info.world_size if self.info else 1

    @property
    def awaits_answer(self) -> bool:
        """To the message that is being handled, whatever else this process has asked."""
        return self.request_in_hand in self.unanswered

    @contextmanager
    def handling(self, request: Request | None) -> Iterator[None]:
        before, self.request_in_hand = self.request_in_hand, request
        try:
            yield
        finally:
            self.request_in_hand = before

    def answer(self, message: Message) -> None:
        """The request in hand if the answer fits it, and else the oldest that it fits best."""

        def fit(request: Request) -> tuple[bool, ...]:
            is_in_hand = request == self.request_in_hand
            is_named = request.answer_type_name == type(message).__name__
            accepts = request.accepts(message)
            return is_in_hand and accepts, is_named, accepts, is_in_hand

        if not self.unanswered:
            return
        best = max(self.unanswered, key=fit)
        answered = [best]
        if best.kind in _ANSWERED_ONCE_A_RANK:
            answered = [each for each in self.unanswered if each.kind is best.kind]
        for request in answered:
            self.unanswered.remove(request)
            line = answer_heading(request.number) + encode(message)
            with suppress(OSError):
                self.connection.sendall(line, socket.MSG_NOSIGNAL)

    def take_lines(self, data: bytes) -> list[bytes]:
        """A line that another has cut into goes on after that one, or never."""
        *pieces, rest = (self.unread + data).split(b"\n")
        lines, interrupted = [], b""
        for piece in pieces:
            interrupted, _, line = (interrupted + piece).rpartition(LINE_START)
            lines.append(line)
        self.unread = interrupted + rest
        return lines


class Server:
    def __init__(self, path: Path) -> None:
        self._listener = socket.socket(socket.AF_UNIX)
        path.unlink(missing_ok=True)
        self._listener.bind(str(path))
        self._listener.listen(socket.SOMAXCONN)
        self._waker: int | None = None
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._listener, selectors.EVENT_READ)

    def wake_on(self, descriptor: int | None) -> None:
        """`receive` returns early while this one is readable."""
        self._waker = descriptor
        if descriptor is not None:
            self._selector.register(descriptor, selectors.EVENT_READ)

    def receive(self, timeout_s: float) -> Iterator[tuple[Rank, Message | None]]:
        """What has arrived. None stands for the end of a connection."""
        for key, _ in self._selector.select(timeout_s):
            if key.fd == self._waker:
                continue
            if key.data is None:
                connection, _ = self._listener.accept()
                connection.settimeout(_ANSWER_TIMEOUT_S)
                self._selector.register(connection, selectors.EVENT_READ, Rank(connection))
            else:
                yield from self._read(key.data)

    def _read(self, rank: Rank) -> Iterator[tuple[Rank, Message | None]]:
        try:
            data = rank.connection.recv(1 << 18)
        except OSError:
            log_swallowed()
            data = b""
        if not data:
            self._selector.unregister(rank.connection)
            rank.connection.close()
            rank.is_connected = False
            yield rank, None
        for line in rank.take_lines(data):
            heading = _REQUEST_HEADING.match(line)
            message = request = None
            with suppress(ValueError):
                message = decode(line[heading.end() if heading else 0 :])
            if heading:
                request = Request(int(heading[1]), heading[2].decode(), type(message))
                rank.unanswered.append(request)
            with rank.handling(request):
                if message is not None:
                    yield rank, message
                elif request:
                    rank.answer(Proceed())

    def close(self) -> None:
        for key in list(self._selector.get_map().values()):
            if key.data:
                key.data.connection.close()
        self._selector.close()
        self._listener.close()
