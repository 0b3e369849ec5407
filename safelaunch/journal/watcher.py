"""Telling live runs from dead ones, and waiting where only time can tell."""

import functools
import os
import signal
import socket
import time
from collections.abc import Callable
from pathlib import Path

from msgspec import Struct

from safelaunch.errors import SafelaunchError
from safelaunch.host import identity, mounts
from safelaunch.host.processes import boot_id, is_running
from safelaunch.journal.file import JOURNAL_NAME
from safelaunch.journal.heartbeat import latest_claim, parse_heartbeat
from safelaunch.journal.policy import liveness
from safelaunch.journal.policy.history import History
from safelaunch.journal.policy.liveness import Heartbeat, Liveness, Sighting, judge, patience_s
from safelaunch.protocol import locks
from safelaunch.protocol.debug import suppress
from safelaunch.wording import signal_name

_POLL_S = 0.25
# Where the supervisor has blocked these, they are pending. Elsewhere they end a wait by themselves.
_STOP_SIGNALS = {
    signal.SIGINT,
    signal.SIGTERM,
    signal.SIGHUP,
    signal.SIGQUIT,
    signal.SIGUSR1,
    signal.SIGUSR2,
}


class InterruptedWaitError(SafelaunchError):
    def __init__(self, number: int) -> None:
        super().__init__(f"stopped by {signal_name(number)}")
        self.exit_status = 128 + number


class Look(Struct, frozen=True):
    liveness: Liveness
    claim: tuple[int, bytes]
    sighting: Sighting | None = None


def written_s(path: Path) -> float:
    with suppress(OSError), open(path, "rb") as file:  # opened, or NFS answers from its cache
        return os.fstat(file.fileno()).st_mtime
    return 0.0


def _may_outlive_holder(folder: Path, host: str) -> bool:
    """An NFSv3 server keeps a crashed client's lock until that client is back. NFSv4 is `nfs4`."""
    return host != socket.gethostname() and mounts.file_system_of(folder.resolve()) == "nfs"


def pause() -> None:
    if pending := signal.sigpending() & _STOP_SIGNALS:
        raise InterruptedWaitError(min(pending))
    time.sleep(_POLL_S)


class RunWatcher:
    """Remembers how long each heartbeat has stood still."""

    def __init__(self, say: Callable[[str], None] = lambda _: None) -> None:
        self._say = say
        self._seen: dict[tuple[Path, int], tuple[Heartbeat, float, bool]] = {}
        # Asked once for a thousand runs.
        self._is_local = functools.cache(mounts.is_local)
        self._boot_id = boot_id()

    def _sighting(
        self, folder: Path, heartbeat: Heartbeat, is_alive: bool | None, is_same_kernel: bool
    ) -> Sighting:
        key = folder, heartbeat.format
        last, since_s, has_changed = self._seen.get(key, (heartbeat, time.monotonic(), False))
        if last != heartbeat:
            since_s, has_changed = time.monotonic(), True
        self._seen[key] = heartbeat, since_s, has_changed
        is_open = is_alive is None and not heartbeat.has_ended
        may_probe = is_open and heartbeat.has_local_lock and self._is_local(folder.parent)
        return Sighting(
            heartbeat,
            time.time(),
            is_alive,
            locks.is_locked(folder / JOURNAL_NAME) if may_probe else None,
            is_same_kernel,
            time.monotonic() - since_s,
            has_changed,
        )

    def by_heartbeat(self, folder: Path, heartbeat: Heartbeat) -> Sighting:
        if heartbeat.has_ended:
            return Sighting(heartbeat, time.time())
        is_same_kernel = bool(heartbeat.boot_id) and heartbeat.boot_id == self._boot_id
        is_alive = identity.is_alive(heartbeat.pid_scope, heartbeat.pid, heartbeat.start_ticks)
        if is_alive and heartbeat.folder != os.path.realpath(folder):
            is_alive = None
        return self._sighting(folder, heartbeat, is_alive, is_same_kernel)

    def _by_journal(self, folder: Path, history: History, is_lock_free: bool) -> Sighting:
        """Release 0.1 has no heartbeat, and touches its journal instead. So does a full disk."""
        launch = history.launches[-1]
        heartbeat = Heartbeat(
            0,
            launch.host,
            launch.pid,
            written_s(folder / JOURNAL_NAME),
            liveness.BEAT_EVERY_S,
            has_local_lock=True,
            has_ended=history.outcome is not None,
        )
        is_here = launch.host == socket.gethostname()
        # A restarted container gives its new supervisor the old one's pid.
        is_gone = is_lock_free or launch.pid == os.getpid() or not is_running(launch.pid)
        return self._sighting(folder, heartbeat, False if is_here and is_gone else None, False)

    def look(self, folder: Path, history: History) -> Look:
        """Does not wait."""
        claim = latest_claim(folder)
        heartbeat, launch = parse_heartbeat(claim[1]), next(reversed(history.launches), None)
        sighting = self.by_heartbeat(folder, heartbeat) if heartbeat else None
        is_released = not (launch and launch.has_heartbeat)
        if sighting and (judge(sighting) is not Liveness.DEAD or not is_released):
            return Look(judge(sighting), claim, sighting)
        is_locked = None
        if is_released or self._is_local(folder.parent):
            is_locked = locks.is_locked(folder / JOURNAL_NAME)
        if is_locked and not (launch and _may_outlive_holder(folder, launch.host)):
            return Look(Liveness.LIVE, claim)
        if (sighting and not is_locked) or launch is None:
            return Look(Liveness.DEAD, claim, sighting)
        sighting = self._by_journal(folder, history, is_locked is False)
        return Look(judge(sighting), claim, sighting)

    def settle(self, folder: Path, history: History) -> Look:
        """Waits until the run is known to be live or dead, for at most `patience_s`."""
        look, is_said = self.look(folder, history), False
        while look.sighting and look.liveness not in (Liveness.LIVE, Liveness.DEAD):
            sighting = look.sighting
            if not is_said:
                is_said = True
                self._say(
                    f"run {folder.name} may still be running on {sighting.heartbeat.host}: waiting "
                    f"up to {patience_s(sighting) - sighting.unchanged_s:.0f} s for its heartbeat"
                )
            pause()
            look = self.look(folder, history)
        return look
