"""What the nodes agree on between attempts. Every node takes these steps in the same order."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from safelaunch.causes import Cause, Failure
from safelaunch.checkpoints.read_back import ReadBack
from safelaunch.errors import UsageError
from safelaunch.failures.policy import diagnosis as symptoms
from safelaunch.failures.policy.diagnosis import Diagnosis
from safelaunch.failures.policy.ending import Ending, LaunchOverError
from safelaunch.failures.policy.outcome import Outcome
from safelaunch.failures.policy.retry import Decision
from safelaunch.journal.file import Journal
from safelaunch.journal.policy.identity import LeadersRun
from safelaunch.journal.policy.records import Joined
from safelaunch.journal.runs import serial_of
from safelaunch.multinode.checkpoints import recover_together, remove_markers
from safelaunch.multinode.coordinator import Coordinator, NodeLeftError, StoreLine
from safelaunch.multinode.during_attempt import NodesInAttempt, digest_of
from safelaunch.multinode.one_node import Action
from safelaunch.multinode.policy.agreement import (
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
from safelaunch.protocol.debug import suppress
from safelaunch.remedies.row import Change

_TERMINATING = {signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2}


class ManyNodes(NodesInAttempt):
    def __init__(self, line: StoreLine, coordinator: Coordinator, *, speaks: bool) -> None:
        super().__init__(coordinator)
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
            return self._coordinator.agree(
                (self._rounds,), offer, meanwhile or self._leave_on_ctrl_c
            )

    def open_run(self, open_journal: Callable[[LeadersRun | None], Journal]) -> Journal:
        self._agree(Ready())  # no earlier run is retired for a launch that some node refuses
        if self.number == 0:
            journal = open_journal(None)
            history = journal.history
            name = digest_of(history.opened.seed if history.opened else 0)
            is_first = not history.attempts and serial_of(journal.folder) == 1
            self._coordinator.offer((), RunChosen(name, history.has_joint_checkpoint, is_first))
        else:
            with self._until_a_node_leaves():
                chosen = self._coordinator.wait((), RunChosen, self._leave_on_ctrl_c)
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
                self._coordinator.wait(topic, Flag, self._leave_on_ctrl_c)
            failed_s = blamed.time_s if blamed else outcome.evidence.ended_s
            after_alarm_s = failed_s - self._coordinator.heard_s(topic, Flag)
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

    def recover(
        self, clear: Callable[[], list[str]], read_back: ReadBack, restore: Callable[[], list[str]]
    ) -> list[str]:
        return recover_together(
            self._journal, self._manager, self.number, clear, read_back, restore, self._agree
        )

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
        table = self._settings.remedy_table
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
        self._coordinator.offer(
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
        if self._coordinator.left is None and not self._has_left:
            with suppress(LaunchOverError):
                self._agree(Ready())
                if self.number == 0:
                    remove_markers(self._history, self._manager)
        if self.number == 0:
            last_act()
        elif not self.speaks:  # srun may end node 0 as soon as any task fails
            take_ctrl_c = partial(signal.sigtimedwait, [signal.SIGINT], 0)
            take_ctrl_c()  # one that is pending has ended the launch already
            self._coordinator.wait_for_node_0_to_go(take_ctrl_c)

    def wake_descriptor(self) -> int:
        return self._line.fileno()

    def close(self) -> None:
        self._line.close()
