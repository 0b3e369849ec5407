"""This process's connection to the supervisor."""

import os
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

from safelaunch.protocol import (
    RANK_VARIABLE,
    REQUEST_MARK,
    Message,
    Notice,
    Phase,
    Progress,
    decode,
    encode,
)
from safelaunch.protocol.board import BOARD_NAME, Board, Slot
from safelaunch.protocol.process import FEATURE_OFF_PREFIX, Hello, RankInfo, Welcome

Answer = TypeVar("Answer", bound=Message)


def _number_from_environment(*names: str) -> int | None:
    values = (os.environ.get(name, "") for name in names)
    return next((int(value) for value in values if value.isdecimal()), None)


def _local_rank() -> int | None:
    return _number_from_environment("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID")


def started_by_a_rank() -> bool:
    """A process that loads a model and then starts a launcher was no rank after all."""
    pid, _, local_rank = os.environ.get(RANK_VARIABLE, "").partition(":")
    if pid in ("", str(os.getpid())):
        return False
    return local_rank != "None" or _local_rank() is None


class Link:
    """Inactive until connected, and in forked children: then it sends nothing and answers None."""

    def __init__(self) -> None:
        self.adjustments: dict[str, int] = {}
        self.rank_info: RankInfo | None = None
        self.phase = Phase.DATA
        self.board: Board | None = None
        self.slot: Slot | None = None
        self.on_becoming_a_rank: list[Callable[[], None]] = []
        self._socket: socket.socket | None = None
        self._send_lock = threading.RLock()
        self._ask_lock = threading.RLock()

    @property
    def active(self) -> bool:
        return self._socket is not None

    def connect(self, path: str) -> Welcome | None:
        connection = socket.socket(socket.AF_UNIX)
        connection.settimeout(None)
        try:
            connection.connect(path)
        except OSError:
            connection.close()
            return None
        self._socket = connection
        os.register_at_fork(after_in_child=self.close)
        welcome = self.ask(Hello(os.getpid(), os.getppid(), _local_rank()), Welcome)
        if welcome:
            self.adjustments = welcome.adjustments
            with suppress(OSError):
                if welcome.slot is not None:
                    self.board = Board(os.path.join(os.path.dirname(path), BOARD_NAME))
                    self.slot = self.board.slot(welcome.slot)
        if _local_rank() is not None:
            self.claim_rank()
        return welcome

    def close(self) -> None:
        self.board = self.slot = None
        connection, self._socket = self._socket, None
        if connection:
            connection.close()

    def claim_rank(self) -> RankInfo:
        """Declare this process a rank. Call it before anything that only a rank would do."""
        world_size = _number_from_environment("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE") or 1
        info = RankInfo(
            rank=_number_from_environment("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK") or 0,
            local_rank=_local_rank() or 0,
            world_size=world_size,
            local_world_size=_number_from_environment(
                "LOCAL_WORLD_SIZE", "LOCAL_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS"
            )
            or world_size,
        )
        known = self.rank_info
        if known and (known.rank, known.world_size) == (info.rank, info.world_size):
            return known  # on the CPU, accelerate overwrites LOCAL_WORLD_SIZE with 1
        if self.active:
            self.rank_info = info
            os.environ[RANK_VARIABLE] = f"{os.getpid()}:{_local_rank()}"
            self.tell(info)
            while self.on_becoming_a_rank:
                self.on_becoming_a_rank.pop()()
        return info

    def tell(self, message: Message) -> None:
        self._send(encode(message))

    def _send(self, line: bytes) -> None:
        if (connection := self._socket) is None:
            return
        try:
            with self._send_lock:
                connection.sendall(line, socket.MSG_NOSIGNAL)
        except OSError:
            self.close()

    def ask(self, request: Message, answer_type: type[Answer]) -> Answer | None:
        """Block until the supervisor answers. None means: go on as if we were not here."""
        if (connection := self._socket) is None:
            return None
        with self._ask_lock:
            self._send(REQUEST_MARK + encode(request))
            line = b""
            try:
                while not line.endswith(b"\n") and (chunk := connection.recv(1 << 16)):
                    line += chunk
                answer = decode(line)
            except (OSError, ValueError):
                self.close()
                return None
        return answer if isinstance(answer, answer_type) else None

    def is_off(self, feature: str) -> bool:
        return FEATURE_OFF_PREFIX + feature in self.adjustments

    def notice(self, text: str) -> None:
        self.tell(Notice(text))

    def enter(self, phase: str, step: int | None = None) -> None:
        is_news, self.phase = phase != self.phase, phase
        if self.slot and step is not None:
            self.slot.steps_plus_one, step = step + 1, None
        if is_news or step is not None:
            self.tell(Progress(phase, step))
        self.beat()

    def beat(self) -> None:
        if self.slot:
            self.slot.beats += 1

    @contextmanager
    def during(self, phase: str) -> Iterator[None]:
        """Be in a phase for a while. After an exception we stay in it: that is where it failed."""
        before = self.phase
        self.enter(phase)
        yield
        self.enter(Phase.SETUP if before == Phase.DATA else before)


link = Link()
