"""The report as lines of text, and the sentences and table cells that the page shares."""

from datetime import datetime
from pathlib import PurePath

from safelaunch.causes import Cause, Sign
from safelaunch.host.files import shown
from safelaunch.report.policy.attempts import RUNNING, AttemptSummary
from safelaunch.report.policy.run import (
    NodeSummary,
    State,
    Summary,
    memory_next_time,
    settings_next_time,
)
from safelaunch.sizes import format_size
from safelaunch.slurm.policy import mem_flag
from safelaunch.wording import plural, printable

ATTEMPT_COLUMNS = ("attempt", "began", "lasted", "cause", "phase", "rank", "peak", "steps", "lost")
NOTHING = "-"

_CAUSES = {
    Cause.SUCCESS: "finished",
    Cause.OUT_OF_MEMORY: "out of host RAM",
    Cause.GPU_OUT_OF_MEMORY: "out of GPU memory",
    Cause.SHARED_MEMORY_FULL: "/dev/shm full",
}
_SIGNS = {
    Sign.CGROUP_KILL: "the kernel killed it at the limit",
    Sign.HOST_KILL: "the kernel killed it, with the whole host out of RAM",
    Sign.USER_SPACE_KILLER: "an OOM daemon on the host probably killed it",
    Sign.ALLOCATOR: "an allocation was refused",
    Sign.NO_TIME_TO_SAVE: "with no time to save, safelaunch ended it ahead of the kernel",
    Sign.OVER_CAP: "safelaunch ended it at the limit",
    Sign.THRASHING: "it was thrashing",
}
_STOPS = (Cause.RESCUED, Cause.INTERRUPTED, Cause.TERMINATED, Cause.TIME_LIMIT)

_COLOUR_CODES = {"good": "32", "live": "36", "stop": "33", "bad": "31"}
_CAUSE_COLUMN = ATTEMPT_COLUMNS.index("cause")


def cause_name(cause: str) -> str:
    return _CAUSES.get(cause, cause.replace("_", " "))


def tone(cause: str) -> str:
    """good, live, stop (it was ended in good order) or bad."""
    if cause in _STOPS:
        return "stop"
    return {Cause.SUCCESS: "good", RUNNING: "live"}.get(cause, "bad")


def duration(seconds: float) -> str:
    minutes, rest_s = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    parts = [(days, "d"), (hours, "h"), (minutes, "min"), (rest_s, "s")]
    first = next((index for index, (count, _) in enumerate(parts) if count), None)
    if first is None:
        return "0 s"
    return " ".join(f"{count} {unit}" for count, unit in parts[first : first + 2] if count)


def size(size_bytes: int | None) -> str:
    return NOTHING if size_bytes is None else format_size(size_bytes)


def _local(time_s: float) -> datetime:
    return datetime.fromtimestamp(time_s).astimezone()


def _short_path(path: str) -> str:
    return "/".join(PurePath(path).parts[-2:])


def headline(summary: Summary) -> str:
    script = summary.script or "the job"
    where = "before its first attempt"
    if summary.attempts:
        where = f"in attempt {summary.attempts[-1].number}"
    if summary.state == State.LIVE:
        is_running = summary.attempts and summary.attempts[-1].cause == RUNNING
        return f"{script} is running, {where if is_running else 'about to begin an attempt'}"
    if summary.state == State.CRASHED:
        return f"{script} was cut off {where}: safelaunch was killed, or its machine went down"
    if summary.outcome == Cause.SUCCESS:
        return f"{script} finished {where}"
    return f"{script} stopped {where}: {cause_name(summary.outcome)}"


def node_name(node: NodeSummary) -> str:
    return f"node {node.number}" + (f" ({node.host})" if node.host else "")


def node_line(node: NodeSummary) -> str:
    return f"{node_name(node)}: {cause_name(node.outcome)}, peak {size(node.peak_bytes)}"


def _run_line(summary: Summary) -> str:
    place = plural(summary.node_count, "node") if summary.node_count > 1 else summary.nodes[0].host
    job = f", Slurm job {summary.slurm_job}" if summary.slurm_job else ""
    return summary.name + (f" on {place}" if place else "") + job


def _time_line(summary: Summary) -> str:
    began, ended = _local(summary.began_s), _local(summary.ended_s)
    day = "" if began.date() == ended.date() else f"{ended:%Y-%m-%d} "
    until = " to" if summary.state == State.FINISHED else ", last heard from"
    lasted = duration(summary.ended_s - summary.began_s)
    return f"{began:%Y-%m-%d %H:%M}{until} {day}{ended:%H:%M %Z} ({lasted})"


def _memory_line(summary: Summary) -> str:
    if (highest := summary.highest) is None:
        return "not measured"
    line = size(highest.peak_bytes)
    if highest.limit_bytes:
        line += f" of {size(highest.limit_bytes)}"
    if estimated_bytes := summary.nodes[0].estimated_bytes:
        line += f" (estimated: {size(estimated_bytes)})"
    return line + (f"; the limit is {highest.limit_source}" if highest.limit_source else "")


def _loss_line(summary: Summary) -> str:
    steps = plural(summary.steps_lost, "step")
    if not summary.may_have_lost_more:
        return steps
    return f"at least {steps}" if summary.steps_lost else "not known"


def facts(summary: Summary) -> list[tuple[str, str]]:
    return [
        ("run", _run_line(summary)),
        ("time", _time_line(summary)),
        ("peak", _memory_line(summary)),
        ("lost", _loss_line(summary)),
        *([("leak", summary.leak)] if summary.leak else []),
    ]


def attempt_cells(attempt: AttemptSummary, summary: Summary) -> list[str]:
    """One for each of ATTEMPT_COLUMNS."""
    is_one_day = _local(summary.began_s).date() == _local(summary.ended_s).date()
    or_more = "+" * (attempt.is_last_step_sampled and attempt.cause != Cause.SUCCESS)
    steps = NOTHING
    if attempt.last_step is not None:
        # A later `train()` call counts from 0 again.
        is_known = attempt.first_step is not None and attempt.first_step <= attempt.last_step
        first = attempt.first_step if is_known else "?"
        steps = f"{first} to {attempt.last_step}{or_more}"
    return [
        str(attempt.number),
        format(_local(attempt.began_s), "%H:%M:%S" if is_one_day else "%m-%d %H:%M"),
        duration(attempt.ended_s - attempt.began_s),
        cause_name(attempt.cause),
        attempt.phase or NOTHING,
        NOTHING if attempt.rank is None else str(attempt.rank),
        size(attempt.peak_bytes),
        steps,
        NOTHING if attempt.steps_lost is None else f"{attempt.steps_lost}{or_more}",
    ]


def attempt_details(attempt: AttemptSummary) -> list[str]:
    """In the order in which they happened."""
    lines = []
    if attempt.resumed_from_ours:
        lines.append(f"resumed from the {attempt.resumed_from_ours} of step {attempt.first_step}")
    elif attempt.resumed_from:
        lines.append(f"resumed from {_short_path(attempt.resumed_from)}")
    lines += [f"changed: {change}" for change in attempt.changes]
    if attempt.cause == Cause.RESCUED:
        lines.append("host RAM was about to run out, so all ranks saved and stopped")
    elif attempt.sign in _SIGNS:
        lines.append(_SIGNS[attempt.sign])
    return lines + [
        f"set aside {_short_path(each.path)}, as {_short_path(each.to)}" for each in attempt.torn
    ]


def our_checkpoints(summary: Summary) -> list[str]:
    return [
        f"the {each.kind} checkpoint of step {each.step} ({size(each.size_bytes)}) is in "
        + shown(each.path)
        + (f", linked as {shown(each.link)}" if each.link else "")
        for each in summary.checkpoints
    ]


def next_time(summary: Summary) -> list[tuple[str, str]]:
    """What to write, if anything does it, and why."""
    attempts, rows = summary.attempts, [("", line) for line in summary.advice]
    if memory := memory_next_time(attempts):
        rows.append((mem_flag(memory.bytes), "a guess: " * memory.is_guess + memory.reason))
    return rows + [(each.setting or "", each.description) for each in settings_next_time(attempts)]


def _painted(text: str, cause: str, use_colour: bool) -> str:
    return f"\x1b[{_COLOUR_CODES[tone(cause)]}m{text}\x1b[0m" if use_colour else text


def _attempts(summary: Summary, use_colour: bool) -> list[str]:
    rows = [list(ATTEMPT_COLUMNS)]
    rows += [list(map(printable, attempt_cells(each, summary))) for each in summary.attempts]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    heading, *padded = ([*map(str.ljust, row, widths)] for row in rows)
    lines, indent = ["  ".join(heading).rstrip()], " " * (widths[0] + 4)
    for attempt, cells in zip(summary.attempts, padded, strict=True):
        cells[_CAUSE_COLUMN] = _painted(cells[_CAUSE_COLUMN], attempt.cause, use_colour)
        lines.append("  ".join(cells).rstrip())
        lines += [indent + printable(line) for line in attempt_details(attempt)]
    return lines


def _next_time(summary: Summary) -> list[str]:
    rows = next_time(summary)
    width = max((len(setting) for setting, _ in rows), default=0)
    lines = [f"  {setting:<{width}}  {why}" if setting else f"  {why}" for setting, why in rows]
    return ["next time", *map(printable, lines)] if rows else []


def as_text(summary: Summary, *, use_colour: bool) -> str:
    rows = [f"  {name:<4}  {text}" for name, text in facts(summary)]
    nodes = [f"  {node_line(node)}" for node in summary.nodes if summary.node_count > 1]
    title = _painted(printable(headline(summary)), summary.outcome, use_colour)
    blocks = [
        [title, *map(printable, rows + nodes)],
        _attempts(summary, use_colour) if summary.attempts else [],
        list(map(printable, our_checkpoints(summary))),
        _next_time(summary),
        [f"note: {printable(note)}" for note in summary.notes],
    ]
    return "\n\n".join("\n".join(block) for block in blocks if block)
