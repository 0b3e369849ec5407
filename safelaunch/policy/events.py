"""What the user's --on-event command is told."""

from safelaunch.policy.history import History
from safelaunch.policy.records import AttemptBegan, LaunchEnded, Record


def event_of(record: Record, history: History) -> dict[str, object] | None:
    """`history` includes the record."""
    if not history.endings:
        return None
    if isinstance(record, LaunchEnded):
        own: dict[str, object] = {"event": "end", "cause": record.outcome}
    elif isinstance(record, AttemptBegan):
        own = {"event": "restart", "resumed_from": record.resumed_from, "changes": record.changes}
    else:
        return None
    last = history.endings[-1]
    return {
        "schema": 1,
        "script": history.opened.script if history.opened else None,
        "attempt": history.attempts,
        "cause": last.cause,
        "phase": last.phase,
        "rank": last.rank,
        "step": last.last_step,
        "peak_bytes": max(last.peak_bytes_by_phase.values(), default=0),
    } | own


def refusal_event(script: str) -> dict[str, object]:
    """The plan has refused the launch, so there is no run."""
    unknown = dict.fromkeys(("run", "phase", "rank", "step"))
    known = {"event": "end", "script": script, "attempt": 0, "cause": "refused", "peak_bytes": 0}
    return {"schema": 1, **known, **unknown}
