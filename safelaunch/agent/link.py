"""This process's connection to the supervisor."""

import itertools
import os
import select
import socket
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TypeVar

from safelaunch.protocol import (
    LINE_START,
    RANK_VARIABLE,
    Message,
    Notice,
    Phase,
    Progress,
    answer_heading,
    decode,
    encode,
    request_heading,
)
from safelaunch.protocol.debug import log_swallowed, suppress
from safelaunch.protocol.process import Hello, RankInfo, Welcome
from safelaunch.protocol.step_state import STEP_STATE_NAME, SharedStepState, Slot

Answer = TypeVar("Answer", bound=Message)

# How late an answer is noticed if another thread, or a signal handler, has taken it off the socket.
_LOOK_AGAIN_MS = 100


def _is_from_a_signal_handler(error: OSError) -> bool:
    """For an error caught right around a call into C, which adds no frame of its own."""
    return error.__traceback__ is not None and error.__traceback__.tb_next is not None


def _decoded(line: bytes) -> Message | None:
    try:
        return decode(line)
    except ValueError:  # of a type that this process has not imported, and so does not expect
        log_swallowed()
        return None


def _number_from_environment(*names: str) -> int | None:
    values = (os.environ.get(name, "") for name in names)
    return next((int(value) for value in values if value.isdecimal()), None)


def _local_rank() -> int | None:
    return _number_from_environment("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID")


def _is_set_by_lightning(environ: Mapping[str, str]) -> bool:
    """Its first process sets these for itself, and starts its peers with another LOCAL_RANK."""
    return "RANK" not in environ and "LOCAL_RANK" in environ and "NODE_RANK" in environ


def started_by_a_rank() -> bool:
    """A process that loads a model and then starts a launcher was no rank after all."""
    pid, _, local_rank = os.environ.get(RANK_VARIABLE, "").partition(":")
    if pid in ("", str(os.getpid())):
        return False
    if _is_set_by_lightning(os.environ):
        return local_rank not in ("None", "0") or not _local_rank()
    return local_rank != "None" or _local_rank() is None


def _place_in_process_group() -> tuple[int, int] | None:
    """The rank and the world size, once the script itself has initialised torch.distributed."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and getattr(distributed, "is_initialized", lambda: False)():
        return distributed.get_rank(), distributed.get_world_size()
    return None


def _find_rank_info() -> RankInfo | None:
    """None if nothing says that this process is one of a group."""
    rank = _number_from_environment("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK")
    world_size = _number_from_environment("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")
    local_rank = _local_rank()
    local_world_size = _number_from_environment(
        "LOCAL_WORLD_SIZE", "LOCAL_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS"
    )
    if rank is not None:
        world_size = world_size or 1
        return RankInfo(rank, local_rank or 0, world_size, local_world_size or world_size)
    rank, world_size = _place_in_process_group() or (None, world_size)
    if not world_size:
        return None
    node = _number_from_environment("NODE_RANK", "GROUP_RANK") or 0
    if node and rank is not None and local_rank is not None:
        local_world_size = (rank - local_rank) // node
    # Lightning does not say how many nodes there are, so this one is taken for the last.
    local_world_size = local_world_size or max(1, world_size // (node + 1))
    if rank is None:
        rank = node * local_world_size + (local_rank or 0)
    if local_rank is None:
        local_rank = rank % local_world_size
    return RankInfo(rank, local_rank, world_size, local_world_size)


class Link:
    """Inactive until connected, and in forked children: then it sends nothing and answers None."""

    def __init__(self) -> None:
        self.adjustments: dict[str, int] = {}
        self.seed = 0
        self.rank_info: RankInfo | None = None
        self.phase = Phase.DATA
        self.is_loading_checkpoint = False  # though the script's own code runs
        self.step_state: SharedStepState | None = None
        self.slot: Slot | None = None
        self.on_becoming_a_rank: list[Callable[[], None]] = []
        self._socket: socket.socket | None = None
        self._send_lock = threading.RLock()
        self._receive_lock = threading.RLock()  # never held while waiting
        self._request_numbers = itertools.count(1)
        self._awaited: set[int] = set()
        # Only added to while anyone waits, so that a signal handler finds it whole at any moment.
        self._received: list[bytes] = []

    @property
    def active(self) -> bool:
        return self._socket is not None

    def connect(self, path: str) -> Welcome | None:
        connection = socket.socket(socket.AF_UNIX)
        connection.settimeout(None)
        try:
            connection.connect(path)
        except OSError:
            log_swallowed()
            connection.close()
            return None
        self._socket = connection
        os.register_at_fork(after_in_child=self.close)
        welcome = self.ask(Hello(os.getpid(), os.getppid(), _local_rank()), Welcome)
        if welcome:
            self.adjustments, self.seed = welcome.adjustments, welcome.seed
            with suppress(OSError):
                if welcome.slot is not None:
                    self.step_state = SharedStepState(
                        os.path.join(os.path.dirname(path), STEP_STATE_NAME)
                    )
                    self.slot = self.step_state.slot(welcome.slot)
        if _local_rank() is not None:
            self.claim_rank()
        return welcome

    def close(self) -> None:
        self.step_state = self.slot = None
        connection, self._socket = self._socket, None
        if connection:
            connection.close()

    def claim_rank(self) -> RankInfo:
        """Declare this process a rank. Call it before anything that only a rank would do."""
        known = self.rank_info
        # After a fit, Lightning takes WORLD_SIZE away again.
        info = _find_rank_info() or known or RankInfo(0, _local_rank() or 0, 1, 1)
        if known and (known.rank, known.world_size) == (info.rank, info.world_size):
            return known  # on the CPU, accelerate overwrites LOCAL_WORLD_SIZE with 1
        if self.active:
            self.rank_info = info
            os.environ[RANK_VARIABLE] = f"{os.getpid()}:{_local_rank()}"
            self.tell(info)
            while self.on_becoming_a_rank:
                self.on_becoming_a_rank.pop()()
        return info

    def claim_rank_if_starting_a_peer(self, childs_environ: Mapping[str, str]) -> None:
        """Lightning's first process is both a launcher and a rank."""
        if _is_set_by_lightning(os.environ) and childs_environ.get("LOCAL_RANK", "0") != "0":
            self.claim_rank()

    def tell(self, message: Message) -> None:
        self._send(LINE_START + encode(message))

    def _send(self, line: bytes) -> None:
        if (connection := self._socket) is None:
            return
        try:
            with self._send_lock:
                connection.sendall(line, socket.MSG_NOSIGNAL)
        except OSError as error:
            if _is_from_a_signal_handler(error):
                raise
            log_swallowed()
            self.close()

    def ask(self, request: Message, answer_type: type[Answer]) -> Answer | None:
        """Block until the supervisor answers. None means: go on as if we were not here.

        Meanwhile other threads may ask, and a signal handler may ask or raise.
        """
        if (connection := self._socket) is None:
            return None
        number = next(self._request_numbers)
        try:
            with self._receive_lock:
                self._awaited.add(number)
            self._send(request_heading(number, answer_type) + encode(request))
            answer = self._wait_for_answer(connection, number)
        finally:
            with self._receive_lock:
                self._awaited.discard(number)
                if not self._awaited:
                    self._received.clear()
        return answer if isinstance(answer, answer_type) else None

    def _wait_for_answer(self, connection: socket.socket, number: int) -> Message | None:
        poller = select.poll()
        if (descriptor := connection.fileno()) >= 0:
            poller.register(descriptor, select.POLLIN)
        while True:
            was_active = self.active
            _, _, from_answer_on = b"".join(self._received).partition(answer_heading(number))
            line, is_whole, _ = from_answer_on.partition(b"\n")
            if is_whole:
                return _decoded(line)
            if not was_active:
                return None
            if poller.poll(_LOOK_AGAIN_MS):
                self._receive(connection)

    def _receive(self, connection: socket.socket) -> None:
        try:
            with self._receive_lock:
                # One call into C, so that no signal handler runs between reading and keeping.
                self._received.extend(map(connection.recv, [1 << 16], [socket.MSG_DONTWAIT]))
        except OSError as error:
            if _is_from_a_signal_handler(error):
                raise
            if not isinstance(error, BlockingIOError):
                log_swallowed()
                self.close()
        if b"" in self._received:
            self.close()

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


def was_raised_while_waiting(error: BaseException) -> bool:
    """Then it comes from the script's own signal handler, and must reach the script."""
    trace = error.__traceback__
    while trace and trace.tb_frame.f_code is not Link._wait_for_answer.__code__:
        trace = trace.tb_next
    return trace is not None


link = Link()
