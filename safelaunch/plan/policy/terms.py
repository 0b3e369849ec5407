"""Quantities with bounds, and the named terms that a phase's figure is the sum of."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Span:
    """Never negative. `low` must hold for any script that fits what we read: we refuse on it."""

    low: float
    likely: float
    high: float

    def __add__(self, other: "Span | float") -> "Span":
        return _combine(lambda a, b: a + b, self, other)

    def __mul__(self, other: "Span | float") -> "Span":
        return _combine(lambda a, b: a * b, self, other)

    def at_most(self, other: "Span | float") -> "Span":
        return _combine(min, self, other)

    def at_least(self, other: "Span | float") -> "Span":
        return _combine(max, self, other)


def exactly(value: float) -> Span:
    return Span(value, value, value)


NOTHING = exactly(0)
ALWAYS = exactly(1)
PROBABLY = Span(0, 1, 1)
POSSIBLY = Span(0, 0, 1)


def _combine(operation: Callable[[float, float], float], a: Span, b: Span | float) -> Span:
    b = b if isinstance(b, Span) else exactly(b)
    return Span(operation(a.low, b.low), operation(a.likely, b.likely), operation(a.high, b.high))


@dataclass(frozen=True)
class Term:
    name: str
    size: Span  # bytes on one node
    is_guess: bool = False  # it grows with something unseen, such as the length of the rows


Phases = dict[str, list[Term]]


def total(terms: Iterable[Term]) -> Span:
    return sum((term.size for term in terms), NOTHING)


def scaled(terms: Iterable[Term], factor: Span | float) -> list[Term]:
    return [replace(term, size=term.size * factor) for term in terms]


def fullest(*moments: list[Term]) -> list[Term]:
    """Of moments in a phase that do not overlap, the one that is likely to hold most."""
    chosen = max(moments, key=lambda terms: total(terms).likely)
    worst = max(moments, key=lambda terms: total(terms).high)
    if worst is chosen or (excess := total(worst).high - total(chosen).high) <= 0:
        return chosen
    culprit = max(worst, key=lambda term: term.size.high)
    return [*chosen, Term(f"at worst, {culprit.name}", POSSIBLY * excess, culprit.is_guess)]
