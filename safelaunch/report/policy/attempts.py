"""One node's attempts, told from a journal that may be old, compacted, torn or still growing."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from safelaunch.causes import Cause
from safelaunch.journal.policy import records
from safelaunch.journal.policy.history import History
from safelaunch.journal.policy.records import (
    LOOP_CALL,
    AttemptBegan,
    AttemptEnded,
    Record,
    Sampled,
    Saved,
)
from safelaunch.protocol import Phase
from safelaunch.remedies.row import Adjustments

RUNNING = "running"  # in place of a cause or an outcome
UNKNOWN = "unknown"  # the record of the ending is damaged
_BEFORE_ANY_STEP = (Phase.DATA, Phase.LOAD, Phase.SETUP, Phase.RESUME)


@dataclass(frozen=True)
class AttemptSummary:
    number: int
    began_s: float
    ended_s: float  # or when it was last heard from
    cause: str
    sign: str | None
    phase: str | None
    rank: int | None
    peak_bytes: int | None
    peak_bytes_by_phase: dict[str, int]
    limit_bytes: int | None
    limit_source: str | None
    shortfall_bytes: int
    resumed_from: str | None
    resumed_from_ours: str | None  # which kind of checkpoint
    first_step: int | None
    last_step: int | None
    steps_lost: int | None
    is_last_step_sampled: bool  # then it and `steps_lost` are lower bounds
    changes: tuple[str, ...]
    adjustments: Adjustments
    next_adjustments: Adjustments
    saves: tuple[Saved, ...]
    torn: tuple[records.SetAside, ...]


@dataclass
class _Stretch:
    """The records from one attempt's beginning to the next one's."""

    number: int
    began: AttemptBegan
    call: int  # the furthest `train()` call of the run by its end
    ended: AttemptEnded | None = None
    during: list[Record] = field(default_factory=list)
    after: list[Record] = field(default_factory=list)


def _stretches(past: Sequence[Record]) -> list[_Stretch]:
    is_compacted = any(isinstance(record, records.Compacted) for record in past)
    found: list[_Stretch] = []
    call, free_since_s = LOOP_CALL, 0.0

    def begin(record: AttemptBegan) -> None:
        found.append(
            _Stretch(record.number or (found[-1].number if found else 0) + 1, record, call)
        )

    for record in past:
        is_open = bool(found) and found[-1].ended is None
        if isinstance(record, AttemptBegan):
            begin(record)
        elif isinstance(record, AttemptEnded):
            if not is_open and is_compacted:  # of an attempt that compaction has dropped
                continue
            if not is_open:  # the record of its beginning is damaged
                began_s = free_since_s or record.time_s
                begin(AttemptBegan(record.adjustments, [], None, time_s=began_s))
            found[-1].ended, free_since_s = record, record.time_s
            if record.ignored_checkpoint:
                found[-1].began = replace(found[-1].began, resumed_from=None, first_step=0)
        elif isinstance(record, records.Launched):
            free_since_s = record.time_s
        elif found:
            (found[-1].during if is_open else found[-1].after).append(record)
            if is_open and isinstance(record, records.CallBegan | Saved):
                call = found[-1].call = max(call, record.call)
    return found


def _start_of(stretch: _Stretch, history: History) -> Saved | None:
    """The run's own checkpoint that it resumed from, or else the one that the user named."""
    began = stretch.began
    if began.resumed_from is None:
        adopted = (save for save in history.saves.values() if save.is_adopted)
        return next((save for save in adopted if save.call == stretch.call), None)
    # It may have resumed from a backup, which has the save's name and another folder.
    name = began.resumed_from.rpartition("/")[2]
    alike = [save for save in history.saves.values() if save.location.endswith(f"/{name}")]
    earlier = [save for save in alike if save.time_s <= began.time_s] or alike
    return max(earlier, key=lambda save: save.serial, default=None)


def _first_step(stretch: _Stretch, history: History) -> int | None:
    if stretch.began.first_step is not None:
        return stretch.began.first_step
    if start := _start_of(stretch, history):
        return start.step
    return None if stretch.began.resumed_from else 0


def _kept_step(stretch: _Stretch, following: _Stretch | None, history: History) -> int | None:
    """The step that training went on from after this attempt, or would go on from."""
    if following is None:
        saves = history.candidates(stretch.call)
        if stretch.call == LOOP_CALL:
            saves = sorted([*history.loop_checkpoints(), *saves], key=lambda save: -save.step)
        intact = (
            x for x in saves if x.serial in history.backups or x.serial not in history.displaced
        )
        return next((save.step for save in intact if not history.is_torn(save)), 0)
    if following.number != stretch.number + 1:
        return None
    start = _start_of(following, history)
    # Each call counts its steps from 0.
    return (
        0
        if start and max(start.call, LOOP_CALL) < stretch.call
        else _first_step(following, history)
    )


def _steps_lost(
    cause: str, phase: str | None, last_step: int | None, kept_step: int | None
) -> int | None:
    if cause == RUNNING:
        return None
    if cause == Cause.SUCCESS or (last_step is None and phase in _BEFORE_ANY_STEP):
        return 0
    return None if last_step is None or kept_step is None else max(0, last_step - kept_step)


def _own_saves(stretch: _Stretch, history: History) -> list[Saved]:
    """Those that were first recorded in it, at that time."""
    first: dict[int, Saved] = {}
    for record in stretch.during:
        if isinstance(record, Saved) and not (record.is_adopted or record.is_end_state):
            first.setdefault(record.serial, record)
    return [save for serial, save in first.items() if history.saves[serial].is_usable]


def _peaks(ended: AttemptEnded, samples: Sequence[Sampled]) -> dict[str, int]:
    peaks = dict(ended.peak_bytes_by_phase)
    for sample in samples:
        peaks[sample.phase] = max(peaks.get(sample.phase, 0), sample.used_bytes)
    return peaks


def _summary(
    stretch: _Stretch, following: _Stretch | None, history: History, unended: AttemptEnded
) -> AttemptSummary:
    began, ended = stretch.began, stretch.ended or unended
    samples = [each for each in stretch.during if isinstance(each, Sampled)]
    saves, peaks = _own_saves(stretch, history), _peaks(ended, samples)
    phase = ended.phase
    if phase is None and samples and ended.cause != Cause.SUCCESS:
        phase = samples[-1].phase
    told_step = ended.last_step or ended.step or None
    seen: list[Sampled | Saved] = [*samples[-1:], *saves[-1:]]
    last_step = told_step or max((each.step for each in seen if each.step), default=None)
    start = _start_of(stretch, history)
    kept_step = _kept_step(stretch, following, history)
    return AttemptSummary(
        number=stretch.number,
        began_s=began.time_s,
        ended_s=max(began.time_s, ended.time_s),
        cause=ended.cause,
        sign=ended.sign,
        phase=phase,
        rank=ended.rank,
        peak_bytes=max(peaks.values(), default=None),
        peak_bytes_by_phase=peaks,
        limit_bytes=ended.limit_bytes or (samples[-1].limit_bytes if samples else None),
        limit_source=ended.limit_source or None,
        shortfall_bytes=ended.shortfall_bytes,
        resumed_from=began.resumed_from or (start.path if start else None),
        resumed_from_ours=start.our_kind if start and start.is_emergency else None,
        first_step=_first_step(stretch, history),
        last_step=last_step,
        steps_lost=_steps_lost(ended.cause, phase, last_step, kept_step),
        is_last_step_sampled=told_step is None and last_step is not None,
        changes=tuple(began.changes),
        adjustments=ended.adjustments,
        next_adjustments=ended.next_adjustments,
        saves=tuple(saves),
        torn=tuple(
            each
            for each in (*stretch.during, *stretch.after)
            if isinstance(each, records.SetAside) and not each.is_leftover
        ),
    )


def attempts_of(past: Sequence[Record], history: History, is_live: bool) -> list[AttemptSummary]:
    stretches = _stretches(past)
    summaries = []
    for stretch, following in zip(stretches, [*stretches[1:], None], strict=False):
        cause = RUNNING if is_live else Cause.SUPERVISOR_LOST
        if following or history.outcome:
            cause = UNKNOWN
        heard_s = max((record.time_s for record in stretch.during), default=0.0)
        adjustments = stretch.began.adjustments
        unended = AttemptEnded(cause, adjustments, adjustments, time_s=heard_s)
        summaries.append(_summary(stretch, following, history, unended))
    return summaries
