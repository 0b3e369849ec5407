"""All that a job's nodes say to each other, and how their offers add up to one verdict.

This arrives from the network, so every field is bounded. Text is only ever printed. No path,
command or setting is sent: each node finds those in its own journal and settings.
"""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, ClassVar, TypeVar

from msgspec import Meta, Struct

from safelaunch.causes import Cause
from safelaunch.errors import EXIT_UNFINISHED
from safelaunch.failures.policy.diagnosis import SAME_FAILURE_S
from safelaunch.journal.policy.records import OWN_PREFIX
from safelaunch.protocol.emergency import SAVE_SIGNALS
from safelaunch.protocol.process import FEATURE_OFF_PREFIX
from safelaunch.remedies.table import REMEDIES, merged

_MOST_CHARACTERS = 4000
_MOST_DOUBTED = 1000
_CAUSES = frozenset(value for name, value in vars(Cause).items() if name.isupper())
_REMEDY_NAMES = frozenset(row.name for row in REMEDIES)
# Whatever else went wrong on another node, these say what the user or Slurm wants.
_OVERRIDING = (
    Cause.INTERRUPTED,
    Cause.DIFFERENT_JOB,
    Cause.STOPPED,
    Cause.TERMINATED,
    Cause.TIME_LIMIT,
)

Count = Annotated[int, Meta(ge=0, le=1 << 62)]
Number = Annotated[int, Meta(ge=-10_000, le=1 << 62)]  # a loop's calls are below 0
Signal = Annotated[int, Meta(ge=1, le=64)]
Status = Annotated[int, Meta(ge=0, le=255)]
Seconds = Annotated[float, Meta(ge=-1e9, le=1e9)]
Name = Annotated[str, Meta(max_length=200)]
Digest = Annotated[str, Meta(pattern="^[0-9a-f]{0,64}$")]
Text = Annotated[str, Meta(max_length=_MOST_CHARACTERS)]
Amounts = Annotated[dict[Name, Count], Meta(max_length=200)]
Topic = Annotated[tuple[Name | Number, ...], Meta(max_length=8)]
# Names a save on every node: its attempt, call and step, and how many came before at that step.
Mark = Annotated[tuple[Number, ...], Meta(max_length=4)]


def as_text(*lines: str) -> str:
    return "\n".join(lines).encode(errors="replace").decode()[:_MOST_CHARACTERS]


def _check_cause(cause: str | None) -> None:
    if cause is not None and cause not in _CAUSES:
        raise ValueError(f"{cause!r} is not a cause")


def _check_remedies(adjustments: dict[str, int]) -> None:
    for name in adjustments:
        if name not in _REMEDY_NAMES and not name.startswith((OWN_PREFIX, FEATURE_OFF_PREFIX)):
            raise ValueError(f"{name!r} is not a remedy")


class Offer(Struct, frozen=True, tag=True, forbid_unknown_fields=True):
    """A verdict has the same form as the offers that it comes from."""

    is_notice: ClassVar[bool] = False  # the first one counts, and no other node need answer
    patience_s: ClassVar[float] = math.inf  # after this, the verdict is the one with no arguments

    @classmethod
    def combine(cls, offers: Sequence[Any]) -> "Offer":
        first: Offer = offers[0]
        return first


OfferT = TypeVar("OfferT", bound=Offer)


class Ready(Offer, frozen=True):
    """Every node has got this far."""


class Flag(Offer, frozen=True):
    """Some node has got this far."""

    is_notice = True


class First(Offer, frozen=True):
    is_notice = True
    node: Count


class Same(Offer, frozen=True):
    digest: Digest
    odd_node: Count | None = None  # in the verdict: the first that differs from node 0

    @classmethod
    def combine(cls, offers: Sequence["Same"]) -> "Same":
        odd = (node for node, each in enumerate(offers) if each.digest != offers[0].digest)
        return cls(offers[0].digest, next(odd, None))


class RunChosen(Offer, frozen=True):
    """Node 0 alone decides whether this launch continues a run."""

    is_notice = True
    run: Digest
    has_checkpoint: bool
    is_its_first: bool  # node 0 knows of no earlier attempt at this command


class Start(Offer, frozen=True):
    attempt: Count
    adjustments: Amounts

    def __post_init__(self) -> None:
        _check_remedies(self.adjustments)

    @classmethod
    def combine(cls, offers: Sequence["Start"]) -> "Start":
        adjustments = functools.reduce(merged, (each.adjustments for each in offers))
        return cls(max(each.attempt for each in offers), adjustments)


class Doubted(Offer, frozen=True):
    """The saves of which some node's part may not have reached the disk."""

    marks: Annotated[frozenset[Mark], Meta(max_length=_MOST_DOUBTED)]

    @classmethod
    def combine(cls, offers: Sequence["Doubted"]) -> "Doubted":
        return cls.newest_of(mark for each in offers for mark in each.marks)

    @classmethod
    def newest_of(cls, marks: Iterable[Mark]) -> "Doubted":
        return cls(frozenset(sorted(set(marks))[-_MOST_DOUBTED:]))


class Newest(Offer, frozen=True):
    """Each call's newest good save, and the calls whose end can be restored."""

    marks: Annotated[dict[Number, Mark], Meta(max_length=10_000)]
    ended_calls: Annotated[frozenset[Number], Meta(max_length=10_000)]
    lacking_node: Count | None = None  # in the verdict: one that lacks what another has

    @classmethod
    def combine(cls, offers: Sequence["Newest"]) -> "Newest":
        """The verdict's marks are only upper bounds, while there is a `lacking_node`."""
        calls = {call for each in offers for call in each.marks}
        oldest = {call: min(each.marks.get(call, ()) for each in offers) for call in calls}
        newest = {call: max(each.marks.get(call, ()) for each in offers) for call in calls}
        lacking = (node for node, each in enumerate(offers) if each.marks != newest)
        ended = frozenset.intersection(*(each.ended_calls for each in offers))
        return cls(oldest, ended, next(lacking, None))


class SaveOpened(Offer, frozen=True):
    """Node 0 has made way for a save."""

    is_notice = True
    has_marker: bool


class Written(Offer, frozen=True):
    """The node's ranks have finished a save."""

    took_part: bool
    shares_disk: bool  # with node 0
    renamed_to: Text = ""  # relative to where it was written

    @classmethod
    def combine(cls, offers: Sequence["Written"]) -> "Written":
        shares_disk = all(each.shares_disk for each in offers)
        return cls(all(each.took_part for each in offers), shares_disk, offers[0].renamed_to)


class Verified(Offer, frozen=True):
    problem: Text | None

    @classmethod
    def combine(cls, offers: Sequence["Verified"]) -> "Verified":
        problems = (as_text(f"on node {n}, {x.problem}") for n, x in enumerate(offers) if x.problem)
        return cls(next(problems, None))


class WillSave(Offer, frozen=True):
    """Whether the ranks make a save that the script did not ask for."""

    patience_s = 120
    can: bool = False
    wants: bool = False

    @classmethod
    def combine(cls, offers: Sequence["WillSave"]) -> "WillSave":
        return cls(all(each.can for each in offers), any(each.wants for each in offers))


class SafetyWanted(Offer, frozen=True):
    is_notice = True
    boundary: Count


class StopWanted(Offer, frozen=True):
    is_notice = True
    node: Count
    cause: Name
    signal: Signal | None

    def __post_init__(self) -> None:
        _check_cause(self.cause)
        if self.signal is not None and self.signal not in SAVE_SIGNALS:
            raise ValueError(f"signal {self.signal} does not ask for a save")


class Boundary(Offer, frozen=True):
    """The furthest that any rank has got, while all are held. None: there is no such place."""

    patience_s = 30
    highest: Count | None = None

    @classmethod
    def combine(cls, offers: Sequence["Boundary"]) -> "Boundary":
        reached = [each.highest for each in offers if each.highest is not None]
        return cls(max(reached) if len(reached) == len(offers) else None)


class Idle(Offer, frozen=True):
    """Whether the node has done no work since a silence was called into question."""

    is_idle: bool

    @classmethod
    def combine(cls, offers: Sequence["Idle"]) -> "Idle":
        return cls(all(each.is_idle for each in offers))


class GoPassive(Offer, frozen=True):
    is_notice = True
    reason: Text


class Ended(Offer, frozen=True):
    node: Count
    cause: Name | None  # None: it stopped only because another node did
    after_alarm_s: Seconds = 0.0  # of its first failure; mostly negative
    lost_a_peer: bool = False
    exit_status: Status = 0
    signal: Signal | None = None
    rank: Count | None = None
    phase: Name | None = None
    step: Count | None = None
    text: Text = ""
    is_clean: bool = False

    def __post_init__(self) -> None:
        _check_cause(self.cause)

    @classmethod
    def combine(cls, offers: Sequence["Ended"]) -> "Ended":
        for cause in _OVERRIDING:
            if found := [each for each in offers if each.cause == cause]:
                return found[0]
        failed = [each for each in offers if each.cause not in (None, Cause.SUCCESS)]
        failed = [each for each in failed if not each.lost_a_peer] or failed
        failed = [each for each in failed if each.cause != Cause.RESCUED] or failed
        if not failed:
            return min(offers, key=lambda each: (each.cause is not None, each.is_clean))
        # A killed rank's peers fail with errors of their own, and may be heard first.
        first_s = min(each.after_alarm_s for each in failed)
        first = [each for each in failed if each.after_alarm_s <= first_s + SAME_FAILURE_S]
        return min(first, key=lambda each: (each.cause == Cause.SCRIPT_ERROR, each.after_alarm_s))


class Next(Offer, frozen=True):
    """The node that failed proposes the changes, and any node can forbid the retry."""

    retry: bool
    changes: Amounts = {}
    reason: Text = ""
    advice: Text = ""
    delay_s: Annotated[float, Meta(ge=0, le=86_400)] = 0.0
    shortfall_bytes: Count | None = None  # where more of Slurm's memory would help

    def __post_init__(self) -> None:
        _check_remedies(self.changes)

    @classmethod
    def combine(cls, offers: Sequence["Next"]) -> "Next":
        shortfalls = [x.shortfall_bytes for x in offers if x.shortfall_bytes is not None]
        return cls(
            retry=all(each.retry for each in offers),
            changes=functools.reduce(merged, (each.changes for each in offers)),
            reason=next((each.reason for each in offers if each.reason), ""),
            advice=next((each.advice for each in offers if each.advice), ""),
            delay_s=max(each.delay_s for each in offers),
            shortfall_bytes=max(shortfalls, default=None),
        )


class Left(Offer, frozen=True):
    """A node takes no further part, which ends the launch for all."""

    is_notice = True
    node: Count
    cause: Name
    exit_status: Status
    text: Text
    signal: Signal | None = None
    shortfall_bytes: Count | None = None

    def __post_init__(self) -> None:
        _check_cause(self.cause)


def lost_node(node: int, why: str) -> Left:
    return Left(node, Cause.NODE_LOST, EXIT_UNFINISHED, as_text(f"node {node} is lost: {why}"))


class Post(Struct, frozen=True, array_like=True):
    topic: Topic
    offer: (
        Boundary
        | Doubted
        | Ended
        | First
        | Flag
        | Idle
        | Left
        | Newest
        | Next
        | Ready
        | RunChosen
        | SafetyWanted
        | Same
        | SaveOpened
        | GoPassive
        | Start
        | StopWanted
        | Verified
        | WillSave
        | Written
    )
