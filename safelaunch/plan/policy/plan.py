"""Whether a job fits its budget: as launched, with our remedies, and with swap."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from safelaunch.host.policy import Budget
from safelaunch.job.policy import Job
from safelaunch.loading.policy import Demand, wants_sharing
from safelaunch.memory.policy.swap import Spike
from safelaunch.plan.policy import advice
from safelaunch.plan.policy import common as weights
from safelaunch.plan.policy.amounts import Amounts
from safelaunch.plan.policy.forecast import Forecast, Measured, PhaseForecast, Verdict, forecast
from safelaunch.plan.policy.terms import total
from safelaunch.plan.policy.zero import ZeroState
from safelaunch.protocol import Phase
from safelaunch.remedies.engines import LIGHT_ENGINE, UNPINNED
from safelaunch.remedies.loaders import LOADER_WORKERS, PREFETCH
from safelaunch.remedies.row import Adjustments
from safelaunch.remedies.table import CONCURRENT_LOADS, SHARE_WEIGHTS, describe
from safelaunch.sizes import GIB, MIB, format_size
from safelaunch.wording import during, format_count

# A remedy that cannot make a phase fit is still worth applying if it saves this much of the budget.
_WORTHWHILE_SHARE = 0.01
# A job that was killed at its limit measured that limit, give or take what else ran beside it.
_MEASURING_SLACK = 1.05
# Whole GiB would add much to a small request.
_SMALL_REQUEST_BYTES, _SMALL_REQUEST_UNIT_BYTES = 16 * GIB, 50 * MIB

_BEFORE_ANYTHING_IS_PINNED = (Phase.DATA, Phase.LOAD)


@dataclass(frozen=True)
class Plan:
    job: Job
    budget: Budget
    as_launched: Forecast
    adjusted: Forecast
    adjustments: dict[str, int]
    refuses: bool
    share_weights: str
    disabled: frozenset[str]
    measured: tuple[Measured, ...]
    maps_predictions: bool  # which the job does by itself, when they would not fit

    @property
    def verdict(self) -> str:
        return self.adjusted.verdict(self.budget.bytes)

    @property
    def changes(self) -> list[str]:
        mapping = ["keeping the evaluation's logits in a mapped file"] * self.maps_predictions
        return describe(self.adjustments) + mapping

    @cached_property
    def request_bytes(self) -> int | None:
        """The likely peak and its margin. Planned again with this much, the job needs no more."""
        if not self.adjusted.counted:
            return None
        # A budget that is enough is not rounded up beyond itself.
        is_enough = self.adjusted.need_bytes <= self.budget.bytes
        most_bytes = self.budget.bytes // MIB * MIB if is_enough else math.inf
        request_bytes, need_bytes = 0, self.adjusted.need_bytes
        while need_bytes > request_bytes and request_bytes < most_bytes:
            unit = GIB if need_bytes > _SMALL_REQUEST_BYTES else _SMALL_REQUEST_UNIT_BYTES
            request_bytes = int(min(math.ceil(need_bytes / unit) * unit, most_bytes))
            granted = self.with_budget(request_bytes)
            if granted.maps_predictions and not self.maps_predictions:
                return granted.request_bytes  # room for them in RAM would be a mere guess
            # With more room it gets fewer remedies, and so may need more again.
            need_bytes = granted.adjusted.need_bytes
        return request_bytes

    def with_budget(self, budget_bytes: int) -> "Plan":
        return make_plan(
            self.job,
            replace(self.budget, bytes=budget_bytes),
            self.measured,
            share_weights=self.share_weights,
            disabled=self.disabled,
        )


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
        for name, phase in strongest.phases.items()
        if phase.counts and name != Phase.EVALUATE  # its measured peak may be that of a roomier run
    )


def _proven_choices(measured: Sequence[Measured]) -> dict[str, list[int]]:
    """The loader settings with which an earlier run got through its training."""
    survived = [m.adjustments for m in measured if m.phase == Phase.TRAIN and not m.cut_off]
    last = survived[-1] if survived else {}
    return {name: [last[name]] for name in (PREFETCH, LOADER_WORKERS) if name in last}


def _is_enough(trial: Forecast, best: Forecast, budget_bytes: int, *, by_low_bound: bool) -> bool:
    """Whether each phase fits, or else is about as small as the remedies can make it."""

    def size_bytes(phase: PhaseForecast) -> float:
        return phase.size.low if by_low_bound else phase.firm_bytes

    for name in trial.counted:
        least = size_bytes(best.phases[name])
        allowed = least + budget_bytes * _WORTHWHILE_SHARE if least > budget_bytes else budget_bytes
        if size_bytes(trial.phases[name]) > allowed:
            return False
    return True


def _mapping_helps(in_ram: Forecast, mapped: Forecast, budget_bytes: int) -> bool:
    before = in_ram.provided_for.get(Phase.EVALUATE)
    if before is None or before.verdict(budget_bytes) == Verdict.FITS:
        return False
    after = mapped.phases.get(Phase.EVALUATE)
    return before.basis != "measured" or (
        after is not None and after.need_bytes < before.need_bytes
    )


def make_plan(
    job: Job,
    budget: Budget,
    measured: Sequence[Measured] = (),
    *,
    share_weights: str = "auto",
    disabled: Collection[str] = (),
) -> Plan:
    as_given, job = job, job.with_mapped_predictions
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
        by_low_bound = name == LOADER_WORKERS and name not in proven
        best = forecast(job, adjustments, measured)
        others = {key: value for key, value in adjustments.items() if key != name}
        trials = (others, *({**others, name: value} for value in values))
        enough = (
            trial
            for trial in trials
            if _is_enough(
                forecast(job, trial, measured), best, budget.bytes, by_low_bound=by_low_bound
            )
        )
        adjustments = next(enough, adjustments)
    in_ram = forecast(as_given, adjustments, measured)
    mapped = in_ram if job is as_given else forecast(job, adjustments, measured)
    maps = mapped is not in_ram and _mapping_helps(in_ram, mapped, budget.bytes)
    return Plan(
        job=as_given,
        budget=budget,
        as_launched=forecast(as_given, {}, measured),
        adjusted=mapped if maps else in_ram,
        adjustments={name: adjustments[name] for name in choices if name in adjustments},
        refuses=refuses,
        share_weights=share_weights,
        disabled=frozenset(disabled),
        measured=tuple(measured),
        maps_predictions=maps,
    )


def format_request(size_bytes: int) -> str:
    return f"{size_bytes // MIB} MiB" if size_bytes % GIB else f"{size_bytes // GIB} GiB"


def ways_out(plan: Plan) -> list[str]:
    """Changes that are the user's to make, each of which would make the job fit."""

    def fits(job: Job) -> bool:
        choices = _choices(job, plan.budget, plan.share_weights, plan.disabled)
        safe = {name: values[-1] for name, values in choices.items() if name != LOADER_WORKERS}
        return forecast(job.with_mapped_predictions, safe).need_bytes <= plan.budget.bytes

    # Where only a measurement says that it does not fit, the estimate cannot say what would.
    others = [] if fits(plan.job) else advice.ways_out(plan.job, fits)
    return [f"ask for {format_request(plan.request_bytes or 0)}", *others]


def warning_lines(plan: Plan) -> list[str]:
    """What a launch says of the rows that are over the budget."""
    over = plan.adjusted.phases_over(plan.budget.bytes)
    if name := plan.adjusted.first_over(plan.budget.bytes):
        size = plan.adjusted.counted[name]
        return [
            f"this job may run out of host RAM {during(name)}: we estimate"
            f" {format_size(size.likely)}, and {format_size(plan.budget.bytes)} is available",
            f"  any one of these fits: {', '.join(ways_out(plan))}",
        ]
    if not over:
        return []
    size_text = format_size(plan.adjusted.phases[Phase.RESUME].size.likely)
    return [f"the job should fit, but resuming it may not: that takes about {size_text}"]


def refusal_lines(plan: Plan) -> list[str]:
    job, counted = plan.job, plan.adjusted.counted
    name = max(counted, key=lambda name: counted[name].low)
    term = max(plan.adjusted.phases[name].terms, key=lambda term: term.size.low)
    parameters = format_count(job.model.parameters if job.model else 0)
    engine = f" under {job.engine.source}" if job.engine.source else ""
    return [
        f"not launching: this job needs at least {format_size(counted[name].low)} of host RAM"
        f" {during(name)}, and {format_size(plan.budget.bytes)} is available",
        f"  the limit is {plan.budget.source}",
        f"  {format_size(term.size.low)} is {term.name}, for {parameters} parameters{engine}",
        f"  any one of these fits: {', '.join(ways_out(plan))}",
        "  --force launches anyway",
    ]


def pinned_bytes(job: Job, adjustments: Adjustments) -> int:
    """What offloading keeps page-locked for the GPU's sake, and so out of swap."""
    if job.model is None or not job.readable or job.training.on_cpu:
        return 0
    amounts = Amounts(job, job.model, adjustments)
    engine = amounts.engine
    if engine.name == "fsdp" and engine.parameter_offload:  # the weights, and their gradients
        size = amounts.frozen_size + amounts.trainable_size * 2
        return int((size * amounts.node_share).likely)
    if engine.name != "deepspeed":
        return 0
    state = ZeroState(amounts)
    terms = state.before_first_step() if engine.pins_optimizer is not False else []
    return int(total(terms + state.weights()).likely)


def foreseen_spike(plan: Plan) -> Spike | None:
    """Training, if that is over the budget. Otherwise the phase that is furthest over, if any."""
    limit_bytes = plan.budget.bytes
    excess = {
        phase: int(size.likely - limit_bytes)
        for phase, size in plan.adjusted.counted.items()
        if phase in plan.adjusted.phases_over(limit_bytes)
    }
    if not excess:
        return None
    phase = Phase.TRAIN if Phase.TRAIN in excess else max(excess, key=excess.__getitem__)
    is_pinning = not set(excess) <= set(_BEFORE_ANYTHING_IS_PINNED)
    return Spike(
        phase, excess[phase], limit_bytes, pinned_bytes(plan.job, plan.adjustments) * is_pinning
    )
