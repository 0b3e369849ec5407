"""What a signal does to an attempt: save and then stop, or stop at once."""

import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress

from safelaunch.host import processes
from safelaunch.policy.causes import Cause, Sign
from safelaunch.policy.diagnose import Diagnosis
from safelaunch.policy.wording import signal_name
from safelaunch.protocol import Phase
from safelaunch.protocol.rescue import SAVE_SIGNALS
from safelaunch.supervisor.context import RunContext
from safelaunch.supervisor.desks.rescue import Rescue
from safelaunch.supervisor.desks.shields import Shields
from safelaunch.supervisor.roster import Roster
from safelaunch.supervisor.signals import STOP_SIGNALS, Received, Signals
from safelaunch.supervisor.tree import ProcessTree
from safelaunch.supervisor.watch.pulse import Pulse

_INTERRUPT_LAPSES_AFTER_S = 60  # launchers give their ranks 30 s
_SAVE_IS_STUCK_AFTER_S = 60  # without writing
_FINAL_SAVE_IS_OVER_AFTER_S = 2
_SEALING_S = 10  # from a save's last byte until the script's own callbacks have added theirs


class Stopper:
    def __init__(
        self,
        run: RunContext,
        signals: Signals,
        tree: ProcessTree,
        roster: Roster,
        rescue: Rescue,
        pulse: Pulse,
        oom_killer: Callable[[], str | None],
    ) -> None:
        self.signal: int | None = None
        self.has_reached_script = False
        self.must_end_now = False
        self._run = run
        self._signals = signals
        self._tree = tree
        self._roster = roster
        self._rescue = rescue
        self._pulse = pulse
        self._oom_killer = oom_killer
        self._shields = Shields(roster)
        self._deadline_s = self._wrote_s = self._saving_s = 0.0
        self._written_mib = 0

    @property
    def is_saving(self) -> bool:
        """Then the ranks outlive a launcher that the signal has ended, such as a shell."""
        return (
            self.signal in SAVE_SIGNALS
            and not self.has_reached_script
            and bool(self._shields.ranks())
        )

    def tick(self, now_s: float) -> None:
        if self.signal == signal.SIGINT and now_s > self._deadline_s:
            # The script, or its debugger, has dealt with it.
            self.signal, self.has_reached_script = None, False
        self._shields.tick(
            now_s, are_wanted=self._rescue.is_possible() and not self.has_reached_script
        )
        for received in self._signals.take():
            self._take(received)
        if number := self._shields.deferred_signal(now_s):
            self._take_from_job(number)
            self._shields.forget_deferred()
        if self._run.history.stood_back and self._shields.ranks():
            self._shields.let_through()
        if self.signal in (None, signal.SIGINT):
            return
        if not self.has_reached_script and (self._rescue.has_failed or not self._shields.ranks()):
            if not self._roster.is_finishing():
                self._pass_on(self.signal)
        elif not self.has_reached_script and self._rescue.saved_step is not None:
            self._after_save(self.signal)
        if now_s > self._deadline_s:
            passed = f"the {self._run.settings.grace_period:g} s of --grace-period have passed"
            if self._is_save_under_way(now_s):
                self._run.say(f"{passed}: letting the save under way finish")
                self._saving_s = now_s
            elif now_s > self._saving_s + _SEALING_S:
                self._run.say(passed)
                self.must_end_now = True

    def launcher_has_ended(self, status: int) -> None:
        """Slurm may reach a shell around the ranks a moment before it reaches us."""
        if -status in SAVE_SIGNALS and self.signal is None and self._shields.ranks():
            self._save_and_stop(-status)

    def lower_shields(self) -> None:
        self.has_reached_script = True
        self._shields.lower()

    def _take(self, received: Received) -> None:
        number = received.number
        handling = self._shields.that_handle(number)
        if number != signal.SIGTERM and number in SAVE_SIGNALS and handling:
            self._shields.send(handling, number)
        elif number in SAVE_SIGNALS and self._shields.ranks():
            self._save_and_stop(number)
        elif number in STOP_SIGNALS:
            # Slurm and `timeout` may send SIGTERM twice; only a person repeats Ctrl-C.
            self.must_end_now |= bool(self.signal) and number == signal.SIGINT
            self._begin(number)
            self._pass_on(number, launcher_has_it=received.from_terminal)
        else:
            self._to_launcher(number)

    def _take_from_job(self, number: int) -> None:
        if self.signal or (number != signal.SIGTERM and self._shields.that_handle(number)):
            return
        if number == signal.SIGTERM and self._oom_killer():
            self._rescue.request(
                Diagnosis(Cause.RESCUED, is_guess=True, sign=Sign.USER_SPACE_KILLER)
            )
        elif self._is_one_of_several_commands():  # `timeout`, or a sweep ending one trial
            self._shields.let_through()
        else:
            self._save_and_stop(number)

    def _is_one_of_several_commands(self) -> bool:
        pids = [rank.pid for rank in self._shields.ranks()]
        return self._run.settings.launcher == "none" and self._roster.launcher_pid not in pids

    def _begin(self, number: int) -> None:
        if self.signal is None:
            wait_s = (
                _INTERRUPT_LAPSES_AFTER_S
                if number == signal.SIGINT
                else self._run.settings.grace_period
            )
            self.signal, self._deadline_s = number, time.monotonic() + wait_s

    def _save_and_stop(self, number: int) -> None:
        if self.signal:
            return
        self._begin(number)
        name, grace_s = signal_name(number), self._run.settings.grace_period
        if not self._rescue.can_save and (handling := self._shields.ranks_that_handle(number)):
            self.has_reached_script = True  # we cannot make a loop save, and its handler may
            self._shields.hand_over(handling, number)
            return
        steps = self._rescue.steps_to_next_loop_save()
        is_saving = any(rank.phase == Phase.SAVE for rank in self._roster.ranks())
        if steps and not is_saving and steps * (self._pulse.usual_gap_s or 0) > grace_s:
            self._run.say(
                f"{name}: the script's next save is more than {grace_s:g} s away (--grace-period)"
            )
            self._pass_on(number)
            return
        when = "at the next step" if self._rescue.can_save else "at the script's next save"
        action = (
            "letting the script finish"
            if self._roster.is_finishing()
            else f"saving and stopping {when}"
        )
        self._run.say(f"{name}: {action}, within {grace_s:g} s; Ctrl-C stops at once")
        self._rescue.request(Diagnosis(Cause.TERMINATED, signal=number))

    def _after_save(self, number: int) -> None:
        self.has_reached_script = True
        if handling := self._shields.ranks_that_handle(number):  # it may have tidying up to do
            self._shields.hand_over(handling, number)
            self._rescue.release()
            return
        if not self._shields.covers(self._roster.launcher_pid, number):  # a shell or a driver
            self._to_launcher(number)
        self._shields.kill_all(number)

    def _pass_on(self, number: int, launcher_has_it: bool = False) -> None:
        self.lower_shields()
        self._rescue.release()
        if number == signal.SIGINT and not launcher_has_it:
            self._tree.send(signal.SIGINT, only_our_group=True)
        elif not launcher_has_it:
            self._to_launcher(number)

    def _to_launcher(self, number: int) -> None:
        if self._roster.launcher_pid not in self._tree.statuses:
            with suppress(OSError):
                os.kill(self._roster.launcher_pid, number)

    def _is_save_under_way(self, now_s: float) -> bool:
        saving = [
            rank
            for rank in self._roster.ranks()
            if rank.is_connected and rank.phase in (Phase.SAVE, Phase.FINAL)
        ]
        written_mib = sum(processes.written_bytes(rank.pid) for rank in saving) >> 20
        if written_mib != self._written_mib or not self._wrote_s:
            self._written_mib, self._wrote_s = written_mib, now_s
        patience_s = (
            _SAVE_IS_STUCK_AFTER_S
            if any(rank.phase == Phase.SAVE for rank in saving)
            else _FINAL_SAVE_IS_OVER_AFTER_S
        )
        return bool(saving) and now_s - self._wrote_s < patience_s
