"""The socket that the agents connect to."""

import selectors
import socket
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from safelaunch.protocol import REQUEST_MARK, Message, Phase, Proceed, decode, encode
from safelaunch.protocol.board import Slot
from safelaunch.protocol.process import RankInfo

_ANSWER_TIMEOUT_S = 5  # only a stopped process leaves its socket's buffer full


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
        self.awaits_answer = False
        self.unread = b""

    @property
    def number(self) -> int:
        return self.info.rank if self.info else 0

    @property
    def world_size(self) -> int:
        return self.info.world_size if self.info else 1

    def answer(self, message: Message) -> None:
        self.awaits_answer = False
        with suppress(OSError):
            self.connection.sendall(encode(message), socket.MSG_NOSIGNAL)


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
            data = b""
        if not data:
            self._selector.unregister(rank.connection)
            rank.connection.close()
            rank.is_connected = False
            yield rank, None
        *lines, rank.unread = (rank.unread + data).split(b"\n")
        for line in lines:
            try:
                message = decode(line.removeprefix(REQUEST_MARK))
            except ValueError:  # a signal handler's message cut into another
                if line.startswith(REQUEST_MARK):
                    rank.answer(Proceed())
                continue
            rank.awaits_answer |= line.startswith(REQUEST_MARK)
            yield rank, message

    def close(self) -> None:
        for key in list(self._selector.get_map().values()):
            if key.data:
                key.data.connection.close()
        self._selector.close()
        self._listener.close()
