"""Whether a job fits its budget, as launched and with the remedies that it needs."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from safelaunch.policy.budget import Budget
from safelaunch.policy.estimate import advice, weights
from safelaunch.policy.estimate.amounts import Amounts
from safelaunch.policy.estimate.forecast import Forecast, Measured, forecast
from safelaunch.policy.job import Job
from safelaunch.policy.loading import Demand, wants_sharing
from safelaunch.policy.remedies.engines import LIGHT_ENGINE, UNPINNED
from safelaunch.policy.remedies.loaders import LOADER_WORKERS, PREFETCH
from safelaunch.policy.remedies.table import CONCURRENT_LOADS, SHARE_WEIGHTS
from safelaunch.policy.wording import PHASE_CLAUSES, format_count
from safelaunch.protocol import Phase
from safelaunch.sizes import GIB, format_size

# A remedy that cannot make a phase fit is still worth applying if it saves this much of the budget.
_WORTHWHILE_SHARE = 0.01
# A job that was killed at its limit measured that limit, give or take what else ran beside it.
_MEASURING_SLACK = 1.05


@dataclass(frozen=True)
class Plan:
    job: Job
    budget: Budget
    as_launched: Forecast
    adjusted: Forecast
    adjustments: dict[str, int]
    refuses: bool
    share_weights: str
    disabled: frozenset[str] = frozenset()

    @property
    def request_gib(self) -> int | None:
        """Enough for the high bound of every phase, and for resuming after a failure."""
        phases = self.adjusted.phases.items()
        highs = [phase.size.high for name, phase in phases if phase.counts or name == Phase.RESUME]
        return math.ceil(max(highs) / GIB) if highs else None


def _choices(
    job: Job, budget: Budget, share_weights: str, disabled: Collection[str]
) -> dict[str, list[int]]:
    """For each remedy that could apply, its values from the gentlest to the strongest."""
    choices: dict[str, list[int]] = {}
    if job.model:
        amounts = Amounts(job, job.model, {})
        demand = Demand(int(amounts.weights_size.high), job.local_ranks, budget.bytes)
        if weights.can_share(amounts) and wants_sharing(share_weights, True, demand):
            choices[SHARE_WEIGHTS] = [1]
    ranks, workers = job.local_ranks, job.training.loader_workers
    choices[CONCURRENT_LOADS] = [ranks >> halvings for halvings in range(1, ranks.bit_length())]
    if job.engine.name != "torch":
        choices[LIGHT_ENGINE] = [1]
    if job.engine.name == "deepspeed" and not job.training.on_cpu:
        choices[UNPINNED] = [1]
    if workers or job.training.may_have_workers:
        choices[PREFETCH] = [1]
        choices[LOADER_WORKERS] = [workers >> n for n in range(1, workers.bit_length())] + [0]
    return {name: values for name, values in choices.items() if values and name not in disabled}


def _cannot_fit(
    job: Job, budget: Budget, choices: dict[str, list[int]], measured: Sequence[Measured]
) -> bool:
    if job.model is None or not job.readable:
        return False
    if job.single_without_gpus:
        job = replace(job, local_ranks=1)
    strongest = forecast(job, {name: values[-1] for name, values in choices.items()}, measured)
    return any(
        phase.size.low - budget.swap_bytes
        > budget.bytes * (1 if phase.basis == "estimated" else _MEASURING_SLACK)
        for phase in strongest.phases.values()
        if phase.counts
    )


def _proven_choices(measured: Sequence[Measured]) -> dict[str, list[int]]:
    """The loader settings with which an earlier run got through its training."""
    survived = [m.adjustments for m in measured if m.phase == Phase.TRAIN and not m.cut_off]
    last = survived[-1] if survived else {}
    return {name: [last[name]] for name in (PREFETCH, LOADER_WORKERS) if name in last}


def _is_enough(trial: Forecast, best: Forecast, budget_bytes: int, bound: str) -> bool:
    """Whether each phase fits, or else is about as small as the remedies can make it."""
    for name, size in trial.counted.items():
        least = getattr(best.counted[name], bound)
        allowed = least + budget_bytes * _WORTHWHILE_SHARE if least > budget_bytes else budget_bytes
        if getattr(size, bound) > allowed:
            return False
    return True


def make_plan(
    job: Job,
    budget: Budget,
    measured: Sequence[Measured] = (),
    *,
    share_weights: str = "auto",
    disabled: Collection[str] = (),
) -> Plan:
    choices = _choices(job, budget, share_weights, disabled)
    refuses = _cannot_fit(job, budget, choices, measured)
    proven = {name: x for name, x in _proven_choices(measured).items() if name not in disabled}
    choices |= proven
    adjustments = {name: values[-1] for name, values in choices.items()}
    # Give up the costliest remedies first.
    for name, values in reversed(choices.items()):
        if name == SHARE_WEIGHTS and share_weights == "on":
            continue
        # Fewer workers can change the random draws, so a mere likelihood is not reason enough.
        bound = "low" if name == LOADER_WORKERS and name not in proven else "likely"
        best = forecast(job, adjustments, measured)
        others = {key: value for key, value in adjustments.items() if key != name}
        trials = (others, *({**others, name: value} for value in values))
        enough = (
            trial
            for trial in trials
            if _is_enough(forecast(job, trial, measured), best, budget.bytes, bound)
        )
        adjustments = next(enough, adjustments)
    return Plan(
        job=job,
        budget=budget,
        as_launched=forecast(job, {}, measured),
        adjusted=forecast(job, adjustments, measured),
        adjustments={name: adjustments[name] for name in choices if name in adjustments},
        refuses=refuses,
        share_weights=share_weights,
        disabled=frozenset(disabled),
    )


def ways_out(plan: Plan) -> list[str]:
    """Changes that are the user's to make, each of which would make the job fit."""

    def fits(job: Job) -> bool:
        choices = _choices(job, plan.budget, plan.share_weights, plan.disabled)
        safe = {name: values[-1] for name, values in choices.items() if name != LOADER_WORKERS}
        return forecast(job, safe).peak.likely <= plan.budget.bytes

    # Where only a measurement says that it does not fit, the estimate cannot say what would.
    others = [] if fits(plan.job) else advice.ways_out(plan.job, fits)
    return [f"ask for {plan.request_gib} GiB", *others]


def refusal_lines(plan: Plan) -> list[str]:
    job, counted = plan.job, plan.adjusted.counted
    name = max(counted, key=lambda name: counted[name].low)
    term = max(plan.adjusted.phases[name].terms, key=lambda term: term.size.low)
    parameters = format_count(job.model.parameters if job.model else 0)
    engine = f" under {job.engine.source}" if job.engine.source else ""
    return [
        f"not launching: this job needs at least {format_size(counted[name].low)} of host RAM"
        f" {PHASE_CLAUSES[name]}, and {format_size(plan.budget.bytes)} is available",
        f"  the limit is {plan.budget.source}",
        f"  {format_size(term.size.low)} is {term.name}, for {parameters} parameters{engine}",
        f"  any one of these fits: {', '.join(ways_out(plan))}",
        "  --force launches anyway",
    ]
