"""`safelaunch plan`: say what would happen, and run none of the user's code."""

import json
import sys
from collections.abc import Callable, Collection, Sequence

from safelaunch.cli.console import show
from safelaunch.cli.request import read_request
from safelaunch.errors import EXIT_REFUSED
from safelaunch.host.policy import Budget
from safelaunch.job.policy import Job
from safelaunch.memory.policy.swap import Spike
from safelaunch.memory.swap_supply import swap_hints
from safelaunch.plan.policy.advice import not_found, space_warnings
from safelaunch.plan.policy.amounts import load_dtype, trainable_parameters
from safelaunch.plan.policy.forecast import Forecast, Measured, Verdict
from safelaunch.plan.policy.plan import Plan, foreseen_spike, make_plan, ways_out
from safelaunch.plan.policy.terms import Span
from safelaunch.plan.text import plan_lines


def _bounds(size: Span) -> dict[str, int]:
    return {
        "peak_bytes": round(size.likely),
        "low_bytes": round(size.low),
        "high_bytes": round(size.high),
    }


def _forecast_document(forecast: Forecast, budget: Budget) -> dict[str, object]:
    bounds = _bounds(forecast.peak)
    return {
        "verdict": forecast.verdict(budget.bytes),
        **(bounds if forecast.counted else dict.fromkeys(bounds)),
        "peak_phase": forecast.peak_phase,
        "first_phase_over_budget": forecast.first_over(budget.bytes),
        "phases": {
            name: {
                **_bounds(phase.size),
                "need_bytes": phase.need_bytes,
                "verdict": phase.verdict(budget.bytes),
                "basis": phase.basis,
                "counts_towards_peak": phase.counts,
                "terms": [{"name": term.name, **_bounds(term.size)} for term in phase.terms],
            }
            for name, phase in forecast.phases.items()
        },
    }


def plan_document(plan: Plan) -> dict[str, object]:
    job, model = plan.job, plan.job.model
    exceeds = plan.verdict == Verdict.EXCEEDS
    return {
        "schema": 1,
        "budget": {"bytes": plan.budget.bytes, "source": plan.budget.source},
        "model": {
            "parameters": model and model.parameters,
            "source": model.source if model else "unknown",
            "name": (model and model.name) or None,
            "trainable_parameters": model and trainable_parameters(job, model),
            "dtype": model and load_dtype(job, model),
        },
        "job": {
            "script": job.script,
            "local_ranks": job.local_ranks,
            "nodes": job.nodes,
            "strategy": job.strategy,
            "optimizer_offload": job.engine.optimizer_offload,
            "parameter_offload": job.engine.parameter_offload,
            "device": "cpu" if job.training.on_cpu else "gpu",
        },
        "as_launched": _forecast_document(plan.as_launched, plan.budget),
        "adjusted": _forecast_document(plan.adjusted, plan.budget),
        "changes": plan.changes,
        "refused": plan.refuses,
        "request_bytes": plan.request_bytes,
        "would_fit": ways_out(plan) if exceeds else [],
        "not_found": not_found(job),
        "warnings": [*job.notes, *space_warnings(job)],
    }


def show_plan(
    job: Job,
    budget: Budget,
    measured: Sequence[Measured],
    *,
    share_weights: str,
    as_json: bool,
    disabled: Collection[str] = (),
    hints_for: Callable[[Spike | None], list[str]] = lambda _: [],
) -> int:
    plan = make_plan(job, budget, measured, share_weights=share_weights, disabled=disabled)
    spike = foreseen_spike(plan)
    hints = hints_for(spike)
    if as_json:
        swap = spike and {"bytes": spike.swap_bytes, "phase": spike.phase, "hints": hints}
        print(json.dumps(plan_document(plan) | {"swap": swap}, indent=2))
    else:
        encoding = sys.stdout.encoding or "ascii"
        text = "\n".join(plan_lines(plan, unicode=encoding.lower().startswith("utf")))
        text += "".join(f"\n{'  ' if n else 'Swap: '}{hint}" for n, hint in enumerate(hints))
        show(text)
    return EXIT_REFUSED if plan.refuses else 0


def plan_command(argv: Sequence[str]) -> int:
    request = read_request(argv, switches=["json"])
    settings = request.settings
    job, hints = request.read()
    return show_plan(
        job,
        request.budgets()[0],
        request.measured_peaks(settings.state_dir, hints),
        share_weights=settings.share_weights,
        as_json="json" in request.switches,
        disabled=settings.disable_remedies,
        hints_for=lambda spike: swap_hints(spike, settings),
    )
