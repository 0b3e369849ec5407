"""A supervisor's end of its store process."""

import os
import select
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import msgspec

from safelaunch.peers.wire import Event, Meeting

_EXIT_TIMEOUT_S = 10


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
            [sys.executable, "-m", "safelaunch.peers.store"],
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
