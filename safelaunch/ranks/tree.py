"""The job's processes: starting the launcher, adopting orphans, and ending them all."""

import ctypes
import os
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import psutil

from safelaunch.errors import UsageError
from safelaunch.host.processes import name_of
from safelaunch.protocol.debug import suppress

_PR_SET_CHILD_SUBREAPER = 36
# The kernel then takes any process of the job before us. Raising it needs no privilege.
_OOM_SCORE_RAISE = 100
_KILL_WORTH_A_LINE_S = 20  # a large job takes seconds to give back its memory
_KILL_TIMEOUT_S = 100  # a process in a device driver or on a hung mount may never die


class ProcessTree:
    """The launcher stays in our process group, so the terminal treats it as it would without us."""

    def __init__(self, note_running: Callable[[bool], None] = lambda _: None) -> None:
        self._note_running = note_running
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        # The janitor, and whatever a shell started before it replaced itself with us.
        self._not_the_jobs = set(psutil.Process().children())
        self._launcher: subprocess.Popen[bytes] | None = None
        self.statuses: dict[int, int] = {}

    def start(
        self, argv: Sequence[str], environ: Mapping[str, str], join: Callable[[], None]
    ) -> int:
        def prepare() -> None:
            signal.pthread_sigmask(signal.SIG_SETMASK, ())
            join()
            with suppress(OSError):
                score = Path("/proc/self/oom_score_adj")
                score.write_text(str(min(1000, int(score.read_text()) + _OOM_SCORE_RAISE)))

        self.statuses.clear()
        try:
            self._launcher = subprocess.Popen(
                argv, env=environ, close_fds=False, preexec_fn=prepare
            )
        except OSError as error:
            raise UsageError(f"cannot start {argv[0]}: {error.strerror}") from error
        self._note_running(True)
        return self._launcher.pid

    def reap(self) -> None:
        with suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                self.statuses[ended[0]] = os.waitstatus_to_exitcode(ended[1])
        if self._launcher:
            self._launcher.returncode = self.statuses.get(self._launcher.pid)

    def members(self) -> list[psutil.Process]:
        found = psutil.Process().children(recursive=True)
        excluded = set(self._not_the_jobs)
        for process in () if excluded.issuperset(found) else self._not_the_jobs:
            with suppress(psutil.Error):
                excluded.update(process.children(recursive=True))
        return [each for each in found if each not in excluded]

    def names(self) -> list[str]:
        names = set()
        for process in self.members():
            with suppress(psutil.Error):
                names.add(process.name())
        return sorted(names)

    def send(self, signal_number: int, *, only_our_group: bool = False) -> bool:
        """Signal the job's processes. False if there are none."""
        members = self.members()
        for process in members:
            with suppress(psutil.Error, OSError):
                if not only_our_group or os.getpgid(process.pid) == os.getpgrp():
                    process.send_signal(signal_number)
        return bool(members)

    def kill(self, say: Callable[[str], None]) -> None:
        if not self._dies_within(_KILL_WORTH_A_LINE_S):
            self._wait_for_survivors(say)
        self._note_running(False)

    def _wait_for_survivors(self, say: Callable[[str], None]) -> None:
        say(f"waiting up to {_KILL_TIMEOUT_S} s for SIGKILL to end {self._survivors()}")
        if not self._dies_within(_KILL_TIMEOUT_S):
            say(
                f"SIGKILL has not ended {self._survivors()}\n"
                "it is probably stuck in a driver or on a mount, and keeps any GPU memory that it "
                "holds: see `nvidia-smi` and `dmesg`"
            )
            self._not_the_jobs.update(self.members())  # or each later attempt would wait again

    def _dies_within(self, timeout_s: float) -> bool:
        deadline_s = time.monotonic() + timeout_s
        self.reap()
        while self.send(signal.SIGKILL):
            if time.monotonic() > deadline_s:
                return False
            time.sleep(0.01)
            self.reap()
        return True

    def _survivors(self) -> str:
        return ", ".join(f"pid {each.pid} ({name_of(each.pid)})" for each in self.members())
