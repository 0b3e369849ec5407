"""Calls the user's command at each restart and ending, with the event as JSON on its stdin."""

import json
import os
import signal
import socket
import subprocess
from collections.abc import Callable

from safelaunch.journal.file import Journal
from safelaunch.journal.policy.history import History
from safelaunch.journal.policy.records import AttemptBegan, LaunchEnded, Record
from safelaunch.protocol.debug import log_swallowed, suppress

_TIMEOUT_S = 30  # the job waits for it


def event_of(record: Record, history: History) -> dict[str, object] | None:
    """`history` includes the record."""
    if not history.endings:
        return None
    if isinstance(record, LaunchEnded):
        own: dict[str, object] = {"event": "end", "cause": record.outcome}
    elif isinstance(record, AttemptBegan):
        own = {"event": "restart", "resumed_from": record.resumed_from, "changes": record.changes}
    else:
        return None
    last = history.endings[-1]
    return {
        "schema": 1,
        "script": history.opened.script if history.opened else None,
        "attempt": history.attempts,
        "cause": last.cause,
        "phase": last.phase,
        "rank": last.rank,
        "step": last.last_step,
        "peak_bytes": max(last.peak_bytes_by_phase.values(), default=0),
    } | own


def refusal_event(script: str) -> dict[str, object]:
    """The plan has refused the launch, so there is no run."""
    unknown = dict.fromkeys(("run", "phase", "rank", "step"))
    known = {"event": "end", "script": script, "attempt": 0, "cause": "refused", "peak_bytes": 0}
    return {"schema": 1, **known, **unknown}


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
            log_swallowed()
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
        log_swallowed()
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
