"""Calls the user's command at each restart and ending, with the event as JSON on its stdin."""

import json
import os
import shutil
import signal
import socket
import subprocess
from collections.abc import Callable
from typing import BinaryIO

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


def _call(command: str, line: bytes, output: BinaryIO) -> str | None:
    """Returns what went wrong."""
    with subprocess.Popen(
        command,
        shell=True,
        stdin=subprocess.PIPE,
        stdout=output,
        stderr=output,
        start_new_session=True,
        preexec_fn=lambda: signal.pthread_sigmask(signal.SIG_SETMASK, ()),
    ) as process:
        try:
            process.communicate(line, _TIMEOUT_S)
        except subprocess.TimeoutExpired:
            log_swallowed()
            with suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)
            return f"the --on-event command was ended after {_TIMEOUT_S} s"
    return f"the --on-event command exited {process.returncode}" if process.returncode else None


def _show(output: BinaryIO) -> bool:
    """Whether there was any. It goes to stderr: the job's stdout is the job's alone."""
    if not (size_bytes := output.seek(0, os.SEEK_END)):
        return False
    is_mid_line = os.pread(output.fileno(), 1, size_bytes - 1) != b"\n"
    output.seek(0)
    with suppress(OSError), open(2, "wb", closefd=False) as stderr:
        shutil.copyfileobj(output, stderr)
        stderr.write(b"\n" * is_mid_line)
    return True


def notify(
    command: str,
    event: dict[str, object],
    say: Callable[[str], None],
    repeat_verdict: Callable[[], None],
) -> None:
    line = json.dumps(event | {"host": socket.gethostname()}).encode() + b"\n"
    has_printed = False
    try:
        # The disk may be full, and a pipe would break under what the command leaves running.
        with open(os.memfd_create("on-event"), "r+b") as output:
            problem = _call(command, line, output)
            has_printed = _show(output)
    except OSError as error:
        log_swallowed()
        problem = f"cannot start the --on-event command: {error.strerror}"
    if problem:
        say(problem)
    if has_printed and event["event"] == "end":
        repeat_verdict()


class Notifier:
    def __init__(
        self,
        command: str,
        journal: Journal,
        say: Callable[[str], None],
        repeat_verdict: Callable[[], None],
    ) -> None:
        self._command = command
        self._journal = journal
        self._say = say
        self._repeat_verdict = repeat_verdict
        journal.observers.append(self._observe)

    def _observe(self, record: Record) -> None:
        if event := event_of(record, self._journal.history):
            event["run"] = self._journal.folder.name
            notify(self._command, event, self._say, self._repeat_verdict)

    def close(self) -> None:
        self._journal.observers.remove(self._observe)
