"""The estimate under one set of adjustments, corrected by what earlier runs measured."""

from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass

from safelaunch.policy.estimate import estimate
from safelaunch.policy.estimate.terms import Phases, Span, Term, total
from safelaunch.policy.job import Job
from safelaunch.policy.remedies.row import Adjustments
from safelaunch.policy.remedies.table import REMEDIES
from safelaunch.protocol import Phase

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
# From one run to the next, malloc and the timing of the ranks move a peak by about this much.
_RUN_TO_RUN = Span(0.9, 1, 1.1)
# A kill shows only that more was needed. The likely figure and the high one are guesses.
_BEYOND_A_KILL = Span(1, 1.1, 1.5)
_SAME_PEAK = 0.99


@dataclass(frozen=True)
class Measured:
    """A peak that an earlier attempt or run of this job reached in one phase."""

    phase: str
    peak_bytes: int
    cut_off: bool  # by a kill, so the phase needs at least this much
    adjustments: Mapping[str, int]


@dataclass(frozen=True)
class PhaseForecast:
    size: Span
    terms: tuple[Term, ...]
    basis: str  # "estimated", "measured" or "cut off"
    counts: bool  # towards the peak: a resume does so only if the job starts with one


@dataclass(frozen=True)
class Forecast:
    phases: Mapping[str, PhaseForecast]  # in order; empty when nothing is known

    @property
    def counted(self) -> dict[str, Span]:
        return {name: phase.size for name, phase in self.phases.items() if phase.counts}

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

    def first_over(self, budget_bytes: int) -> str | None:
        return next(
            (name for name, size in self.counted.items() if size.likely > budget_bytes), None
        )

    def verdict(self, budget_bytes: int) -> str:
        if not self.counted:
            return "unknown"
        if self.peak.likely > budget_bytes:
            return "exceeds"
        return "tight" if self.peak.high > budget_bytes else "fits"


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
    elif basis == "cut off":
        was = phase.size
        more = [max(a - b, 0) for a, b in zip(astuple(size), astuple(was), strict=True)]
        terms += (Term("more, since an earlier attempt was killed here", Span(*more)),)
    return PhaseForecast(size, terms, basis, phase.counts)


def forecast(job: Job, adjustments: Adjustments, measured: Sequence[Measured] = ()) -> Forecast:
    estimated = _estimate(job, adjustments)
    has_finished = any(record.phase == Phase.FINAL and not record.cut_off for record in measured)
    phases = {}
    for name in PHASES:
        records = [record for record in measured if record.phase == name]
        # What was measured under these very adjustments has the last word.
        records.sort(key=lambda record: _is_comparable(record, adjustments))
        if name in estimated or records:
            terms = tuple(estimated.get(name, ()))
            # A phase that a finished run never showed is one that the job does not have.
            counts = (
                job.training.resumes if name == Phase.RESUME else bool(records) or not has_finished
            )
            phase = PhaseForecast(total(terms), terms, "estimated", counts)
            phases[name] = _learn(phase, records, job, adjustments)
    return Forecast(phases)
