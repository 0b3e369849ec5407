"""The report as one page that needs no other file and runs no script."""

from collections.abc import Sequence
from importlib.resources import files

from safelaunch.report import words
from safelaunch.report.chart import PHASES, Chart, Markup, element, time_scale
from safelaunch.report.policy.attempts import AttemptSummary
from safelaunch.report.policy.run import NodeSummary, Summary

DOCTYPE = "<!doctype html>"
_META = Markup(
    '<meta charset="utf-8">'
    '<meta name="viewport" content="width=device-width, initial-scale=1">'
    '<meta http-equiv="Content-Security-Policy" '
    "content=\"default-src 'none'; style-src 'unsafe-inline'\">"
)
_HOW_TO_READ = (
    "Waits between attempts are left out. "
    "The total is the job's on one node, with the launcher, loader workers and shared memory."
)


def _section(title: str, *content: Markup) -> Markup:
    return element("section", element("h2", title), *content)


def _heading_row(names: Sequence[str]) -> Markup:
    return element("thead", element("tr", *(element("th", name, scope="col") for name in names)))


def _header(summary: Summary) -> Markup:
    facts = [
        part
        for name, text in words.facts(summary)
        for part in (element("dt", name), element("dd", text))
    ]
    return element(
        "header",
        element("h1", words.headline(summary)),
        element("dl", *facts),
        class_=words.tone(summary.outcome),
    )


def _memory(summary: Summary) -> Markup:
    if not any(node.samples for node in summary.nodes):
        return _section("Memory", element("p", "The journal holds no samples.", class_="aside"))
    times, parts = time_scale(summary.nodes), []
    for node in summary.nodes:
        if summary.node_count > 1:
            parts.append(element("h3", words.node_line(node)))
        if node.samples:
            parts.append(Chart(node, times).figure())
    return _section("Memory", *parts, element("p", _HOW_TO_READ, class_="aside"))


def _attempt(attempt: AttemptSummary, summary: Summary) -> Markup:
    columns = words.ATTEMPT_COLUMNS
    cells = zip(columns, words.attempt_cells(attempt, summary), strict=True)
    rows = [element("tr", *(element("td", text, data_name=name) for name, text in cells))]
    if details := [element("p", line) for line in words.attempt_details(attempt)]:
        cell = element("td", *details, colspan=len(columns) - 1)
        rows.append(element("tr", element("td"), cell, class_="details"))
    return element("tbody", *rows, class_=words.tone(attempt.cause))


def _attempts(summary: Summary) -> list[Markup]:
    rows = [_attempt(attempt, summary) for attempt in summary.attempts]
    table = element("table", _heading_row(words.ATTEMPT_COLUMNS), *rows, class_="attempts")
    return [_section("Attempts", table)] if rows else []


def _checkpoints(summary: Summary) -> list[Markup]:
    items = [element("li", line) for line in words.our_checkpoints(summary)]
    return [_section("Our checkpoints", element("ul", *items))] if items else []


def _next_time(summary: Summary) -> list[Markup]:
    items = [
        element("li", element("code", setting), " ", why) if setting else element("li", why)
        for setting, why in words.next_time(summary)
    ]
    return [_section("Next time", element("ul", *items, class_="advice"))] if items else []


def _phases(nodes: Sequence[NodeSummary]) -> list[Markup]:
    peaks = [each.peak_bytes_by_phase for node in nodes for each in node.attempts]
    estimates = [node.estimated_bytes_by_phase for node in nodes]
    rows = []
    for phase in PHASES:
        sizes_bytes = [
            max((each[phase] for each in source if phase in each), default=None)
            for source in (peaks, estimates)
        ]
        if any(sizes_bytes):
            cells = [phase, *map(words.size, sizes_bytes)]
            rows.append(element("tr", *(element("td", text) for text in cells)))
    heading = _heading_row(["phase", "measured", "estimated"])
    table = element("table", heading, element("tbody", *rows), class_="phases")
    return [_section("Peak by phase", table)] if rows else []


def as_page(summary: Summary) -> str:
    style = Markup(files("safelaunch.report").joinpath("page.css").read_text(encoding="utf-8"))
    title = element("title", f"safelaunch: {words.headline(summary)}")
    notes = [element("li", note) for note in summary.notes]
    main = element(
        "main",
        _header(summary),
        _memory(summary),
        *_attempts(summary),
        *_checkpoints(summary),
        *_next_time(summary),
        *_phases(summary.nodes),
        *([_section("Notes", element("ul", *notes))] if notes else []),
    )
    head = element("head", _META, title, element("style", style))
    return f"{DOCTYPE}\n{element('html', head, element('body', main), lang='en')}\n"
