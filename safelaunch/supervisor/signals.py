"""Signals sent to us, which are blocked and polled, and the job's processes that defer theirs."""

import os
import signal
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace

import psutil

from safelaunch.causes import STOP_REQUEST
from safelaunch.host import processes
from safelaunch.journal.policy.history import History
from safelaunch.protocol import Phase
from safelaunch.protocol.debug import suppress
from safelaunch.ranks.registry import RankRegistry
from safelaunch.ranks.server import Rank
from safelaunch.ranks.tree import ProcessTree
from safelaunch.supervisor.policy import STOP_SIGNALS, Route, Signalled

_PASSED_ON = (signal.SIGUSR1, signal.SIGUSR2)
_SI_KERNEL = 0x80
_LOOK_FOR_REQUEST_EVERY_S = 0.25

# A launcher's SIGTERM follows a rank's failure, which we may hear of a moment later.
_SETTLING_S = 0.3
# A rank that waits inside a collective or a CUDA sync runs no handler, where without ours it
# would have died.
_KILL_AFTER_FAILURE_S = 5


class Signals:
    def __init__(self) -> None:
        self.is_stop_wanted: Callable[[], bool] = lambda: False  # from another terminal
        # What our parent ignored, as nohup does, stays ignored for us and for the job.
        watched = (*STOP_SIGNALS, *_PASSED_ON)
        self._watched = {each for each in watched if signal.getsignal(each) != signal.SIG_IGN}
        signal.pthread_sigmask(signal.SIG_BLOCK, self._watched)

    def wait_for_stop(self, timeout_s: float) -> int | None:
        """Between attempts, where every signal that we watch means stop."""
        deadline_s = time.monotonic() + timeout_s
        while not self.is_stop_wanted():
            wait_s = min(max(0, deadline_s - time.monotonic()), _LOOK_FOR_REQUEST_EVERY_S)
            if info := signal.sigtimedwait(self._watched, wait_s):
                return info.si_signo
            if time.monotonic() >= deadline_s:
                return None
        return STOP_REQUEST

    def take(self) -> Iterator[Signalled]:
        while info := signal.sigtimedwait(self._watched, 0):
            # A hang-up from the kernel may have reached the session's leader alone.
            is_keystroke = info.si_code == _SI_KERNEL and info.si_signo != signal.SIGHUP
            yield Signalled(info.si_signo, is_keystroke)


class SignalDeferral:
    def __init__(self, registry: RankRegistry) -> None:
        self.was_interrupted = False  # a script may then catch KeyboardInterrupt, and save
        self._registry = registry
        self._deferring: list[Rank] = []  # launchers before their ranks
        self._let_through: list[Rank] = []  # ranks that are to defer no more
        self._taken: dict[Rank, int] = {}
        self._failed_s: float | None = None
        self._deferred_s: float | None = None

    def ranks(self) -> list[Rank]:
        return [each for each in self._deferring if each.info and each.is_connected]

    def covers(self, pid: int, number: int) -> bool:
        return any(each.pid == pid for each in self._without_handler(number))

    def that_handle(self, number: int) -> list[Rank]:
        """Scripts and drivers with a handler of their own. A launcher's does not count."""
        return [
            each for each in self._deferring if each.slot and each.slot.own_handlers >> number & 1
        ]

    def ranks_that_handle(self, number: int) -> list[Rank]:
        return [each for each in self.that_handle(number) if each.info]

    def _without_handler(self, number: int) -> list[Rank]:
        return [each for each in self._deferring if each not in self.that_handle(number)]

    def tick(self, now_s: float, *, are_wanted: bool) -> None:
        self._taken.clear()
        if self._registry.failures():
            self._after_failure(now_s)
            return
        self._failed_s = None
        if not are_wanted:
            return
        for rank in self._registry.ranks():
            if (
                rank.step is not None
                and rank.is_connected
                and rank not in (*self._deferring, *self._let_through)
            ):
                self._defer_in(rank)
        if self._deferring and not self.ranks():
            self.stop_deferring()

    def _defer_in(self, rank: Rank) -> None:
        lineage, pid = [rank], rank.pid
        while (pid := processes.parent_of(pid)) not in (0, os.getpid()):
            lineage[:0] = self._registry.processes_with(pid)
        for each in lineage:
            if each.slot and each not in self._deferring:
                each.slot.defers_signals = 1
                self._deferring.append(each)

    def _after_failure(self, now_s: float) -> None:
        if self._deferring:
            self.let_through()
        if any(not each.is_connected for each in self._registry.ranks()):
            self._failed_s = self._failed_s or now_s
            if now_s > self._failed_s + _KILL_AFTER_FAILURE_S:
                stuck = [
                    each
                    for each in {*self._let_through, *self._with_only_our_handlers()}
                    if each.is_connected and each.phase != Phase.FINAL
                ]
                self.send(stuck, signal.SIGKILL)

    def _with_only_our_handlers(self) -> list[Rank]:
        """A rank has them from its first step, whether or not it defers."""
        if self.was_interrupted or self._registry.launcher_is_the_job:
            return []
        stepping = (each for each in self._registry.ranks() if each.step is not None)
        return [each for each in stepping if each.slot and not each.slot.own_handlers]

    def let_through(self) -> None:
        """Including what has been held back so far."""
        self._let_through = self.ranks()
        self.stop_deferring(repeat_deferred=True)

    def deferred_signal(self, now_s: float) -> int:
        """One that was sent to the job, and not to us."""
        slots = [each.slot for each in self._deferring if each.slot]
        if not (number := max((slot.deferred_signal for slot in slots), default=0)):
            self._deferred_s = None
            return 0
        self._deferred_s = self._deferred_s or now_s
        return number if now_s >= self._deferred_s + _SETTLING_S else 0

    def take_deferred(self) -> None:
        """They are remembered here until the next look, in case they are let through."""
        for each in self._deferring:
            if each.slot:
                self._taken[each], each.slot.deferred_signal = each.slot.deferred_signal, 0

    def stop_deferring(self, repeat_deferred: bool = False) -> None:
        for each in self._deferring:
            if each.slot:
                each.slot.defers_signals = 0
                number = each.slot.deferred_signal or self._taken.get(each)
                each.slot.deferred_signal = 0
                if number and repeat_deferred:
                    self.send([each], number)
        self._deferring.clear()

    def hand_over(self, ranks: Collection[Rank], number: int) -> None:
        """The launchers go on deferring, so that their own deadlines do not begin."""
        for rank in ranks:
            if rank.slot:
                rank.slot.defers_signals = 0
        self.send(ranks, number)

    @staticmethod
    def send(ranks: Collection[Rank], number: int) -> None:
        for rank in ranks:
            if rank.is_connected:
                with suppress(OSError):
                    os.kill(rank.pid, number)

    def kill_all(self, number: int) -> None:
        """Launchers first, or they would report their ranks' deaths as failures."""
        workers = []
        for rank in self.ranks():
            with suppress(psutil.Error):
                workers += psutil.Process(rank.pid).children()
        workers = [each for each in workers if processes.is_fork_of_parent(each.pid)]
        self.send(self._without_handler(number), signal.SIGKILL)
        for worker in workers:
            with suppress(psutil.Error):
                worker.kill()


class JobSignals:
    """Turns the signals of one attempt into events, and sends each where it is to go."""

    def __init__(
        self,
        signals: Signals,
        tree: ProcessTree,
        registry: RankRegistry,
        history: History,
        oom_killer: Callable[[], str | None],
    ) -> None:
        self._signals = signals
        self._tree = tree
        self._registry = registry
        self._history = history
        self._oom_killer = oom_killer
        self._deferral = SignalDeferral(registry)

    def are_deferred(self) -> bool:
        return bool(self._deferral.ranks())

    def ranks_have_handler(self, number: int) -> bool:
        return bool(number and self._deferral.ranks_that_handle(number))

    def take(self, now_s: float, *, should_defer: bool) -> list[Signalled]:
        deferral, registry = self._deferral, self._registry
        deferral.tick(now_s, are_wanted=should_defer)
        if self._history.passive_reason and deferral.ranks():
            deferral.let_through()
        events = list(self._signals.take())
        if any(event.number == signal.SIGHUP for event in events):
            deferral.send(deferral.ranks(), signal.SIGHUP)  # so that they leave a lost terminal
        if number := deferral.deferred_signal(now_s):
            pids = [rank.pid for rank in deferral.ranks()]
            event = Signalled(
                number,
                is_for_the_job=True,
                is_oom_killers=bool(self._oom_killer()),
                is_for_one_command=registry.launcher_is_the_job
                and registry.launcher_pid not in pids,
            )
            events.append(event)
            deferral.take_deferred()
        return [
            replace(
                event,
                has_handler=bool(deferral.that_handle(event.number)),
                ranks_have_handler=self.ranks_have_handler(event.number),
            )
            for event in events
        ]

    def deliver(self, number: int, route: Route) -> None:
        deferral = self._deferral
        deferral.was_interrupted |= number == signal.SIGINT
        match route:
            case Route.HANDLERS:
                deferral.send(deferral.that_handle(number), number)
            case Route.RANK_HANDLERS:
                deferral.hand_over(deferral.ranks_that_handle(number), number)
            case Route.AS_DEFERRED:
                deferral.let_through()
            case Route.LAUNCHER:
                self._to_launcher(number)
            case Route.ALREADY_THERE:
                deferral.stop_deferring()
            case Route.WHOLE_JOB:
                deferral.stop_deferring()
                if number == signal.SIGINT:
                    self._tree.send(number, only_our_group=True)
                else:
                    self._to_launcher(number)
            case Route.SAVED_RANKS:
                if not deferral.covers(self._registry.launcher_pid, number):  # a shell or a driver
                    self._to_launcher(number)
                deferral.kill_all(number)

    def _to_launcher(self, number: int) -> None:
        if self._registry.launcher_pid not in self._tree.statuses:
            with suppress(OSError):
                os.kill(self._registry.launcher_pid, number)
