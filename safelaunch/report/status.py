"""How runs stand, as lines of text and as JSON."""

from typing import Any

from safelaunch.causes import Cause
from safelaunch.host.files import shown
from safelaunch.journal.policy.liveness import BEAT_EVERY_S, CONFIRMING_BEATS
from safelaunch.protocol import Phase
from safelaunch.report.policy.standing import RunState, Standing
from safelaunch.report.words import NOTHING, cause_name, duration, size
from safelaunch.sizes import MIB
from safelaunch.wording import plural, printable

_LEVEL_SHARE_PER_HOUR = 0.01  # of the limit
_DOING = {
    Phase.DATA: "starting or preparing data",
    Phase.LOAD: "loading the model",
    Phase.SETUP: "setting up",
    Phase.RESUME: "resuming",
    Phase.TRAIN: "training",
    Phase.EVALUATE: "evaluating",
    Phase.SAVE: "saving",
    Phase.FINAL: "finishing",
}


def state_in_words(run: Standing) -> str:
    """Fits after the run's name."""
    if run.state == RunState.DEAD and run.silent_s is not None:
        return f"is probably dead: it has given no sign of life for {duration(run.silent_s)}"
    if run.state == RunState.DEAD:
        return "is dead: safelaunch was killed, or its machine went down"
    if run.state == RunState.FINISHED:
        return "has finished"
    if run.outcome and not run.is_live:
        cause = "" if run.outcome == Cause.STOPPED else f" ({cause_name(run.outcome)})"
        return f"has {run.state}{cause}"
    if (run.silent_s or 0) > CONFIRMING_BEATS * BEAT_EVERY_S:
        return f"may be running: it has given no sign of life for {duration(run.silent_s or 0)}"
    doing = _DOING.get(run.figures.phase or "", "starting")
    doing = doing if run.is_in_attempt else "about to begin an attempt"
    return f"is running: {'stopping' if run.is_stopping or run.outcome else doing}"


def place_of(run: Standing) -> str:
    if run.launch is None:
        return NOTHING
    others = f" and {plural(run.joined.nodes - 1, 'other node')}" if run.joined else ""
    job = f", Slurm job {run.launch.slurm_job}" if run.launch.slurm_job else ""
    return f"{run.script or 'the job'} on {run.launch.host}{others}{job}"


def _steps(run: Standing) -> str:
    step, total = run.figures.step, run.figures.total_steps
    return NOTHING if step is None else f"{step} of {total}" if total else str(step)


def _step_line(run: Standing) -> str:
    if run.figures.step is None:
        return "none seen"
    if run.left_s is not None:
        return f"{_steps(run)}; about {duration(run.left_s)} left"
    is_open_ended = run.is_live and not run.figures.total_steps
    return _steps(run) + "; the total and the time left are not known" * is_open_ended


def _memory(run: Standing) -> str:
    used_bytes, limit_bytes = run.figures.used_bytes, run.figures.limit_bytes
    return NOTHING if used_bytes is None else f"{size(used_bytes)} of {size(limit_bytes)}"


def _trend(run: Standing) -> str:
    figures = run.figures
    if (growth_bytes := figures.growth_bytes_per_hour) is None:
        return "no trend yet"
    if abs(growth_bytes) < max(MIB, (figures.limit_bytes or 0) * _LEVEL_SHARE_PER_HOUR):
        return "level"
    if growth_bytes < 0:
        return f"falling by {size(-growth_bytes)} an hour"
    room_bytes = max(0, (figures.limit_bytes or 0) - (figures.used_bytes or 0))
    full_in = duration(3600 * room_bytes / growth_bytes)
    return f"rising by {size(growth_bytes)} an hour (at that rate, full in {full_in})"


def _memory_line(run: Standing) -> str:
    if run.figures.used_bytes is None:
        return "not measured yet"
    node = "" if run.memory_node is None else f" on node {run.memory_node}, the fullest"
    source = f"; the limit is {run.figures.limit_source}" if run.figures.limit_source else ""
    return f"{_memory(run)}{node}, {_trend(run)}{source}"


def _attempts_line(run: Standing) -> str:
    if not (run.is_live and run.last_cause):
        return str(run.attempts)
    return f"{run.attempts}; the last to end: {cause_name(run.last_cause)}"


def checkpoint_in_words(run: Standing) -> str:
    save = run.checkpoint
    return f"step {save.step}, in {shown(save.location)}" if save else "none"


def _cost_line(run: Standing) -> str:
    if (steps := run.unsaved_steps) is None:
        return "not known"
    if not steps:
        return "no step"
    time = f", about {duration(run.unsaved_s)}" if run.unsaved_s else ""
    return f"{plural(steps, 'step')}{time}"


def as_lines(run: Standing) -> str:
    rows = [
        ("job", place_of(run)),
        ("step", _step_line(run)),
        *[("RAM", _memory_line(run))] * run.is_live,
        ("attempts", _attempts_line(run)),
        ("checkpoint", checkpoint_in_words(run)),
        *[("a kill costs", _cost_line(run))] * run.is_live,
    ]
    lines = [f"run {run.id} {state_in_words(run)}", *(f"  {x:<12}  {text}" for x, text in rows)]
    return "\n".join(map(printable, lines))


def as_table(runs: list[Standing]) -> str:
    rows = [["run", "state", "step", "RAM", "attempts", "script", "checkpoint"]]
    for run in runs:
        memory = _memory(run) if run.is_live else NOTHING
        checkpoint = shown(run.checkpoint.location) if run.checkpoint else NOTHING
        cells = [run.id, run.state, _steps(run), memory, str(run.attempts)]
        cells += [run.script or NOTHING, checkpoint]
        rows.append([each if each.isprintable() else printable(each) for each in cells])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def as_entry(run: Standing) -> dict[str, Any]:
    figures, launch, save = run.figures, run.launch, run.checkpoint
    return {
        "id": run.id,
        "state": run.state,
        "outcome": run.outcome,
        "is_stopping": run.is_stopping,
        "silent_s": run.silent_s,
        "script": run.script,
        "host": launch.host if launch else None,
        "slurm_job": launch.slurm_job if launch else None,
        "nodes": run.joined.nodes if run.joined else 1,
        "attempts": run.attempts,
        "phase": figures.phase if run.is_live and run.is_in_attempt else None,
        "step": figures.step,
        "total_steps": figures.total_steps,
        "left_s": run.left_s,
        "used_bytes": figures.used_bytes,
        "limit_bytes": figures.limit_bytes,
        "growth_bytes_per_hour": figures.growth_bytes_per_hour,
        "checkpoint": save.location if save else None,
        "checkpoint_step": save.step if save else None,
        "unsaved_steps": run.unsaved_steps,
        "unsaved_s": run.unsaved_s,
    }
