"""The report as lines of text."""

from safelaunch.cli.console import printable
from safelaunch.policy.summary.run import Summary
from safelaunch.report import words

_COLOUR_CODES = {"good": "32", "live": "36", "stop": "33", "bad": "31"}
_CAUSE_COLUMN = words.ATTEMPT_COLUMNS.index("cause")


def _painted(text: str, cause: str, use_colour: bool) -> str:
    return f"\x1b[{_COLOUR_CODES[words.tone(cause)]}m{text}\x1b[0m" if use_colour else text


def _attempts(summary: Summary, use_colour: bool) -> list[str]:
    rows = [list(words.ATTEMPT_COLUMNS)]
    rows += [list(map(printable, words.attempt_cells(each, summary))) for each in summary.attempts]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    heading, *padded = ([*map(str.ljust, row, widths)] for row in rows)
    lines, indent = ["  ".join(heading).rstrip()], " " * (widths[0] + 4)
    for attempt, cells in zip(summary.attempts, padded, strict=True):
        cells[_CAUSE_COLUMN] = _painted(cells[_CAUSE_COLUMN], attempt.cause, use_colour)
        lines.append("  ".join(cells).rstrip())
        lines += [indent + printable(line) for line in words.attempt_details(attempt)]
    return lines


def _next_time(summary: Summary) -> list[str]:
    rows = words.next_time(summary.attempts)
    width = max((len(setting) for setting, _ in rows), default=0)
    lines = [f"  {setting:<{width}}  {why}" if setting else f"  {why}" for setting, why in rows]
    return ["next time", *map(printable, lines)] if rows else []


def as_text(summary: Summary, *, use_colour: bool) -> str:
    facts = [f"  {name:<4}  {text}" for name, text in words.facts(summary)]
    nodes = [f"  {words.node_line(node)}" for node in summary.nodes if summary.node_count > 1]
    headline = _painted(printable(words.headline(summary)), summary.outcome, use_colour)
    blocks = [
        [headline, *map(printable, facts + nodes)],
        _attempts(summary, use_colour) if summary.attempts else [],
        _next_time(summary),
        [f"note: {printable(note)}" for note in summary.notes],
    ]
    return "\n\n".join("\n".join(block) for block in blocks if block)
