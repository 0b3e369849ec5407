"""A plan as a table, with bars against the budget."""

from collections.abc import Iterator

from safelaunch.job.policy import Job
from safelaunch.plan.policy.advice import not_found, space_warnings
from safelaunch.plan.policy.amounts import load_dtype, trainable_parameters
from safelaunch.plan.policy.forecast import Forecast, PhaseForecast, Verdict
from safelaunch.plan.policy.plan import Plan, refusal_lines, ways_out
from safelaunch.plan.policy.terms import Span
from safelaunch.protocol import Phase
from safelaunch.sizes import format_size, size_word
from safelaunch.wording import during, format_count

_BAR_COLUMNS = 30
_LARGEST_TERMS = 5
_STRATEGY_NAMES = {"single": "one process", "ddp": "DDP", "fsdp": "FSDP"}
_ROW_NOTES = {
    Verdict.FITS: "",
    Verdict.TIGHT: "tight",
    Verdict.UNKNOWN: "a guess",
    Verdict.EXCEEDS: "over",
}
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
    if not phase.counts and name != Phase.RESUME:
        return "not seen in a run"
    remarks = [_ROW_NOTES[phase.verdict(budget_bytes)], _BASIS_NOTES[phase.basis]]
    remarks.append("" if phase.counts else "only after a restart")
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
        yield f"  The largest terms of the peak, {during(peak_phase)}:"
        terms = sorted(forecast.phases[peak_phase].terms, key=lambda term: -term.size.likely)
        for term in terms[:_LARGEST_TERMS]:
            if term.size.likely >= forecast.peak.likely / 200:
                yield f"  {format_size(term.size.likely):>19}  {term.name}"


def _request_line(plan: Plan, request_bytes: int) -> str:
    granted = plan.with_budget(request_bytes)
    name, phase = max(granted.adjusted.provided_for.items(), key=lambda row: row[1].need_bytes)
    line = f"Ask for --mem={size_word(request_bytes)} on each node"
    line += ", if the guesses above are right" * (granted.verdict == Verdict.UNKNOWN)
    line += f": {format_size(phase.size.likely)} {during(name)}"
    if granted.changes != plan.changes:
        line += f" ({' and '.join(granted.changes) or 'as launched'})"
    return f"{line}, and a margin of {phase.margin - 1:.0%}."


def _conclusion(plan: Plan) -> Iterator[str]:
    if plan.request_bytes is None:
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
    elif plan.verdict == Verdict.EXCEEDS:
        yield "A launch would go ahead, since the job might fit, but it probably does not."
        yield f"  any one of these fits: {', '.join(ways_out(plan))}"
    elif plan.adjusted.phases_over(plan.budget.bytes):
        yield "A launch would go ahead, but it probably could not resume after a failure."
    elif plan.verdict == Verdict.UNKNOWN:
        yield "Whether it fits depends on what could not be found. A first run measures it."
    yield _request_line(plan, plan.request_bytes)


def plan_lines(plan: Plan, *, unicode: bool) -> Iterator[str]:
    job = plan.job
    yield f"Job     {_job_line(job)}"
    yield f"Model   {_model_line(job)}"
    yield f"Budget  {format_size(plan.budget.bytes)}; the limit is {plan.budget.source}"
    yield from (f"Could not find {guess}" for guess in not_found(job))
    yield from (f"Warning: {warning}" for warning in (*job.notes, *space_warnings(job)))
    if plan.as_launched.phases:
        yield from _table("As launched", plan.as_launched, plan, unicode)
    if plan.changes:
        title = f"Adjusted by {' and '.join(plan.changes)}"
        yield from _table(title, plan.adjusted, plan, unicode)
    yield ""
    yield from _conclusion(plan)
