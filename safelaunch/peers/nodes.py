"""What the nodes agree on between attempts. Every node takes these steps in the same order."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from safelaunch.errors import UsageError
from safelaunch.journal import Journal
from safelaunch.peers.council import Council, NodeLeftError
from safelaunch.peers.line import StoreLine
from safelaunch.peers.resume_point import remove_markers, settle_together
from safelaunch.peers.team import Team, digest_of
from safelaunch.policy import symptoms
from safelaunch.policy.agreement import (
    Ended,
    Flag,
    Left,
    Next,
    OfferT,
    Ready,
    RunChosen,
    Start,
    as_text,
)
from safelaunch.policy.causes import Cause
from safelaunch.policy.continuation import LeadersRun
from safelaunch.policy.diagnose import Diagnosis, Failure
from safelaunch.policy.ending import Ending, LaunchOverError
from safelaunch.policy.outcome import Outcome
from safelaunch.policy.records import Joined
from safelaunch.policy.remedies.row import Change
from safelaunch.policy.retry import Decision
from safelaunch.supervisor.nodes import Action
from safelaunch.supervisor.state_folder import serial_of

_TERMINATING = {signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2}


class ManyNodes(Team):
    def __init__(self, line: StoreLine, council: Council, *, speaks: bool) -> None:
        super().__init__(council)
        self.speaks = speaks
        self._line = line
        self._rounds = 0
        self._has_left = False

    @contextmanager
    def _until_a_node_leaves(self) -> Iterator[None]:
        try:
            yield
        except NodeLeftError as error:
            left = error.left
            lines = self._told_by(left.node, left.text, is_named=left.cause == Cause.NODE_LOST)
            ending = Ending(
                left.cause, left.exit_status, lines, left.signal, False, (), left.shortfall_bytes
            )
            raise LaunchOverError(ending) from error

    def _told_by(self, node: int, text: str, is_named: bool = False) -> tuple[str, ...]:
        prefix = "" if is_named or not text else f"on node {node}: "
        return tuple((prefix + text).splitlines())

    def _leave_on_ctrl_c(self) -> None:
        """Other signals stay pending, since the wait is bounded and their turn will come."""
        if signal.SIGINT in signal.sigpending():
            ending = Ending(Cause.INTERRUPTED, 128 + signal.SIGINT, ("stopped by SIGINT",))
            self.leave(ending)
            raise LaunchOverError(ending)

    def _agree(self, offer: OfferT, meanwhile: Action | None = None) -> OfferT:
        self._rounds += 1
        with self._until_a_node_leaves():
            return self._council.agree((self._rounds,), offer, meanwhile or self._leave_on_ctrl_c)

    def open_run(self, open_journal: Callable[[LeadersRun | None], Journal]) -> Journal:
        self._agree(Ready())  # no earlier run is retired for a launch that some node refuses
        if self.number == 0:
            journal = open_journal(None)
            history = journal.history
            name = digest_of(history.opened.seed if history.opened else 0)
            is_first = not history.attempts and serial_of(journal.folder) == 1
            self._council.offer((), RunChosen(name, history.has_joint_checkpoint, is_first))
        else:
            with self._until_a_node_leaves():
                chosen = self._council.wait((), RunChosen, self._leave_on_ctrl_c)
            name = chosen.run
            journal = open_journal(LeadersRun(name, chosen.has_checkpoint, chosen.is_its_first))
        joined = journal.history.joined
        if joined and joined.nodes != self.count:
            journal.close()
            raise UsageError(
                f"not resuming: this run was on {joined.nodes} nodes, and now has {self.count}\n"
                "--fresh starts anew"
            )
        if joined is None:
            journal.append(Joined(name, self.number, self.count), durable=True)
        return journal

    def agree_on_start(
        self, attempt: int, adjustments: dict[str, int]
    ) -> tuple[int, dict[str, int]]:
        start = self._agree(Start(attempt, adjustments))
        self.begin_attempt(start.attempt)
        return start.attempt, start.adjustments

    def _while_others_run(self) -> None:
        self._leave_on_ctrl_c()
        if pending := _TERMINATING & signal.sigpending():
            number = min(pending & {signal.SIGUSR1, signal.SIGUSR2}, default=signal.SIGTERM)
            self.ask_to_stop(Diagnosis(Cause.TERMINATED, signal=int(number)))
        self.is_idle_everywhere(True, may_ask=False)
        self.tick()

    def _offer_of(self, outcome: Outcome, own: Ending) -> Ended:
        blamed, after_alarm_s = outcome.diagnosis.blamed, 0.0
        if own.cause != Cause.SUCCESS:
            self.raise_alarm()
            topic = ("alarm", self._attempt)
            with self._until_a_node_leaves():
                self._council.wait(topic, Flag, self._leave_on_ctrl_c)
            failed_s = blamed.time_s if blamed else outcome.evidence.ended_s
            after_alarm_s = failed_s - self._council.heard_s(topic, Flag)
        has_only_followed = outcome.diagnosis in map(Diagnosis, (Cause.RESCUED, Cause.STALLED))
        return Ended(
            node=self.number,
            cause=None if own.cause == Cause.NODE_LOST else own.cause,
            after_alarm_s=after_alarm_s,
            lost_a_peer=has_only_followed
            or symptoms.tells_of_lost_peer(blamed.exception if blamed else None),
            exit_status=own.exit_status,
            signal=own.signal,
            rank=blamed.rank if blamed else None,
            phase=blamed.phase if blamed else None,
            step=blamed.step if blamed else None,
            text=as_text(*own.lines),
            is_clean=own.is_clean,
        )

    def agree_on_end(self, outcome: Outcome, own: Ending) -> tuple[Outcome, Ending]:
        self._of_ranks.clear()
        ended = self._agree(self._offer_of(outcome, own), self._while_others_run)
        self.tick()  # a save that all had finished still counts
        self._of_node.clear()
        self._is_running = False
        if ended.cause is None:
            raise LaunchOverError(
                Ending(Cause.NODE_LOST, own.exit_status, ("no node has a cause",))
            )
        if ended.node == self.number or ended.is_clean:
            return outcome, own
        blamed = Failure(0, ended.rank, ended.phase, ended.step) if ended.phase else None
        lines = self._told_by(ended.node, ended.text)
        return (
            replace(outcome, diagnosis=Diagnosis(ended.cause, blamed, signal=ended.signal)),
            Ending(ended.cause, ended.exit_status, lines, ended.signal, is_ours=False),
        )

    def settle(self, settle_here: Callable[[], list[str]]) -> list[str]:
        return settle_together(self._run, settle_here, self._agree)

    def agree_on_next(self, decision: Decision, ending: Ending) -> tuple[Decision, Ending]:
        verdict = self._agree(
            Next(
                retry=decision.retry,
                changes={change.name: change.value for change in decision.changes},
                reason=as_text(decision.reason or ""),
                advice=as_text(*ending.advice),
                delay_s=decision.delay_s,
                shortfall_bytes=ending.shortfall_bytes,
            )
        )
        table = self._run.settings.remedy_table
        own = {(change.name, change.value): change.text for change in decision.changes}
        changes = tuple(
            Change(
                name,
                value,
                own.get((name, value)) or "".join(table.describe({name: value})) or name,
            )
            for name, value in verdict.changes.items()
        )
        advice = tuple(verdict.advice.splitlines())
        return (
            Decision(verdict.retry, changes, verdict.reason or None, verdict.delay_s),
            replace(ending, advice=advice, shortfall_bytes=verdict.shortfall_bytes),
        )

    def leave(self, ending: Ending) -> None:
        if self._has_left:
            return
        self._has_left = True
        text = as_text(*ending.lines)
        self._council.offer(
            (),
            Left(
                self.number,
                ending.cause,
                ending.exit_status,
                text,
                ending.signal,
                ending.shortfall_bytes,
            ),
        )

    def part(self, last_act: Action) -> None:
        if self._council.left is None and not self._has_left:
            with suppress(LaunchOverError):
                self._agree(Ready())
                if self.number == 0:
                    remove_markers(self._run)
        if self.number == 0:
            last_act()
        elif not self.speaks:  # srun may end node 0 as soon as any task fails
            self._council.wait_for_node_0_to_go()

    def wake_descriptor(self) -> int:
        return self._line.fileno()

    def close(self) -> None:
        self._line.close()
