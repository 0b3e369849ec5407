"""One run of the user's launcher, from its start until no process of it is left.

Each turn listens to the ranks, takes a snapshot, and carries out what `policy.decide` makes of it.
"""

import signal
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace

from msgspec import Struct

from safelaunch.causes import Cause
from safelaunch.checkpoints.handlers.emergency import EmergencySave
from safelaunch.errors import DifferentJobError, best_effort
from safelaunch.failures.policy.diagnosis import Diagnosis, diagnose
from safelaunch.failures.policy.ending import has_last_words
from safelaunch.failures.policy.outcome import Outcome
from safelaunch.failures.post_mortem import PostMortem
from safelaunch.multinode.one_node import Nodes
from safelaunch.protocol import Phase, Progress
from safelaunch.protocol.debug import log, log_swallowed
from safelaunch.ranks.registry import RankRegistry
from safelaunch.ranks.server import Server
from safelaunch.ranks.tree import ProcessTree
from safelaunch.supervisor.policy import (
    Action,
    Decision,
    Finding,
    Route,
    Signalled,
    Snapshot,
    Stop,
    decide,
)
from safelaunch.supervisor.routing import Router
from safelaunch.supervisor.signals import JobSignals

_EXIT_POLL_S = 0.002
_MOST_LAST_MESSAGES = 100
# What outlives the launcher gets time to end by itself, as a `tee` or an upload does, and then
# SIGTERM and time for a save.
_STRAGGLER_FLUSH_S = 0.5
_STRAGGLER_GRACE_AFTER_SUCCESS_S = 10
_STRAGGLER_GRACE_S = 30


class Duty(Struct, frozen=True):
    """Something to do at each tick. It may find reasons to end the attempt."""

    name: str  # fits after "going on without"
    tick: Callable[[float, Stop], Iterable[Finding] | None]
    outlasts_job: bool = False


@dataclass
class Attempt:
    server: Server
    tree: ProcessTree
    registry: RankRegistry
    router: Router
    nodes: Nodes
    signals: JobSignals
    emergency_save: EmergencySave
    post_mortem: PostMortem
    duties: Sequence[Duty]
    check_success: Callable[[], None]  # raises if the job has ended well, yet not as it should
    at_loop_save: Callable[[int, Stop], Iterable[Finding]]
    tick_every_s: Callable[[], float]
    grace_period_s: float
    say: Callable[[str], None]
    _stop: Stop = field(default_factory=Stop)
    _events: deque[Signalled | Finding] = field(default_factory=deque)
    _tick_at_s: float = 0.0
    _is_over: bool = False

    def run(
        self, argv: Sequence[str], environ: Mapping[str, str], join_cgroup: Callable[[], None]
    ) -> Outcome:
        with closing(self.server), closing(self.registry), closing(self.post_mortem):
            self.server.wake_on(self.nodes.wake_descriptor())
            self.registry.launcher_pid = self.tree.start(argv, environ, join_cgroup)
            try:
                while (end := self._turn(self._wait_s())) is None:
                    pass
                return self._conclude(end)
            except DifferentJobError as error:
                log_swallowed()
                evidence = self.post_mortem.evidence(launcher_status=0)
                diagnosis = Diagnosis(error.cause or Cause.DIFFERENT_JOB)
                return self.post_mortem.outcome(diagnosis, evidence, str(error))
            finally:
                self.tree.kill(self.say)

    def _turn(self, wait_s: float) -> Decision | None:
        """Returns the decision that ends the attempt, if there is one."""
        self._observe(wait_s)
        while True:
            event = self._events.popleft() if self._events else None
            decision = decide(self._snapshot(event))
            self._carry_out(decision)
            if decision.action in (Action.KILL, Action.ENDED):
                return decision
            is_at_rest = event is None and decision.action is Action.GO_ON
            if is_at_rest and not self._follow_emergency_save():
                return None

    def _wait_s(self) -> float:
        wait_s = max(0.0, self._tick_at_s - time.monotonic())
        return min(wait_s, _EXIT_POLL_S) if self.registry.launcher_is_exiting() else wait_s

    def _observe(self, wait_s: float) -> None:
        has_new_phase = Progress in self._listen(wait_s)
        self.tree.reap()
        has_ended = self.registry.launcher_pid in self.tree.statuses
        has_failed_elsewhere = self.nodes.alarmed_for_s() is not None
        for _ in range(_MOST_LAST_MESSAGES if has_ended or has_failed_elsewhere else 0):
            if not self._listen(0):
                break
        now_s, findings = time.monotonic(), list[Finding]()
        # All nodes learn of a hang at once, and it may be ours.
        is_due = now_s >= self._tick_at_s or has_new_phase or has_failed_elsewhere
        if is_due:
            findings += self._tick(now_s, is_job_over=has_ended and self._stop.signal is None)
            self._tick_at_s = now_s + self.tick_every_s()
        if steps := self.emergency_save.take_loop_save():
            with best_effort("a forecast", self.say):
                findings += self.at_loop_save(steps, self._stop)
        if is_due or has_ended:  # first, or a kill would leave one of them unheeded
            are_wanted = self.emergency_save.is_possible() and not self._stop.has_reached_script
            self._events += self.signals.take(now_s, should_defer=are_wanted)
        self._events += findings

    def _listen(self, timeout_s: float) -> set[type]:
        """The kinds of message that arrived."""
        heard: set[type] = set()
        for rank, message in self.server.receive(timeout_s):
            heard.add(type(message))
            self.registry.read_step_state()
            self.router.handle(rank, message)
        with best_effort("news from the other nodes", self.say):
            self.nodes.tick()
        return heard

    def _tick(self, now_s: float, is_job_over: bool) -> list[Finding]:
        self.registry.read_step_state()
        findings: list[Finding] = []
        for duty in self.duties:
            if duty.outlasts_job or not (self._is_over or is_job_over):
                with best_effort(duty.name, self.say):
                    findings += duty.tick(now_s, self._stop) or ()
        return findings

    def _snapshot(self, event: Signalled | Finding | None) -> Snapshot:
        now_s, stop, save = time.monotonic(), self._stop, self.emergency_save
        status = self.tree.statuses.get(self.registry.launcher_pid)
        is_saving = any(rank.phase == Phase.SAVE for rank in self.registry.ranks())
        has_failed_rank = bool(self.registry.failures())
        is_late = stop.signal is not None and now_s > stop.deadline_s
        return Snapshot(
            now_s=now_s,
            stop=stop,
            grace_period_s=self.grace_period_s,
            event=event,
            are_deferring=self.signals.are_deferred(),
            have_handler=self.signals.ranks_have_handler(stop.signal or -min(status or 0, 0)),
            can_save_on_demand=save.can_save is not None,
            next_own_save_s=0.0 if is_saving else save.next_loop_save_s(),
            is_finishing=self.registry.is_finishing(),
            is_writing=is_late and self.registry.is_writing_a_save(now_s),
            has_saved=save.saved_step is not None,
            save_has_failed=save.has_failed,
            launcher_status=status,
            has_failed_rank=has_failed_rank,
            has_killed_rank=has_failed_rank
            and self.post_mortem.has_killed_rank(stop.signal, stop.has_reached_script),
            failed_elsewhere_for_s=self.nodes.alarmed_for_s(),
            is_over=self._is_over,
        )

    def _carry_out(self, decision: Decision) -> None:
        self._stop = decision.stop
        if decision.action is not Action.GO_ON or decision.route:
            log(f"decided: {decision}")
        if decision.line:
            self.say(decision.line)
        if decision.action is Action.SAVE and decision.reason:
            self.nodes.ask_to_stop(decision.reason)
        if decision.route:
            self.signals.deliver(decision.signal, decision.route)
        if decision.action is Action.STOP and decision.route is not Route.SAVED_RANKS:
            self.emergency_save.release()

    def _follow_emergency_save(self) -> bool:
        """Whether it has just ended, well or badly."""
        with best_effort("a look at the rescue save", self.say):
            return self.emergency_save.tick(is_wanted=self._stop.reason is not None)
        self.emergency_save.give_up()
        return False

    def _conclude(self, end: Decision) -> Outcome:
        self._is_over, stop = True, end.stop
        evidence = self.post_mortem.evidence(
            end.status, end.reason, stop.signal, stop.has_reached_script
        )
        diagnosis = Diagnosis(Cause.STOPPED) if stop.is_requested else diagnose(evidence)
        outcome = self.post_mortem.outcome(diagnosis, evidence)
        is_success = outcome.diagnosis.cause == Cause.SUCCESS
        if is_success and not evidence.failures:
            self.check_success()
        if not is_success:
            self.nodes.raise_alarm()
        if end.action is Action.ENDED and has_last_words(outcome, self.nodes.count):
            self._let_stragglers_finish(is_success)
        return outcome

    def _let_stragglers_finish(self, after_success: bool) -> None:
        wait_s = _STRAGGLER_GRACE_AFTER_SUCCESS_S if after_success else _STRAGGLER_FLUSH_S
        if self._is_done_within(wait_s):
            return
        if after_success:
            self.say(f"ending what the job left running: {', '.join(self.tree.names())}")
        self._stop = replace(self._stop, has_reached_script=True)
        self.signals.deliver(signal.SIGTERM, Route.ALREADY_THERE)
        self.tree.send(signal.SIGTERM)
        self._is_done_within(_STRAGGLER_GRACE_S)

    def _is_done_within(self, timeout_s: float) -> bool:
        """Whether no process is left by then, or none is to be waited for."""
        deadline_s = time.monotonic() + timeout_s
        while self.tree.members() and self._turn(0.01) is None:
            if time.monotonic() > deadline_s:
                return False
        return True
