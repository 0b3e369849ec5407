"""The heartbeat file, which is also a launch's claim on its run.

Each launch creates `heartbeat-N.json` with the next N, which only one can do, and the highest N
has the run. That needs no lock, link or rename.
"""

import json
import os
import re
import signal
import socket
import threading
import time
from collections.abc import Callable
from pathlib import Path

import msgspec

from safelaunch.errors import EXIT_UNFINISHED
from safelaunch.host import identity
from safelaunch.host.processes import boot_id
from safelaunch.journal.policy import liveness
from safelaunch.journal.policy.liveness import CONFIRMING_BEATS, HEARTBEAT_FORMAT, Heartbeat
from safelaunch.protocol.debug import log_swallowed, suppress

_NAME = re.compile(r"heartbeat-(\d+)\.json")
_PADDED_TO_BYTES = 512


def heartbeat_path(folder: Path, number: int) -> Path:
    return folder / f"heartbeat-{number}.json"


def _numbers(folder: Path) -> list[int]:
    """From a listing, since NFS may go on saying of a name that it does not exist."""
    with suppress(OSError):
        return [int(match[1]) for match in map(_NAME.fullmatch, os.listdir(folder)) if match]
    return []


def read_claim(folder: Path, number: int) -> bytes:
    """Opening a file makes NFS ask the server, which a `stat` does not."""
    with suppress(OSError):
        return heartbeat_path(folder, number).read_bytes()
    return b""


def latest_claim(folder: Path) -> tuple[int, bytes]:
    """Its number, which is 0 if there is none, and its contents."""
    number = max(_numbers(folder), default=0)
    return number, read_claim(folder, number) if number else b""


def parse_heartbeat(data: bytes) -> Heartbeat | None:
    with suppress(ValueError, msgspec.ValidationError):
        heartbeat = msgspec.convert(json.loads(data), Heartbeat)
        if heartbeat.format == HEARTBEAT_FORMAT and heartbeat.every_s > 0:
            return heartbeat
    return None


def overwrite(path: Path, value: msgspec.Struct, block_bytes: int, may_create: bool = True) -> None:
    """In place and padded, so that a full disk does not stop it."""
    data = json.dumps(msgspec.to_builtins(value)).encode()
    # Closed each time, which is when NFS and object stores send it.
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT * may_create, 0o666)
    try:
        blocks = (len(data) + 64) // block_bytes + 1
        size_bytes = max(os.fstat(descriptor).st_size, blocks * block_bytes)
        os.write(descriptor, data.ljust(size_bytes - 1) + b"\n")
    finally:
        os.close(descriptor)


def start_thread(name: str, work: Callable[[], None]) -> threading.Thread | None:
    """None at the limit of processes."""
    thread = threading.Thread(target=work, name=name, daemon=True)
    # The thread inherits the mask, and must take none of the signals that we poll for.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        thread.start()
    except RuntimeError:
        log_swallowed()
        return None
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return thread


def _elapsed_s() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)  # goes on while the machine sleeps


class Claim:
    """Beats from a thread, so that a supervisor which is busy for an hour stays alive."""

    def __init__(self, folder: Path, number: int, say: Callable[[str], None]) -> None:
        """Raises FileExistsError if another launch was first."""
        self._folder, self._number, self._say = folder, number, say
        self._path = heartbeat_path(folder, number)
        try:
            os.close(os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666))
        except FileExistsError:
            raise
        except OSError:  # a full disk must not keep the run from going on
            log_swallowed()
        self._heartbeat = Heartbeat(
            HEARTBEAT_FORMAT,
            socket.gethostname(),
            os.getpid(),
            time.time(),
            liveness.BEAT_EVERY_S,
            boot_id=boot_id(),
            pid_scope=identity.pid_scope(),
            start_ticks=identity.start_ticks(os.getpid()),
            folder=os.path.realpath(folder),
        )
        self._beat_s = _elapsed_s()
        self._writing = threading.Lock()
        self._closed = threading.Event()

    def _write(self, **changes: bool) -> None:
        last = self._heartbeat
        self._heartbeat = msgspec.structs.replace(
            last, time_s=time.time(), count=last.count + 1, **changes
        )
        with suppress(OSError):
            overwrite(self._path, self._heartbeat, _PADDED_TO_BYTES)

    def _is_superseded(self) -> bool:
        return max(_numbers(self._folder), default=0) > self._number

    def begin(self, has_local_lock: bool, previous: bytes) -> bool:
        """False if the previous holder has beaten since `previous`, or a later launch has come.

        Each side writes and then reads, so at least one of two rivals sees the other.
        """
        self._write(has_local_lock=has_local_lock)
        if self._is_superseded() or read_claim(self._folder, self._number - 1) != previous:
            return False
        for number in _numbers(self._folder):
            if number < self._number:
                with suppress(OSError):
                    heartbeat_path(self._folder, number).unlink()
        start_thread("heartbeat", self._keep_beating)  # without it, `confirm` still beats
        return True

    def withdraw(self) -> None:
        with suppress(OSError):
            self._path.unlink()

    def _keep_beating(self) -> None:
        while not self._closed.wait(self._heartbeat.every_s):
            self._beat()

    def _beat(self, **changes: bool) -> None:
        with self._writing:
            if self._closed.is_set():
                return
            began_s = _elapsed_s()
            self._write(**changes)
            if self._is_superseded():
                self._give_way()
            self._beat_s = began_s

    def _give_way(self) -> None:
        """As if killed: the job dies with us, and no tidying up touches the other's files."""
        try:
            self.withdraw()
            other = parse_heartbeat(latest_claim(self._folder)[1])
            self._say(
                f"a launch {f'on {other.host} ' if other else ''}has taken over run "
                f"{self._folder.name}: ending this one, with no save\n"
                f"this launch gave no sign of life for {_elapsed_s() - self._beat_s:.0f} s"
            )
        finally:
            os._exit(EXIT_UNFINISHED)

    def confirm(self) -> None:
        """Before acting on the run's files. After a suspension, it may be another launch's."""
        if _elapsed_s() - self._beat_s > (CONFIRMING_BEATS - 1) * self._heartbeat.every_s:
            self._beat()

    def announce_stop(self, is_stopping: bool) -> None:
        if is_stopping != self._heartbeat.is_stopping:
            self._beat(is_stopping=is_stopping)

    def close(self) -> None:
        self._closed.set()
        with self._writing:
            if not self._is_superseded():
                self._write(has_ended=True)
