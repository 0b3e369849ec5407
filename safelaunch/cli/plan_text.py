"""A plan as a table, with bars against the budget."""

from collections.abc import Iterator

from safelaunch.policy.estimate.advice import space_warnings
from safelaunch.policy.estimate.amounts import is_dtype_known, load_dtype, trainable_parameters
from safelaunch.policy.estimate.forecast import Forecast, PhaseForecast
from safelaunch.policy.estimate.terms import Span
from safelaunch.policy.job import Job
from safelaunch.policy.plan import Plan, refusal_lines, ways_out
from safelaunch.policy.remedies.table import describe
from safelaunch.policy.wording import PHASE_CLAUSES, format_count
from safelaunch.protocol import Phase
from safelaunch.sizes import format_size

_BAR_COLUMNS = 30
_LARGEST_TERMS = 5
_STRATEGY_NAMES = {"single": "one process", "ddp": "DDP", "fsdp": "FSDP"}
_BASIS_NOTES = {"estimated": "", "measured": "measured", "cut off": "killed here before"}


def _job_line(job: Job) -> str:
    engine = job.engine
    strategy = _STRATEGY_NAMES.get(job.strategy, f"ZeRO-{engine.zero_stage}")
    strategy += str(engine.fsdp_version) if engine.name == "fsdp" else ""
    ranks = f"{job.local_ranks} rank{'s' * (job.local_ranks > 1)}"
    clauses = [
        f"{ranks} on each of {job.nodes} nodes" if job.nodes > 1 else ranks,
        "on CPU" if job.training.on_cpu else "on GPU",
        f"{strategy} ({engine.source})" if engine.source else strategy,
        engine.optimizer_offload and f"optimizer offloaded to {engine.optimizer_offload}",
        engine.parameter_offload and f"parameters offloaded to {engine.parameter_offload}",
    ]
    return f"{job.script}: {', '.join(filter(None, clauses))}"


def _model_line(job: Job) -> str:
    if not (model := job.model):
        return "unknown"
    bits = job.loading.quantised_bits or model.stored_bits
    dtype = f"{bits}-bit" if bits else load_dtype(job, model)
    dtype += "" if bits or is_dtype_known(job, model) else " (a guess)"
    return (
        f"{'' if model.exact else 'about '}{format_count(model.parameters)} parameters, from"
        f" {model.source}; loaded as {dtype};"
        f" {format_count(trainable_parameters(job, model))} trained"
    )


def _bar(size: Span, budget_bytes: int, scale_bytes: float, unicode: bool) -> str:
    solid, shaded, limit = "█░│" if unicode else "#.|"

    def columns(size_bytes: float) -> int:
        return min(round(size_bytes / scale_bytes * _BAR_COLUMNS), _BAR_COLUMNS)

    bar = (solid * columns(size.likely)).ljust(columns(size.high), shaded).ljust(_BAR_COLUMNS)
    return bar[: columns(budget_bytes)] + limit + bar[columns(budget_bytes) :]


def _remark(name: str, phase: PhaseForecast, budget_bytes: int) -> str:
    remarks = ["over" if phase.size.likely > budget_bytes else "", _BASIS_NOTES[phase.basis]]
    if not phase.counts:
        remarks.append("only after a restart" if name == Phase.RESUME else "not seen in a run")
    return ", ".join(filter(None, remarks))


def _table(title: str, forecast: Forecast, plan: Plan, unicode: bool) -> Iterator[str]:
    budget_bytes = plan.budget.bytes
    scale_bytes = max(budget_bytes, plan.as_launched.peak.likely, 1)
    yield ""
    yield f"{title}: {forecast.verdict(budget_bytes)}"
    yield f"  {'phase':<9}{'likely':>10}{'low':>11}{'high':>11}  (the line is the budget)"
    for name, phase in forecast.phases.items():
        size = phase.size
        figures = "".join(f"{format_size(x):>11}" for x in (size.likely, size.low, size.high))
        bar = _bar(size, budget_bytes, scale_bytes, unicode)
        yield f"  {name:<8}{figures}  {bar} {_remark(name, phase, budget_bytes)}".rstrip()
    if peak_phase := forecast.peak_phase:
        yield f"  The largest terms of the peak, {PHASE_CLAUSES[peak_phase]}:"
        terms = sorted(forecast.phases[peak_phase].terms, key=lambda term: -term.size.likely)
        for term in terms[:_LARGEST_TERMS]:
            if term.size.likely >= forecast.peak.likely / 200:
                yield f"  {format_size(term.size.likely):>19}  {term.name}"


def _conclusion(plan: Plan) -> Iterator[str]:
    if plan.request_gib is None:
        if plan.job.readable:
            yield "No estimate yet. --params 7B gives the model's size."
        else:
            yield "No estimate, for the reason above."
        yield "A launch would go ahead, and be planned once the script shows its model."
        return
    if plan.refuses:
        first, *rest = refusal_lines(plan)
        yield f"A launch would be refused: {first.removeprefix('not launching: ')}"
        yield from rest
    elif plan.adjusted.verdict(plan.budget.bytes) == "exceeds":
        yield "A launch would go ahead, since the job might fit, but it probably does not."
        yield f"  any one of these fits: {', '.join(ways_out(plan))}"
    yield f"Ask for --mem={plan.request_gib}G on each node: that covers every high bound."


def plan_lines(plan: Plan, *, unicode: bool) -> Iterator[str]:
    job = plan.job
    yield f"Job     {_job_line(job)}"
    yield f"Model   {_model_line(job)}"
    yield f"Budget  {format_size(plan.budget.bytes)}; the limit is {plan.budget.source}"
    yield from (f"Could not find {guess}" for guess in job.guesses)
    yield from (f"Warning: {warning}" for warning in (*job.notes, *space_warnings(job)))
    if plan.as_launched.phases:
        yield from _table("As launched", plan.as_launched, plan, unicode)
    if plan.adjustments:
        title = f"Adjusted by {' and '.join(describe(plan.adjustments))}"
        yield from _table(title, plan.adjusted, plan, unicode)
    yield ""
    yield from _conclusion(plan)
