"""The store process: the only one of ours that imports torch outside the job.

Node 0 hosts torch.distributed's TCPStore. Its messages go to every other node, and theirs go to
it alone, so the traffic grows linearly. The store's calls block, hence the threads.
"""

import os
import queue
import resource
import socket
import sys
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import msgspec
import psutil
from torch.distributed import TCPStore

from safelaunch.multinode import channel
from safelaunch.multinode.channel import Channel, Event, Meeting, job_keys
from safelaunch.protocol.debug import log_swallowed, suppress

_FOREVER = timedelta(days=20)  # heartbeats bound every wait; the store counts in 32-bit ms
_HEARTBEAT, _GOODBYE = b"", b"goodbye"
_LONGEST_BEAT_S = 2
_RETRY_S = 0.1
_RETRY_AFTER_REFUSAL_S = 2
_LINGER_S = 5  # node 0's last words are lost with its store
_STORE_ERRORS = (RuntimeError, OSError, ValueError)


def _start(target: Callable[..., None], *args: object) -> None:
    threading.Thread(target=target, args=args, daemon=True).start()


def _first_line(error: Exception) -> str:
    return (str(error) or type(error).__name__).splitlines()[0][:200]


class Endpoint:
    def __init__(self, meeting: Meeting, emit: Callable[[Event], None]) -> None:
        self._meeting = meeting
        self._emit = emit
        self._channels: dict[int, Channel] = {}
        self._silence_s: dict[int, float] = {}
        self._outbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._has_said_goodbye = threading.Event()
        self._server: Any = None
        self._report("up", meeting.node)
        _start(self._host if meeting.node == 0 else self._visit)

    def send(self, message: bytes) -> None:
        self._outbox.put(message)

    def beat(self, every_s: float) -> None:
        """Silence is counted in beats, since time passes while a whole job is suspended."""
        self.send(_HEARTBEAT)
        timeout_s = self._meeting.timeout_s
        for node in list(self._channels):
            self._silence_s[node] = self._silence_s.get(node, 0) + every_s
            if self._silence_s[node] > timeout_s:
                self._lose(node, f"nothing has been heard from it for {timeout_s:g} s")

    def close(self) -> None:
        deadline_s = time.monotonic() + _LINGER_S
        if self._channels:
            self.send(_GOODBYE)
            self._has_said_goodbye.wait(_LINGER_S)
        while self._server and self._channels and time.monotonic() < deadline_s:
            time.sleep(0.005)

    def _report(self, kind: Any, node: int, text: str = "") -> None:
        self._emit(Event(kind, node, text, time.monotonic()))

    def _lose(self, node: int, why: str) -> None:
        if self._channels.pop(node, None):
            self._report("lost", node, why)

    def _connect(self, host: str) -> Any:
        # torch's own retries back off to many seconds.
        socket.create_connection((host, self._meeting.port), _LINGER_S).close()
        return TCPStore(host, self._meeting.port, None, False, _FOREVER)

    def _serve(self) -> Any:
        deadline_s = time.monotonic() + 2 * _LINGER_S  # the last launch's store may still linger
        while True:
            try:
                return TCPStore("127.0.0.1", self._meeting.port, None, True, _FOREVER, False)
            except _STORE_ERRORS:
                if time.monotonic() > deadline_s:
                    raise
                time.sleep(_RETRY_S)

    def _host(self) -> None:
        meeting = self._meeting
        keys = job_keys(meeting)
        try:
            self._server = self._serve()
            challenge = channel.open_meeting(self._server, meeting.job)
        except _STORE_ERRORS as error:
            log_swallowed()
            self._report("failed", 0, f"cannot listen on port {meeting.port}: {_first_line(error)}")
            return
        for node in range(1, meeting.nodes):
            _start(self._admit, node, challenge, keys)
        self._send_all(self._server)

    def _admit(self, node: int, challenge: bytes, keys: list[bytes]) -> None:
        try:
            store = self._connect("127.0.0.1")
            while not (found := channel.admit(store, self._meeting.job, node, challenge, keys)):
                self._report("stranger", node)
                keys = job_keys(self._meeting)  # a pod that starts later opens the files again
        except _STORE_ERRORS as error:
            log_swallowed()
            self._report("failed", 0, f"the store failed: {_first_line(error)}")
            return
        self._channels[node] = found
        self._listen(store, node, found)

    def _visit(self) -> None:
        meeting = self._meeting
        while True:
            # Node 0 may not be up yet, or its port may still be that of an earlier launch.
            with suppress(*_STORE_ERRORS):
                store, outgoing = self._connect(meeting.host), self._connect(meeting.host)
                challenge = channel.read_challenge(store, meeting.job)
                keys = job_keys(meeting)  # only now has node 0 made the files
                if found := channel.join(store, meeting.job, meeting.node, challenge, keys):
                    break
                self._report("stranger", 0)
                time.sleep(_RETRY_AFTER_REFUSAL_S)
            time.sleep(_RETRY_S)
        self._channels[0] = found
        _start(self._send_all, outgoing)
        self._listen(store, 0, found)

    def _listen(self, store: Any, node: int, source: Channel) -> None:
        self._report("joined", node)
        try:
            while (message := source.receive(store)) != _GOODBYE and node in self._channels:
                self._silence_s[node] = 0
                if message != _HEARTBEAT:
                    self._report("message", node, message.decode())
            self._lose(node, "its supervisor has gone")
        except _STORE_ERRORS as error:
            log_swallowed()
            self._lose(node, f"the connection failed ({_first_line(error)})")

    def _send_all(self, store: Any) -> None:
        with suppress(*_STORE_ERRORS):  # the listener fails too, and reports it
            message = None
            while message != _GOODBYE:
                message = self._outbox.get()
                for target in list(self._channels.values()):
                    target.send(store, message)
            store.num_keys()  # a round trip, since `set` does not wait for the store
        self._has_said_goodbye.set()


def _beat_while_responsive(endpoint: Endpoint, supervisor: psutil.Process, every_s: float) -> None:
    """A supervisor that is stopped, or stuck on a dead mount, must fall silent."""
    with suppress(psutil.Error):
        while True:
            time.sleep(every_s)
            if supervisor.status() in (psutil.STATUS_RUNNING, psutil.STATUS_SLEEPING):
                endpoint.beat(every_s)


def _write_events(events: "queue.SimpleQueue[Event]") -> None:
    with suppress(OSError):
        while True:
            sys.stdout.buffer.write(msgspec.json.encode(events.get()) + b"\n")
            sys.stdout.buffer.flush()


def allow_many_sockets() -> None:
    """Node 0 has four for each node."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def main() -> None:
    allow_many_sockets()
    meeting = msgspec.json.decode(sys.stdin.buffer.readline(), type=Meeting)
    events: queue.SimpleQueue[Event] = queue.SimpleQueue()
    endpoint = Endpoint(meeting, events.put)
    every_s = min(meeting.timeout_s / 5, _LONGEST_BEAT_S)
    _start(_write_events, events)
    _start(_beat_while_responsive, endpoint, psutil.Process(os.getppid()), every_s)
    for line in sys.stdin.buffer:  # it ends with the supervisor, however that ends
        endpoint.send(line.rstrip(b"\n"))
    endpoint.close()
    os._exit(0)  # the threads are blocked in the store


if __name__ == "__main__":
    main()
