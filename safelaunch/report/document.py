"""The report as JSON. The keys are a public interface: add to them, and change none."""

from dataclasses import asdict

from safelaunch.report.policy.attempts import RUNNING, AttemptSummary
from safelaunch.report.policy.run import (
    NodeSummary,
    State,
    Summary,
    memory_next_time,
    settings_next_time,
)


def _attempt(attempt: AttemptSummary) -> dict[str, object]:
    return {
        "number": attempt.number,
        "began_s": attempt.began_s,
        "ended_s": None if attempt.cause == RUNNING else attempt.ended_s,
        "cause": attempt.cause,
        "phase": attempt.phase,
        "rank": attempt.rank,
        "peak_bytes": attempt.peak_bytes,
        "peak_bytes_by_phase": attempt.peak_bytes_by_phase,
        "limit_bytes": attempt.limit_bytes,
        "limit_source": attempt.limit_source,
        "resumed_from": attempt.resumed_from,
        "changes": list(attempt.changes),
        "first_step": attempt.first_step,
        "last_step": attempt.last_step,
        "is_last_step_sampled": attempt.is_last_step_sampled,
        "steps_lost": attempt.steps_lost,
        "set_aside": [{"path": each.path, "to": each.to} for each in attempt.torn],
    }


def _node(node: NodeSummary) -> dict[str, object]:
    return {
        "node": node.number,
        "host": node.host,
        "folder": node.folder,
        "state": node.state,
        "outcome": node.outcome,
        "peak_bytes": node.peak_bytes,
        "estimated_bytes": node.estimated_bytes,
    }


def as_document(summary: Summary) -> dict[str, object]:
    memory = memory_next_time(summary.attempts)
    return {
        "schema": 1,
        "run": summary.name,
        "script": summary.script,
        "slurm_job": summary.slurm_job,
        "state": summary.state,
        "outcome": summary.outcome,
        "began_s": summary.began_s,
        "ended_s": None if summary.state == State.LIVE else summary.ended_s,
        "steps_lost": summary.steps_lost,
        "attempts": list(map(_attempt, summary.attempts)),
        "nodes": list(map(_node, summary.nodes)),
        "leak": summary.leak,
        "checkpoints": list(map(asdict, summary.checkpoints)),
        "next_time": {
            "advice": list(summary.advice),
            "memory": asdict(memory) if memory else None,
            "settings": [asdict(each) for each in settings_next_time(summary.attempts)],
        },
        "notes": list(summary.notes),
    }
