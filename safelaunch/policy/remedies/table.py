"""The remedy table: every setting that we change to see a job through, and when."""

from collections.abc import Iterator
from dataclasses import dataclass

from safelaunch.policy.remedies.engines import ENGINE_REMEDIES
from safelaunch.policy.remedies.loaders import (
    DRAW_ALTERING_LOADER_REMEDIES,
    HARMLESS_LOADER_REMEDIES,
    OPT_IN_LOADER_REMEDIES,
)
from safelaunch.policy.remedies.own import OwnRemedy
from safelaunch.policy.remedies.row import (
    AFTER_LOADING,
    WORTH_AN_ATTEMPT_BYTES,
    Adjustments,
    Change,
    Remedy,
    Usage,
)
from safelaunch.policy.remedies.swap import SWAP_REMEDIES
from safelaunch.policy.remedies.tuning import MICRO_BATCH_REMEDY, TUNING_REMEDIES
from safelaunch.policy.wording import plural
from safelaunch.protocol import Phase

SHARE_WEIGHTS = "share_weights"
CONCURRENT_LOADS = "concurrent_loads"


def _duplicated_bytes(usage: Usage) -> int:
    return (usage.unshared_copies - 1) * usage.copy_bytes


# In the order in which they are tried, once `_tier` has sorted them.
REMEDIES = (
    Remedy(
        name=SHARE_WEIGHTS,
        phases=AFTER_LOADING | {Phase.LOAD},
        saves="a copy of the weights for each rank",
        costs="node-local disk for one converted copy",
        next_value=lambda usage: 1 if _duplicated_bytes(usage) >= WORTH_AN_ATTEMPT_BYTES else None,
        describe=lambda _: "sharing one copy of the weights between the ranks",
        by_hand=lambda _: "--share-weights on",
    ),
    Remedy(
        name=CONCURRENT_LOADS,
        phases=frozenset({Phase.LOAD, Phase.SETUP}),
        saves="what the other ranks would hold while they load",
        costs="a slower start",
        next_value=lambda usage: usage.concurrent_loads // 2 or None,
        describe=lambda ranks: f"loading the model {plural(ranks, 'rank')} at a time",
    ),
    *ENGINE_REMEDIES,
    *HARMLESS_LOADER_REMEDIES,
    *TUNING_REMEDIES,
    *SWAP_REMEDIES,
    *DRAW_ALTERING_LOADER_REMEDIES,
    *OPT_IN_LOADER_REMEDIES,
    MICRO_BATCH_REMEDY,
)
_RISING = {row.name for row in REMEDIES if row.higher_goes_further}


def _further(name: str, first: int, second: int) -> int:
    return max(first, second) if name in _RISING else min(first, second)


def merged(first: Adjustments, second: Adjustments) -> dict[str, int]:
    """Of two values for one remedy, the one that goes further."""
    both = {**first, **second}
    return {name: _further(name, value, first.get(name, value)) for name, value in both.items()}


def by_hand(name: str, value: int) -> str | None:
    return next((row.by_hand(value) for row in REMEDIES if row.name == name and row.by_hand), None)


def _tier(row: Remedy) -> int:
    return 2 if row.needs_opt_in else int(row.alters_draws)


@dataclass(frozen=True)
class Table:
    """Our rows and the user's, with what the user has allowed and disabled."""

    allowed: frozenset[str] = frozenset()
    disabled: frozenset[str] = frozenset()
    own: tuple[OwnRemedy, ...] = ()

    def _rows(self) -> list[Remedy]:
        rows = (*REMEDIES, *(each.as_row() for each in self.own))
        return sorted((row for row in rows if row.name not in self.disabled), key=_tier)

    def permitted(self, adjustments: Adjustments) -> dict[str, int]:
        return {name: value for name, value in adjustments.items() if name not in self.disabled}

    def describe(self, adjustments: Adjustments) -> list[str]:
        return [
            row.describe(adjustments[row.name]) for row in self._rows() if row.name in adjustments
        ]

    def _helpful(
        self, cause: str, phases: frozenset[str], usage: Usage, adjustments: Adjustments
    ) -> Iterator[tuple[Remedy, int]]:
        for row in self._rows():
            if cause in row.causes and phases & row.phases:
                value, before = row.next_value(usage), adjustments.get(row.name)
                if value is not None and (
                    before is None or _further(row.name, value, before) != before
                ):
                    yield row, value

    def next_changes(
        self,
        cause: str,
        phases: frozenset[str],
        usage: Usage,
        adjustments: Adjustments,
        *,
        only_harmless: bool = False,
    ) -> tuple[Change, ...]:
        """The cheapest row that can help, and more while they cannot yet cover the shortfall."""
        changes: list[Change] = []
        missing_bytes = usage.shortfall_bytes
        for row, value in self._helpful(cause, phases, usage, adjustments):
            if (row.needs_opt_in and row.name not in self.allowed) or (
                only_harmless and _tier(row)
            ):
                continue
            changes.append(Change(row.name, value, row.describe(value)))
            if row.gain_bytes is None:
                break
            if (missing_bytes := missing_bytes - row.gain_bytes(usage, value)) <= 0:
                break
        return tuple(changes)

    def offers(
        self, cause: str, phases: frozenset[str], usage: Usage, adjustments: Adjustments
    ) -> list[str]:
        """What would be tried next, if the user allowed it."""
        return [
            f"--allow-remedies {row.name} would retry {row.describe(value)}; the cost: {row.costs}"
            for row, value in self._helpful(cause, phases, usage, adjustments)
            if row.needs_opt_in and row.name not in self.allowed
        ]


def describe(adjustments: Adjustments) -> list[str]:
    """Those that our own rows made."""
    return Table().describe(adjustments)
