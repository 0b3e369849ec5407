"""Signals sent to us. They are blocked and polled, so that no work happens in a handler."""

import signal
from collections.abc import Iterator
from dataclasses import dataclass

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_PASSED_ON = (signal.SIGUSR1, signal.SIGUSR2)
_SI_KERNEL = 0x80


@dataclass(frozen=True)
class Received:
    number: int
    from_terminal: bool  # then the launcher has it too


class Signals:
    def __init__(self) -> None:
        # What our parent ignored, as nohup does, stays ignored for us and for the job.
        watched = (*STOP_SIGNALS, *_PASSED_ON)
        self._watched = {each for each in watched if signal.getsignal(each) != signal.SIG_IGN}
        signal.pthread_sigmask(signal.SIG_BLOCK, self._watched)

    def wait_for_stop(self, timeout_s: float) -> int | None:
        """Between attempts, where every signal that we watch means stop."""
        info = signal.sigtimedwait(self._watched, timeout_s)
        return info.si_signo if info else None

    def take(self) -> Iterator[Received]:
        while info := signal.sigtimedwait(self._watched, 0):
            # A hang-up from the kernel may have reached the session's leader alone.
            is_keystroke = info.si_code == _SI_KERNEL and info.si_signo != signal.SIGHUP
            yield Received(info.si_signo, is_keystroke)
