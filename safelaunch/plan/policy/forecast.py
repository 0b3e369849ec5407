"""The estimate under one set of adjustments, corrected by what earlier runs measured."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass, replace

from msgspec import Struct

from safelaunch.job.policy import Job
from safelaunch.plan.policy.amounts import is_dtype_known
from safelaunch.plan.policy.batches import has_uncounted_predictions
from safelaunch.plan.policy.estimate import estimate
from safelaunch.plan.policy.terms import Phases, Span, Term, scaled, total
from safelaunch.protocol import Phase
from safelaunch.remedies.row import Adjustments
from safelaunch.remedies.table import REMEDIES
from safelaunch.sizes import MIB

PHASES = (
    Phase.DATA,
    Phase.LOAD,
    Phase.SETUP,
    Phase.RESUME,
    Phase.TRAIN,
    Phase.EVALUATE,
    Phase.SAVE,
    Phase.FINAL,
)
# How far real peaks lie above the likely figure: docs/plan.md, "The memory to ask for".
MARGIN_ON_CPU = 1.15
MARGIN_ON_GPU = 1.25
# From one run to the next, malloc and the timing of the ranks move a peak by about this much.
_RUN_TO_RUN = Span(0.9, 1, 1.1)
# A kill shows only that more was needed. The likely figure and the high one are guesses.
_BEYOND_A_KILL = Span(1, 1.1, 1.5)
_SAME_PEAK = 0.99


class Measured(Struct, frozen=True):
    """A peak that an earlier attempt or run of this job reached in one phase."""

    phase: str
    peak_bytes: int
    cut_off: bool  # by a kill, so the phase needs at least this much
    adjustments: Mapping[str, int]


class Verdict:
    """The names appear in JSON output."""

    FITS = "fits"
    TIGHT = "tight"
    UNKNOWN = "unknown"
    EXCEEDS = "exceeds"


@dataclass(frozen=True)
class PhaseForecast:
    size: Span
    terms: tuple[Term, ...]
    basis: str  # "estimated", "measured" or "cut off"
    counts: bool  # towards the peak: a resume does so only if the job starts with one
    margin: float  # what the likely figure is multiplied by, for the estimate's own error
    doubt_bytes: float  # how much more it may need if what we could not read is otherwise

    @property
    def need_bytes(self) -> int:
        return math.ceil(self.size.likely * self.margin / MIB) * MIB

    @property
    def firm_bytes(self) -> float:
        """The likely figure, less the terms that rest on a guess."""
        guessed = total(term for term in self.terms if term.is_guess)
        return max(self.size.likely - guessed.likely, self.size.low)

    def verdict(self, budget_bytes: int) -> str:
        if self.firm_bytes > budget_bytes:
            return Verdict.EXCEEDS
        in_doubt = self.doubt_bytes and self.need_bytes + self.doubt_bytes > budget_bytes
        if in_doubt or self.size.likely > budget_bytes:
            return Verdict.UNKNOWN
        return Verdict.TIGHT if self.need_bytes > budget_bytes else Verdict.FITS


class Forecast(Struct, frozen=True):
    """The verdict, the rows, the warning and the memory to ask for are all read from this."""

    phases: Mapping[str, PhaseForecast]  # in order; empty when nothing is known

    @property
    def counted(self) -> dict[str, Span]:
        return {name: phase.size for name, phase in self.phases.items() if phase.counts}

    @property
    def provided_for(self) -> dict[str, PhaseForecast]:
        """Those that count, and the resume that any failure would bring."""
        return {name: x for name, x in self.phases.items() if x.counts or name == Phase.RESUME}

    @property
    def need_bytes(self) -> int:
        return max((phase.need_bytes for phase in self.provided_for.values()), default=0)

    @property
    def peak(self) -> Span:
        peak = Span(0, 0, 0)
        for size in self.counted.values():
            peak = peak.at_least(size)
        return peak

    @property
    def peak_phase(self) -> str | None:
        """Of phases that are as good as equal, the first: the job would not outlive it."""
        near_peak = self.peak.likely * _SAME_PEAK
        return next((name for name, size in self.counted.items() if size.likely >= near_peak), None)

    def phases_over(self, budget_bytes: int) -> list[str]:
        rows = self.provided_for.items()
        return [name for name, phase in rows if phase.verdict(budget_bytes) == Verdict.EXCEEDS]

    def first_over(self, budget_bytes: int) -> str | None:
        return next((name for name in self.phases_over(budget_bytes) if name in self.counted), None)

    def verdict(self, budget_bytes: int) -> str:
        """That of its worst row. A job that would only fail to resume is tight."""
        if not self.counted:
            return Verdict.UNKNOWN
        if self.first_over(budget_bytes):
            return Verdict.EXCEEDS
        rows = {phase.verdict(budget_bytes) for phase in self.provided_for.values()}
        if Verdict.UNKNOWN in rows:
            return Verdict.UNKNOWN
        return Verdict.FITS if rows == {Verdict.FITS} else Verdict.TIGHT


def _estimate(job: Job, adjustments: Adjustments) -> Phases:
    return estimate(job, job.model, adjustments) if job.model and job.readable else {}


def _is_comparable(record: Measured, adjustments: Adjustments) -> bool:
    names = (remedy.name for remedy in REMEDIES if record.phase in remedy.phases)
    return all(record.adjustments.get(name) == adjustments.get(name) for name in names)


def _carried_over(record: Measured, job: Job, adjustments: Adjustments, now: Span) -> Span:
    """A measurement moves by as much as the estimate does, when the adjustments differ."""
    size = (_BEYOND_A_KILL if record.cut_off else _RUN_TO_RUN) * record.peak_bytes
    if _is_comparable(record, adjustments):
        return size
    then = total(_estimate(job, record.adjustments).get(record.phase, []))
    change = now.likely - then.likely
    likely = max(size.likely + change, min(now.low, size.likely))
    return Span(min(now.low, likely), likely, max(size.high + change, likely * _RUN_TO_RUN.high))


def _learn(
    phase: PhaseForecast, records: list[Measured], job: Job, adjustments: Adjustments
) -> PhaseForecast:
    """The latest whole measurement replaces the estimate; kills since then can only raise it."""
    size, basis = phase.size, phase.basis
    for record in records:
        carried = _carried_over(record, job, adjustments, phase.size)
        if not record.cut_off:
            size, basis = carried, "measured"
        elif carried.low > size.low or carried.likely > size.likely:
            size, basis = size.at_least(carried), "cut off"
    terms = phase.terms
    if basis == "measured":
        terms = (Term("measured in an earlier run", size),)
        return PhaseForecast(size, terms, basis, phase.counts, _RUN_TO_RUN.high, doubt_bytes=0)
    if basis == "cut off":
        was = phase.size
        more = [max(a - b, 0) for a, b in zip(astuple(size), astuple(was), strict=True)]
        terms += (Term("more, since an earlier attempt was killed here", Span(*more)),)
    return replace(phase, size=size, terms=terms, basis=basis)


def _if_loaded_wider(job: Job, adjustments: Adjustments) -> Phases:
    """Nothing, unless the dtype is a guess."""
    if job.model is None or is_dtype_known(job, job.model):
        return {}
    in_float32 = replace(job.loading, dtype="float32", dtype_known=True)
    return _estimate(replace(job, loading=in_float32), adjustments)


def _estimated(
    job: Job, name: str, terms: Sequence[Term], wider: Sequence[Term], *, counts: bool
) -> PhaseForecast:
    margin = MARGIN_ON_CPU if job.training.on_cpu else MARGIN_ON_GPU
    size, guessed = total(terms), total(term for term in terms if term.is_guess)
    doubt_bytes = guessed.high - guessed.likely + max(total(wider).likely - size.likely, 0)
    if job.may_need_more or (name == Phase.EVALUATE and has_uncounted_predictions(job)):
        doubt_bytes = math.inf
    size = replace(size, high=max(size.high, size.likely * margin))
    return PhaseForecast(size, tuple(terms), "estimated", counts, margin, doubt_bytes * margin)


def _beside_training(phase: PhaseForecast, estimated: Span, measured: Span) -> PhaseForecast:
    """A phase that holds what training holds, corrected by what was measured in training.

    If that was less than we thought, the error may lie in terms that training alone has.
    """
    more = max(measured.likely - estimated.likely, 0)
    less = max(min(estimated.likely, phase.size.likely) - measured.likely, 0)
    likely = phase.size.likely + more - less
    if not phase.terms or likely <= 0:
        return phase
    factor = likely / phase.size.likely
    terms = tuple(scaled(phase.terms, Span(min(factor, 1), factor, factor)))
    size = total(terms).at_least(Span(0, 0, likely * phase.margin))
    return replace(phase, size=size, terms=terms, doubt_bytes=0)


def forecast(job: Job, adjustments: Adjustments, measured: Sequence[Measured] = ()) -> Forecast:
    estimated, wider = _estimate(job, adjustments), _if_loaded_wider(job, adjustments)
    has_finished = any(record.phase == Phase.FINAL and not record.cut_off for record in measured)
    is_mapped = bool(estimated and job.training.evaluation and job.training.evaluation.is_mapped)
    phases = {}
    for name in PHASES:
        records = [record for record in measured if record.phase == name]
        # What was measured under these very adjustments has the last word.
        records.sort(key=lambda record: _is_comparable(record, adjustments))
        if name in estimated or records:
            # A phase that a finished run never showed is one that the job does not have.
            counts = (
                job.training.resumes if name == Phase.RESUME else bool(records) or not has_finished
            )
            if name == Phase.EVALUATE and is_mapped:  # a run with more room kept them in RAM
                records = [record for record in records if record.cut_off]
            phase = _estimated(
                job, name, estimated.get(name, ()), wider.get(name, ()), counts=counts
            )
            phases[name] = _learn(phase, records, job, adjustments)
    training = phases.get(Phase.TRAIN)
    if training and training.basis == "measured" and Phase.TRAIN in estimated:
        for name in (Phase.RESUME, Phase.EVALUATE):
            if name in phases and phases[name].basis == "estimated":
                phases[name] = _beside_training(
                    phases[name], total(estimated[Phase.TRAIN]), training.size
                )
    return Forecast(phases)
