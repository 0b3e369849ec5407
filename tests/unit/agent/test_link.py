"""A real link and a real server, with signal handlers and threads that get in between."""

import os
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

import pytest

from safelaunch.agent.link import Link
from safelaunch.protocol import Message, Notice, Proceed
from safelaunch.protocol.emergency import AtTarget, EmergencyPlan, MayStop
from safelaunch.protocol.loading import Turn, WantToLoad
from safelaunch.ranks.server import Server

PATIENCE_S = 10
LARGER_THAN_A_SOCKET_BUFFER = "x" * (4 << 20)


class Wire:
    """The test's own thread is the rank, since only it can take signals."""

    def __init__(self, server, link):
        self.server, self.link = server, link

    def messages(self):
        deadline_s = time.monotonic() + PATIENCE_S
        while time.monotonic() < deadline_s:
            yield from self.server.receive(0.05)

    def run(self, as_rank, as_supervisor, on_signal=None):
        is_done = threading.Event()

        def supervise():
            try:
                as_supervisor(self.messages())
                assert is_done.wait(PATIENCE_S), "the rank still waits"
            finally:
                with suppress(AttributeError, OSError):
                    if not is_done.is_set():
                        self.link._socket.shutdown(socket.SHUT_RDWR)

        before = signal.signal(signal.SIGUSR1, lambda *_: on_signal())
        try:
            with ThreadPoolExecutor(1) as pool:
                supervisor = pool.submit(supervise)
                try:
                    result = as_rank()
                finally:
                    is_done.set()
                supervisor.result()
        finally:
            signal.signal(signal.SIGUSR1, before)
        return result


@pytest.fixture
def wire(tmp_path):
    directory = os.open(tmp_path, os.O_RDONLY)  # the folder's own path may be too long
    path = f"/proc/self/fd/{directory}/socket"
    with closing(Server(Path(path))) as server, closing(Link()) as link:
        link._socket = socket.socket(socket.AF_UNIX)
        link._socket.connect(path)
        os.close(directory)
        yield Wire(server, link)


def interrupt():
    signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)


def raising(error):
    def handler():
        raise error

    return handler


@pytest.mark.parametrize("error", [ValueError, TimeoutError, BrokenPipeError, BlockingIOError])
def test_a_handlers_error_reaches_the_script_and_the_late_answer_reaches_nobody(wire, error):
    def as_rank():
        with pytest.raises(error):
            wire.link.ask(AtTarget(False), EmergencyPlan)
        return wire.link.ask(AtTarget(True), EmergencyPlan)

    def as_supervisor(messages):
        next(messages)
        interrupt()
        rank, _ = next(messages)
        messages.close()
        rank.answer(EmergencyPlan("late"))
        rank.answer(EmergencyPlan("its own"))

    assert wire.run(as_rank, as_supervisor, raising(error)) == EmergencyPlan("its own")


@pytest.mark.parametrize("outer_is_first", [False, True])
def test_a_handler_may_ask_while_the_script_waits(wire, outer_is_first):
    nested = []

    def as_supervisor(messages):
        next(messages)
        interrupt()
        rank, _ = next(messages)
        messages.close()
        for answer in [EmergencyPlan("nested"), Proceed()][:: -1 if outer_is_first else 1]:
            rank.answer(answer)

    outer = wire.run(
        lambda: wire.link.ask(MayStop(1), Proceed),
        as_supervisor,
        lambda: nested.append(wire.link.ask(AtTarget(False), EmergencyPlan)),
    )
    assert (outer, nested) == (Proceed(), [EmergencyPlan("nested")])


def test_what_a_handler_says_does_not_release_a_rank_that_may_stop(wire):
    def on_signal():
        wire.link.tell(Notice("told"))
        wire.link.ask(Notice("asked"), Proceed)
        wire.link.tell(Notice("done"))

    def as_supervisor(messages):
        next(messages)
        interrupt()
        for rank, message in messages:
            assert rank.awaits_answer == (message == Notice("asked"))
            if rank.awaits_answer:
                rank.answer(Proceed())
            if message == Notice("done"):
                rank.answer(Notice("only now"))
                return

    outer = wire.run(lambda: wire.link.ask(MayStop(1), Message), as_supervisor, on_signal)
    assert outer == Notice("only now")


@pytest.mark.parametrize(
    ("asked", "answer"), [(MayStop(1), Proceed()), (WantToLoad("model", 1, False), Turn(True))]
)
def test_a_rank_that_queues_twice_is_let_go_by_one_answer(wire, asked, answer):
    answers = []

    def ask():
        answers.append(wire.link.ask(asked, Message))

    def as_supervisor(messages):
        next(messages)
        interrupt()
        next(messages)[0].answer(answer)

    wire.run(ask, as_supervisor, ask)
    assert answers == [answer, answer]


def test_a_thread_is_answered_while_another_waits(wire):
    def ask(number):
        return wire.link.ask(Notice(str(number)), EmergencyPlan)

    def as_rank():
        with ThreadPoolExecutor(4) as pool:
            return list(pool.map(ask, range(100)))

    def as_supervisor(messages):
        for count, (rank, message) in enumerate(messages, 1):
            if message.text != "0":
                rank.answer(EmergencyPlan(message.text))
            if count == 100:
                rank.answer(EmergencyPlan("0"))
                return

    assert wire.run(as_rank, as_supervisor) == [EmergencyPlan(str(each)) for each in range(100)]


@pytest.mark.parametrize("handler_raises", [False, True])
def test_a_handler_may_cut_into_a_long_request(wire, handler_raises):
    answers = []

    def ask(text):
        answers.append(wire.link.ask(Notice(text), EmergencyPlan))

    def on_signal():
        ask("short")
        if handler_raises:
            raise TimeoutError

    def as_rank():
        with suppress(TimeoutError):
            ask(LARGER_THAN_A_SOCKET_BUFFER)
        ask("last")

    def as_supervisor(messages):
        for _ in ("the connection", "the first part of the request"):
            assert not list(wire.server.receive(PATIENCE_S))
        interrupt()
        for rank, message in messages:
            rank.answer(EmergencyPlan(message.text[:5]))
            if message.text == "last":
                return

    wire.run(as_rank, as_supervisor, on_signal)
    expected = ["short", "last"] if handler_raises else ["short", "xxxxx", "last"]
    assert answers == list(map(EmergencyPlan, expected))


def test_a_rank_goes_on_when_the_supervisor_goes(wire):
    def as_supervisor(messages):
        next(messages)[0].connection.shutdown(socket.SHUT_RDWR)

    assert wire.run(lambda: wire.link.ask(MayStop(1), Proceed), as_supervisor) is None
    assert not wire.link.active
