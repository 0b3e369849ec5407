"""One answer for all nodes. Each sends node 0 its offer, and node 0 sends all of them the verdict.

Every node hears the same verdicts in the same order. There is no election and no recovery: the
loss of any node ends the launch.
"""

import math
import os
import select
import signal
import subprocess
import sys
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Protocol, cast

import msgspec

from safelaunch.multinode.channel import Event, Meeting
from safelaunch.multinode.policy.agreement import Left, Offer, OfferT, Post, Topic, lost_node
from safelaunch.protocol.debug import log_swallowed, suppress

_EXIT_TIMEOUT_S = 10

_Key = tuple[type[Offer], Topic]
_WAIT_S = 0.1
_MOST_VERDICTS_KEPT = 4096  # a verdict is acted on within moments, and a run may last for months


def _shield() -> None:
    """Slurm signals every process of a job, and the nodes must still agree on a last save."""
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)


class StoreLine:
    def __init__(self, meeting: Meeting) -> None:
        self._node = meeting.node
        its_input, self._output = os.pipe()
        self._input, its_output = os.pipe()
        self._process = subprocess.Popen(
            [sys.executable, "-m", "safelaunch.multinode.store"],
            stdin=its_input,
            stdout=its_output,
            stderr=subprocess.DEVNULL,
            cwd=Path(__file__).parents[2],
            env=os.environ | {"OMP_NUM_THREADS": "1", "TORCH_CPP_LOG_LEVEL": "FATAL"},
            start_new_session=True,
            preexec_fn=_shield,
        )
        os.close(its_input)
        os.close(its_output)
        self._unread = b""
        self._has_ended = self._has_joined = False
        self.send(msgspec.json.encode(meeting))

    def fileno(self) -> int:
        return self._input

    def send(self, message: bytes) -> None:
        data = message + b"\n"
        with suppress(OSError):  # `receive` reports its death
            while data:
                data = data[os.write(self._output, data) :]

    def receive(self, timeout_s: float) -> list[Event]:
        if self._has_ended:
            time.sleep(timeout_s)
            return []
        poller = select.poll()
        poller.register(self._input, select.POLLIN)
        if not poller.poll(timeout_s * 1000):
            return []
        if not (data := os.read(self._input, 1 << 20)):
            self._has_ended = True
            why = "the process that talks to the other nodes has died, or cannot import torch"
            return [Event("failed", self._node, why, time.monotonic())]
        *lines, self._unread = (self._unread + data).split(b"\n")
        events = []
        for line in lines:
            with suppress(msgspec.MsgspecError):  # something printed during an import
                events.append(msgspec.json.decode(line, type=Event))
        self._has_joined |= any(event.kind == "joined" for event in events)
        return events

    def close(self) -> None:
        os.close(self._output)
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_TIMEOUT_S if self._has_joined else 0)
        self._process.kill()
        self._process.wait()
        os.close(self._input)


class Line(Protocol):
    def send(self, message: bytes) -> None: ...

    def receive(self, timeout_s: float) -> list[Event]: ...


class NodeLeftError(Exception):
    def __init__(self, left: Left) -> None:
        self.left = left


class Coordinator:
    def __init__(self, line: Line, node: int, nodes: int) -> None:
        self._line = line
        self.node, self.nodes = node, nodes
        self.up_since_s: float | None = None
        self.joined: set[int] = set()
        self.strangers: set[int] = set()  # callers who claimed these numbers, without the secret
        self.left: Left | None = None
        self._has_lost_node_0 = False
        self._news: dict[type[Offer], deque[Topic]] = defaultdict(lambda: deque(maxlen=64))
        self._offers: dict[_Key, dict[int, Offer]] = {}  # on node 0
        self._deadlines_s: dict[_Key, float] = {}
        self._verdicts: dict[_Key, tuple[Offer, float]] = {}

    def offer(self, topic: Topic, offer: Offer) -> None:
        post = Post(topic, offer)  # type: ignore[arg-type]
        if self.node == 0:
            self._collect(0, post, time.monotonic())
        else:
            self._line.send(msgspec.json.encode(post))

    def verdict(self, topic: Topic, kind: type[OfferT]) -> OfferT | None:
        found = self._verdicts.get((kind, topic))
        return cast(OfferT, found[0]) if found else None

    def take_news(self, kind: type[Offer]) -> Iterator[Topic]:
        """The topics of the notices that have come since the last call."""
        while self._news[kind]:
            yield self._news[kind].popleft()

    def wait_for_node_0_to_go(self, is_interrupted: Callable[[], object]) -> None:
        while not (self._has_lost_node_0 or is_interrupted()):
            self.poll(_WAIT_S)

    def heard_s(self, topic: Topic, kind: type[Offer]) -> float:
        """About the same moment on every node, whatever their clocks say."""
        return self._verdicts[kind, topic][1]

    def wait(
        self, topic: Topic, kind: type[OfferT], meanwhile: Callable[[], None] = lambda: None
    ) -> OfferT:
        while (verdict := self.verdict(topic, kind)) is None:
            if self.left:
                raise NodeLeftError(self.left)
            meanwhile()
            self.poll(_WAIT_S)
        return verdict

    def agree(
        self, topic: Topic, offer: OfferT, meanwhile: Callable[[], None] = lambda: None
    ) -> OfferT:
        self.offer(topic, offer)
        return self.wait(topic, type(offer), meanwhile)

    def poll(self, timeout_s: float = 0) -> None:
        for event in self._line.receive(timeout_s):
            match event.kind:
                case "up":
                    self.up_since_s = event.time_s
                case "joined":
                    self.joined.add(event.node)
                case "stranger":
                    self.strangers.add(event.node)
                case "message":
                    self._hear(event)
                case _:
                    self._lose(event.node, event.text)
        for key, deadline_s in list(self._deadlines_s.items()):
            if time.monotonic() > deadline_s:
                self._decide(key)

    def _hear(self, event: Event) -> None:
        try:
            post = msgspec.json.decode(event.text, type=Post)
        except msgspec.MsgspecError as error:
            log_swallowed()
            self._lose(event.node, f"it sent what this safelaunch cannot accept ({error})")
            return
        if self.node == 0:
            self._collect(event.node, post, event.time_s)
        else:
            self._accept(post, event.time_s)

    def _lose(self, node: int, why: str) -> None:
        if self.node == 0:
            self.offer((), lost_node(node, why))
        else:
            self._has_lost_node_0 = True
            self.left = self.left or lost_node(node, why)

    def _collect(self, node: int, post: Post, time_s: float) -> None:
        kind = type(post.offer)
        if (key := (kind, post.topic)) in self._verdicts:
            return
        self._offers.setdefault(key, {})[node] = post.offer
        if kind.is_notice or len(self._offers[key]) == self.nodes:
            self._decide(key)
        elif kind.patience_s < math.inf:
            self._deadlines_s.setdefault(key, time_s + kind.patience_s)

    def _decide(self, key: _Key) -> None:
        kind, topic = key
        offers = [offer for _, offer in sorted(self._offers.pop(key).items())]
        self._deadlines_s.pop(key, None)
        is_complete = kind.is_notice or len(offers) == self.nodes
        post = Post(topic, kind.combine(offers) if is_complete else kind())  # type: ignore[arg-type]
        self._line.send(msgspec.json.encode(post))
        self._accept(post, time.monotonic())

    def _accept(self, post: Post, time_s: float) -> None:
        self._verdicts[type(post.offer), post.topic] = post.offer, time_s
        if len(self._verdicts) > _MOST_VERDICTS_KEPT:
            del self._verdicts[next(iter(self._verdicts))]
        if post.offer.is_notice:
            self._news[type(post.offer)].append(post.topic)
        if isinstance(post.offer, Left):
            self.left = self.left or post.offer
