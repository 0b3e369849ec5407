"""One node's memory over time, drawn as SVG in which any plain string is text.

Everything is placed in percent, so that the chart fills any width and its text keeps its size.
"""

import bisect
import html
import math
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, groupby, pairwise

from safelaunch.journal.policy.records import Sampled
from safelaunch.protocol import Phase
from safelaunch.report import words
from safelaunch.report.policy.attempts import AttemptSummary
from safelaunch.report.policy.run import NodeSummary
from safelaunch.sizes import GIB, MIB
from safelaunch.wording import printable

_MOST_TIME_TICKS = 5  # as many as fit on a phone
_MOST_SIZE_TICKS = 5
_HEADROOM = 1.08  # for the marks on a line at the very top
_TICKS_S = (1, 2, 5, 10, 20, 30, 60, 120, 300, 600, 1200, 1800, 3600, 7200, 10800, 21600, 43200)
_DAY_S = 86400
_UNITS_S = {"d": _DAY_S, "h": 3600, "min": 60, "s": 1}

PHASES = tuple(value for name, value in vars(Phase).items() if name.isupper())

_RANK_STYLES = 8  # in page.css
_FARTHEST_LIMIT = 4  # times the peak; a higher one would flatten the curves
_MOST_SAVE_MARKS = 80  # more would hide the line that they lie on
_SHAPES = {
    "save": "M0-5 5 0 0 5-5 0Z",
    "stop": "M-5-5H5V5H-5Z",
    "bad": "M-7-4-4-7 0-3 4-7 7-4 3 0 7 4 4 7 0 3-4 7-7 4-3 0Z",
    "good": "M-5.5 0a5.5 5.5 0 1 0 11 0a5.5 5.5 0 1 0-11 0",
    "live": "M-4-6 7 0-4 6Z",
}
_SHAPE_NAMES = {
    "save": "checkpoint",
    "stop": "rescued or stopped",
    "bad": "killed or failed",
    "good": "finished",
    "live": "running",
}


class TimeScale:
    """Only the time in which an attempt ran, since a night in the queue would dwarf it."""

    def __init__(self, spans_s: Iterable[tuple[float, float]]) -> None:
        merged: list[tuple[float, float]] = []
        for began_s, ended_s in sorted(spans_s):
            if merged and began_s <= merged[-1][1]:
                merged[-1] = (merged[-1][0], max(merged[-1][1], ended_s))
            else:
                merged.append((began_s, ended_s))
        self._began_s = [began_s for began_s, _ in merged]
        self._before_s = [0.0, *accumulate(ended_s - began_s for began_s, ended_s in merged)]
        self._total_s = self._before_s[-1] or 1.0

    def share(self, time_s: float) -> float:
        index = bisect.bisect_right(self._began_s, time_s) - 1
        if index < 0:
            return 0.0
        running_s = self._before_s[index] + time_s - self._began_s[index]
        return min(running_s, self._before_s[index + 1]) / self._total_s

    def ticks(self) -> list[tuple[float, str]]:
        least_s = self._total_s / _MOST_TIME_TICKS
        days_s = math.ceil(least_s / _DAY_S) * _DAY_S
        tick_s = next((each for each in _TICKS_S if each >= least_s), days_s)
        times_s = range(0, int(self._total_s) + 1, tick_s)
        unit = next(name for name, unit_s in _UNITS_S.items() if unit_s <= tick_s)
        return [(each / self._total_s, f"{each // _UNITS_S[unit]} {unit}") for each in times_s]


class SizeScale:
    def __init__(self, highest_bytes: int) -> None:
        self.top_bytes = max(highest_bytes, MIB) * _HEADROOM

    def share(self, size_bytes: float) -> float:
        """From the top."""
        return 1 - min(1.0, size_bytes / self.top_bytes)

    def ticks(self) -> list[tuple[float, str]]:
        unit_bytes, unit = (GIB, "GiB") if self.top_bytes >= GIB else (MIB, "MiB")
        top = self.top_bytes / unit_bytes
        power = 10.0 ** math.floor(math.log10(top / _MOST_SIZE_TICKS))
        tick = next(
            each * power for each in (1, 2, 5, 10) if each * power * _MOST_SIZE_TICKS >= top
        )
        values = (index * tick for index in range(int(top / tick) + 1))
        return [(self.share(each * unit_bytes), f"{each:g} {unit}") for each in values]


class Markup(str):
    """What is not to be escaped."""


def _escaped(value: object) -> str:
    return value if isinstance(value, Markup) else html.escape(printable(str(value)))


def element(tag: str, /, *children: str, **attributes: object) -> Markup:
    """`aria_label` stands for aria-label, and `class_` for class."""
    written = "".join(
        f' {name.rstrip("_").replace("_", "-")}="{_escaped(value)}"'
        for name, value in attributes.items()
    )
    return Markup(f"<{tag}{written}>{''.join(map(_escaped, children))}</{tag}>")


def percent(share: float) -> str:
    return f"{100 * share:.2f}%"


def _shape(kind: str) -> Markup:
    return element("path", d=_SHAPES[kind], class_=f"mark {kind}")


def _key(swatch: Markup, name: str) -> Markup:
    return element("li", element("svg", swatch, viewBox="-14 -8 28 16", aria_hidden="true"), name)


def _line_key(style: str, name: str) -> Markup:
    return _key(element("path", d="M-14 0H14", class_=f"line {style}"), name)


def _rank_style(rank: int) -> str:
    return f"rank rank-{rank % _RANK_STYLES}"


def _phase_style(phase: str) -> str:
    return f"phase {phase}" if phase in PHASES else "phase"


def _by_attempt(node: NodeSummary) -> list[list[Sampled]]:
    """No line may join one attempt's last sample to the next one's first."""
    edges_s = sorted(edge for each in node.attempts for edge in (each.began_s, each.ended_s))
    in_order = sorted(node.samples, key=lambda sample: sample.time_s)
    groups = groupby(in_order, lambda sample: bisect.bisect_left(edges_s, sample.time_s))
    return [list(group) for _, group in groups]


def time_scale(nodes: Sequence[NodeSummary]) -> TimeScale:
    """One for all nodes, so that their charts line up."""
    spans_s = [(each.began_s, each.ended_s) for node in nodes for each in node.attempts]
    spans_s += [(run[0].time_s, run[-1].time_s) for node in nodes for run in _by_attempt(node)]
    return TimeScale(spans_s)


class Chart:
    def __init__(self, node: NodeSummary, times: TimeScale) -> None:
        """The node must have samples."""
        self._node, self._times = node, times
        self._stretches = _by_attempt(node)
        self._samples = [sample for stretch in self._stretches for sample in stretch]
        self._ranks = sorted({rank for each in self._samples for rank in each.bytes_by_rank})
        used_bytes = max(each.used_bytes for each in self._samples)
        ranks_bytes = (size for each in self._samples for size in each.bytes_by_rank.values())
        highest_bytes = max(used_bytes, node.estimated_bytes or 0, *ranks_bytes)
        limits_bytes = (each.limit_bytes for each in self._samples)
        near_bytes = [each for each in limits_bytes if each <= highest_bytes * _FARTHEST_LIMIT]
        self._shows_limit = bool(near_bytes)
        self._sizes = SizeScale(max([highest_bytes, *near_bytes]))

    def _point(self, time_s: float, size_bytes: int) -> str:
        return f"{1000 * self._times.share(time_s):.1f} {1000 * self._sizes.share(size_bytes):.1f}"

    def _line(self, style: str, size_of: Callable[[Sampled], int | None]) -> Markup:
        parts = []
        for stretch in self._stretches:
            # A rank that has just died reads as 0.
            points = [self._point(x.time_s, size) for x in stretch if (size := size_of(x))]
            parts += ["M" + " ".join(points) + "h0"] if points else []
        return element("path", d="".join(parts), class_=f"line {style}")

    def _rank_line(self, rank: int) -> Markup:
        return self._line(_rank_style(rank), lambda sample: sample.bytes_by_rank.get(rank))

    def _limit_on_scale(self, sample: Sampled) -> int | None:
        return sample.limit_bytes if sample.limit_bytes <= self._sizes.top_bytes else None

    def _area(self) -> Markup:
        parts = []
        for stretch in self._stretches:
            top = " ".join(self._point(each.time_s, each.used_bytes) for each in stretch)
            parts.append(f"M{self._point(stretch[0].time_s, 0)} {top}V1000Z")
        return element("path", d="".join(parts), class_="area")

    def _curves(self) -> Markup:
        lines = [self._area(), *map(self._rank_line, self._ranks)]
        if estimated_bytes := self._node.estimated_bytes:
            height = 1000 * self._sizes.share(estimated_bytes)
            lines.append(element("path", d=f"M0 {height:.1f}H1000", class_="line estimate"))
        lines.append(self._line("limit", self._limit_on_scale))
        lines.append(self._line("total", lambda sample: sample.used_bytes))
        return element("svg", *lines, viewBox="0 0 1000 1000", preserveAspectRatio="none")

    def _axes(self) -> list[Markup]:
        parts = []
        for share, label in self._sizes.ticks():
            y = percent(share)
            parts.append(element("line", x2="100%", y1=y, y2=y, class_="grid"))
            parts.append(element("text", label, x=-8, y=y, dy=4, text_anchor="end"))
        for attempt in self._node.attempts[1:]:
            x = percent(self._times.share(attempt.began_s))
            parts.append(element("line", x1=x, x2=x, y2="100%", class_="restart"))
        return parts

    def _mark(self, kind: str, time_s: float, title: str) -> Markup:
        """On the node's line."""
        index = bisect.bisect_right(self._samples, time_s, key=lambda sample: sample.time_s)
        used_bytes = self._samples[max(0, index - 1)].used_bytes
        x, y = percent(self._times.share(time_s)), percent(self._sizes.share(used_bytes))
        return element("svg", element("title", title), _shape(kind), x=x, y=y)

    def _end_s(self, attempt: AttemptSummary) -> float:
        """A death lies where all ranks were last seen, since the launcher lingers after it."""
        own = [each for each in self._samples if attempt.began_s < each.time_s <= attempt.ended_s]
        if not own or words.tone(attempt.cause) != "bad":
            return attempt.ended_s
        return max(reversed(own), key=lambda x: sum(map(bool, x.bytes_by_rank.values()))).time_s

    def _marks(self) -> list[Markup]:
        spaced = {
            round(self._times.share(save.time_s) * _MOST_SAVE_MARKS): save
            for each in self._node.attempts
            for save in each.saves
        }
        marks = [self._mark("save", x.time_s, f"saved step {x.step}") for x in spaced.values()]
        for each in self._node.attempts:
            title = f"attempt {each.number}: {words.cause_name(each.cause)}"
            marks.append(self._mark(words.tone(each.cause), self._end_s(each), title))
        return marks

    def _band(self, label: str, began_s: float, ended_s: float, style: str) -> Markup:
        left, right = self._times.share(began_s), self._times.share(ended_s)
        place = f"left:{percent(left)};width:{percent(right - left)}"
        return element("div", element("span", label), class_=style, style=place, title=label)

    def _attempt_band(self, attempt: AttemptSummary) -> Markup:
        label = f"{attempt.number}: {words.cause_name(attempt.cause)}"
        return self._band(label, attempt.began_s, attempt.ended_s, "attempt")

    def _phase_bands(self) -> list[Markup]:
        bands = []
        for stretch in self._stretches:
            firsts = [next(group) for _, group in groupby(stretch, lambda sample: sample.phase)]
            for first, following in pairwise([*firsts, stretch[-1]]):
                style = _phase_style(first.phase)
                bands.append(self._band(first.phase, first.time_s, following.time_s, style))
        return bands

    def _legend(self) -> list[Markup]:
        node, limit = self._node, words.size(self._samples[-1].limit_bytes)
        keys = [_line_key("total", "total")]
        keys.append(
            _line_key("limit", f"limit, {limit}" + " (off the scale)" * (not self._shows_limit))
        )
        if node.estimated_bytes:
            keys.append(_line_key("estimate", f"estimate, {words.size(node.estimated_bytes)}"))
        keys += [_line_key(_rank_style(rank), f"rank {rank}") for rank in self._ranks]
        kinds = {words.tone(each.cause) for each in node.attempts}
        kinds |= {"save" for each in node.attempts if each.saves}
        marks = [_key(_shape(kind), name) for kind, name in _SHAPE_NAMES.items() if kind in kinds]
        seen = {sample.phase for sample in self._samples}
        phases = [
            element("li", element("i", class_=_phase_style(phase)), phase)
            for phase in PHASES
            if phase in seen
        ]
        return [element("ul", *row, class_="legend") for row in (keys, marks, phases)]

    def figure(self) -> Markup:
        name, peak = words.node_name(self._node), words.size(self._node.peak_bytes)
        about = f"Memory of {name} over time; the peak is {peak}"
        parts = [*self._axes(), self._curves(), *self._marks()]
        times = [element("text", label, x=percent(x), y=16) for x, label in self._times.ticks()]
        drawing = element(
            "div",
            element("div", *map(self._attempt_band, self._node.attempts), class_="bands"),
            element("svg", *parts, class_="plot", role="img", aria_label=about),
            element("div", *self._phase_bands(), class_="bands"),
            element("svg", *times, class_="times", aria_hidden="true"),
            class_="drawing",
        )
        return element("figure", drawing, element("figcaption", *self._legend()))
