"""What happened in a run, from the journals of its nodes, and what it teaches about the next."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile

from safelaunch.causes import MEMORY_CAUSES, Cause
from safelaunch.checkpoints.policy.safety import size_bytes_of
from safelaunch.journal.policy import records
from safelaunch.journal.policy.history import History
from safelaunch.journal.policy.records import FORMAT_VERSION, OWN_PREFIX, Record, Sampled
from safelaunch.remedies.row import Adjustments
from safelaunch.remedies.table import by_hand, describe
from safelaunch.report.policy.attempts import RUNNING, UNKNOWN, AttemptSummary, attempts_of
from safelaunch.sizes import GIB, MIB, format_size
from safelaunch.slurm.policy import memory_to_ask_for
from safelaunch.wording import plural

_LEAST_TELLING_FIRST = (UNKNOWN, Cause.SUPERVISOR_LOST, Cause.NODE_LOST, RUNNING)

_MARGIN = 1.2  # for page cache, and for peaks that differ from run to run
_SUPERVISOR_BYTES = 64 * MIB  # it shares the allocation, and is no part of the job's peak

# `clean` and later runs write these too, long after the run has ended.
_TIDYING = (records.Kept, records.Unlinked, records.Relocated)


class State:
    LIVE = "live"
    FINISHED = "finished"  # well or badly: its supervisor recorded the ending
    CRASHED = "crashed"


@dataclass(frozen=True)
class NodeJournal:
    folder: str
    past: Sequence[Record]
    damaged_lines: int = 0
    is_live: bool = False


@dataclass(frozen=True)
class NodeSummary:
    number: int
    host: str | None
    folder: str
    state: str
    outcome: str
    attempts: tuple[AttemptSummary, ...]
    samples: tuple[Sampled, ...]
    estimated_bytes_by_phase: dict[str, int]

    @property
    def peak_bytes(self) -> int | None:
        return max(filter(None, (each.peak_bytes for each in self.attempts)), default=None)

    @property
    def estimated_bytes(self) -> int | None:
        return max(self.estimated_bytes_by_phase.values(), default=None)


@dataclass(frozen=True)
class OurCheckpoint:
    kind: str  # rescue or safety
    step: int
    path: str
    size_bytes: int
    link: str | None  # in the output folder


@dataclass(frozen=True)
class Summary:
    name: str
    script: str | None
    slurm_job: str | None
    state: str
    outcome: str
    began_s: float
    ended_s: float  # or when it was last heard from
    attempts: tuple[AttemptSummary, ...]  # each with the highest peak of any node
    nodes: tuple[NodeSummary, ...]
    node_count: int  # with those whose journals are elsewhere
    notes: tuple[str, ...]  # what this summary cannot show
    advice: tuple[str, ...] = ()  # that the launch ended with
    leak: str | None = None
    checkpoints: tuple[OurCheckpoint, ...] = ()

    @property
    def highest(self) -> AttemptSummary | None:
        measured = (each for each in self.attempts if each.peak_bytes)
        return max(measured, key=lambda each: each.peak_bytes or 0, default=None)

    @property
    def steps_lost(self) -> int:
        return sum(each.steps_lost or 0 for each in self.attempts)

    @property
    def may_have_lost_more(self) -> bool:
        return any(
            each.steps_lost is None or each.is_last_step_sampled
            for each in self.attempts
            if each.cause not in (RUNNING, Cause.SUCCESS)
        ) or len(self.attempts) < max((each.number for each in self.attempts), default=0)


def joined_in(past: Sequence[Record]) -> records.Joined | None:
    return next((record for record in past if isinstance(record, records.Joined)), None)


def _node(journal: NodeJournal, history: History) -> NodeSummary:
    state, outcome = State.CRASHED, Cause.SUPERVISOR_LOST
    if history.outcome:
        state, outcome = State.FINISHED, history.outcome
    elif journal.is_live:
        state, outcome = State.LIVE, RUNNING
    joined = joined_in(journal.past)
    estimates = [x.peak_bytes_by_phase for x in journal.past if isinstance(x, records.Estimated)]
    return NodeSummary(
        number=joined.node if joined else 0,
        host=history.launches[-1].host if history.launches else None,
        folder=journal.folder,
        state=state,
        outcome=outcome,
        attempts=tuple(attempts_of(journal.past, history, journal.is_live)),
        samples=tuple(each for each in journal.past if isinstance(each, Sampled)),
        estimated_bytes_by_phase=next(filter(None, reversed(estimates)), {}),
    )


def _how_telling(view: AttemptSummary) -> tuple[int, bool, bool]:
    order = (*_LEAST_TELLING_FIRST, view.cause)
    return order.index(view.cause), view.sign is not None, view.rank is not None


def _across_nodes(views: Sequence[AttemptSummary]) -> AttemptSummary:
    """The ending as the node that knows most tells it, and the memory of the fullest node."""
    fullest = max(views, key=lambda view: view.peak_bytes or 0)
    counted = [view for view in views if view.steps_lost is not None] or views
    furthest = max(counted, key=lambda view: (not view.is_last_step_sampled, view.last_step or 0))
    return replace(
        max(views, key=_how_telling),
        peak_bytes=fullest.peak_bytes,
        peak_bytes_by_phase=fullest.peak_bytes_by_phase,
        limit_bytes=fullest.limit_bytes,
        limit_source=fullest.limit_source,
        last_step=furthest.last_step,
        steps_lost=furthest.steps_lost,
        is_last_step_sampled=furthest.is_last_step_sampled,
        torn=tuple({each.to: each for view in views for each in view.torn}.values()),
    )


def _notes(
    journals: Sequence[NodeJournal], history: History, numbers: Sequence[int], absent_nodes: int
) -> list[str]:
    notes = []
    if damaged_lines := sum(journal.damaged_lines for journal in journals):
        notes.append(f"passed over {plural(damaged_lines, 'damaged line')} in the journal")
    if dropped := max(numbers, default=0) - len(numbers):
        notes.append(f"the journal no longer holds {plural(dropped, 'earlier attempt')}")
    if any(isinstance(each, records.Compacted) for journal in journals for each in journal.past):
        notes.append("the journal was compacted: it has fewer samples, and only recent saves")
    if absent_nodes > 0:
        notes.append(f"this state folder has no journal for {plural(absent_nodes, 'other node')}")
    if history.opened and history.opened.format > FORMAT_VERSION:
        notes.append("a newer safelaunch wrote this journal: upgrade to see all of it")
    if history.passive_reason:
        notes.append(f"safelaunch could not see the whole job: {history.passive_reason}")
    return notes


def _our_checkpoints(history: History, exists: Callable[[str], bool]) -> list[OurCheckpoint]:
    link = history.link if history.link and exists(history.link.path) else None
    return [
        OurCheckpoint(
            kind="safety" if save.is_safety else "rescue",
            step=save.step,
            path=save.path,
            size_bytes=size_bytes_of(save),
            link=link.path if link and save.serial in link.folders else None,
        )
        for save in history.saves.values()
        if save.is_emergency and save.is_usable and exists(save.path)
    ]


def summarize(
    journals: Sequence[NodeJournal], exists: Callable[[str], bool] = lambda _: False
) -> Summary:
    """`journals` are those of one run, and each has a record. `exists` looks for a path."""
    histories = {journal.folder: History(journal.past) for journal in journals}
    nodes = [_node(journal, histories[journal.folder]) for journal in journals]
    nodes.sort(key=lambda node: node.number)
    views: dict[int, list[AttemptSummary]] = defaultdict(list)
    for node in nodes:
        for attempt in node.attempts:
            views[attempt.number].append(attempt)
    # A node that outlived the others knows how the run stands.
    speaker = max(nodes, key=lambda node: (node.state == State.LIVE, node.state == State.FINISHED))
    history, joined = histories[nodes[0].folder], joined_in(journals[0].past)
    node_count = joined.nodes if joined else 1
    own = (x for each in journals for x in each.past if not isinstance(x, _TIDYING))
    times_s = [record.time_s for record in own if record.time_s]
    return Summary(
        name=nodes[0].folder.rpartition("/")[2],
        script=history.opened.script if history.opened else None,
        slurm_job=history.launches[-1].slurm_job if history.launches else None,
        state=speaker.state,
        outcome=speaker.outcome,
        began_s=min(times_s, default=0.0),
        ended_s=max(times_s, default=0.0),
        attempts=tuple(_across_nodes(views[number]) for number in sorted(views)),
        nodes=tuple(nodes),
        node_count=node_count,
        notes=tuple(_notes(journals, history, list(views), node_count - len(nodes))),
        advice=histories[speaker.folder].advice,
        leak=next(filter(None, (each.leak for each in histories.values())), None),
        checkpoints=tuple(_our_checkpoints(history, exists)),
    )


@dataclass(frozen=True)
class MemoryAdvice:
    bytes: int  # for each node
    reason: str
    is_guess: bool


@dataclass(frozen=True)
class SettingAdvice:
    remedy: str
    value: int
    description: str
    setting: str | None  # None: no one setting does the same


def _of_remedies(adjustments: Adjustments) -> dict[str, int]:
    """Without the features of ours that were switched off, which say nothing about the job."""
    return {
        name: value
        for name, value in adjustments.items()
        if name.startswith(OWN_PREFIX) or describe({name: value})
    }


def _was_cured(failed: AttemptSummary, later: Sequence[AttemptSummary]) -> bool:
    """An emergency save never is: the last attempt of a job that grows may just have been short."""
    return (
        failed.cause == Cause.OUT_OF_MEMORY
        and _of_remedies(failed.next_adjustments) != _of_remedies(failed.adjustments)
        and any(each.cause == Cause.SUCCESS for each in later)
    )


def _beyond_the_limit(failed: AttemptSummary) -> MemoryAdvice | None:
    if not (reached_bytes := failed.limit_bytes or failed.peak_bytes):
        return None
    reached = format_size(reached_bytes)
    reason = f"attempt {failed.number} needed more than {reached}, and its true peak was not seen"
    if failed.cause == Cause.RESCUED:
        reason = f"it kept growing to {reached}; if it leaks, more only delays restarts"
    return MemoryAdvice(memory_to_ask_for(reached_bytes, failed.shortfall_bytes), reason, True)


def _above_the_peak(attempts: Sequence[AttemptSummary], whose: str) -> MemoryAdvice | None:
    if not (peak_bytes := max((each.peak_bytes or 0 for each in attempts), default=0)):
        return None
    wanted_bytes = peak_bytes * _MARGIN + _SUPERVISOR_BYTES
    unit_bytes = GIB if wanted_bytes > 8 * GIB else 256 * MIB
    reason = f"the peak{whose} was {format_size(peak_bytes)}, and this adds at least a fifth"
    if is_guess := attempts[-1].cause != Cause.SUCCESS:
        reason = f"the peak so far is {format_size(peak_bytes)}, and the rest may need more"
    return MemoryAdvice(math.ceil(wanted_bytes / unit_bytes) * unit_bytes, reason, is_guess)


def memory_next_time(attempts: Sequence[AttemptSummary]) -> MemoryAdvice | None:
    """None if no memory was measured."""
    starved = [index for index, each in enumerate(attempts) if each.cause in MEMORY_CAUSES]
    if not starved:
        return _above_the_peak(attempts, "")
    failed, later = attempts[starved[-1]], attempts[starved[-1] + 1 :]
    seen = _above_the_peak(later, " with the changes")
    if seen and _was_cured(failed, later):
        return seen
    peak_bytes = max((each.peak_bytes or 0 for each in later), default=0)
    was_given_more = peak_bytes > (failed.limit_bytes or failed.peak_bytes or 0)
    return _above_the_peak(later, "") if was_given_more else _beyond_the_limit(failed)


def _has_failed(name: str, attempts: Sequence[AttemptSummary]) -> bool:
    """Every attempt with its last value ended as the one that it was to mend."""
    value = attempts[-1].next_adjustments[name]
    since = list(takewhile(lambda each: each.adjustments.get(name) == value, reversed(attempts)))
    if len(since) in (0, len(attempts)):  # untried, or the plan's
        return False
    endings = {
        (each.cause in MEMORY_CAUSES or each.cause, each.phase)
        for each in attempts[-len(since) - 1 :]
    }
    return len(endings) == 1 and attempts[-1].cause != Cause.SUCCESS


def settings_next_time(attempts: Sequence[AttemptSummary]) -> list[SettingAdvice]:
    """The remedies that the run had arrived at, but for those that were seen not to be enough."""
    advice = []
    for name, value in _of_remedies(attempts[-1].next_adjustments if attempts else {}).items():
        if _has_failed(name, attempts):
            continue
        own = f"with your remedy {name.removeprefix(OWN_PREFIX)}"
        setting = by_hand(name, value)
        advice.append(SettingAdvice(name, value, next(iter(describe({name: value})), own), setting))
    return advice
