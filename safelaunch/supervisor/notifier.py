"""Calls the user's command at each restart and ending, with the event as JSON on its stdin."""

import json
import os
import signal
import socket
import subprocess
from collections.abc import Callable
from contextlib import suppress

from safelaunch.journal import Journal
from safelaunch.policy.events import event_of
from safelaunch.policy.records import Record

_TIMEOUT_S = 30  # the job waits for it


def _call(command: str, line: bytes, say: Callable[[str], None]) -> None:
    with subprocess.Popen(
        command,
        shell=True,
        stdin=subprocess.PIPE,
        stdout=2,  # the job's stdout is the job's alone
        start_new_session=True,
        preexec_fn=lambda: signal.pthread_sigmask(signal.SIG_SETMASK, ()),
    ) as process:
        try:
            process.communicate(line, _TIMEOUT_S)
        except subprocess.TimeoutExpired:
            with suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)
            say(f"the --on-event command was ended after {_TIMEOUT_S} s")
            return
    if process.returncode:
        say(f"the --on-event command exited {process.returncode}")


def notify(command: str, event: dict[str, object], say: Callable[[str], None]) -> None:
    try:
        _call(command, json.dumps(event | {"host": socket.gethostname()}).encode() + b"\n", say)
    except OSError as error:
        say(f"cannot start the --on-event command: {error.strerror}")


class Notifier:
    def __init__(self, command: str, journal: Journal, say: Callable[[str], None]) -> None:
        self._command = command
        self._journal = journal
        self._say = say
        journal.observers.append(self._observe)

    def _observe(self, record: Record) -> None:
        if event := event_of(record, self._journal.history):
            notify(self._command, event | {"run": self._journal.folder.name}, self._say)

    def close(self) -> None:
        self._journal.observers.remove(self._observe)
