"""The remedy table: every setting that we change to see a job through, and when."""

from collections.abc import Iterator

from msgspec import Struct

from safelaunch.causes import Cause
from safelaunch.journal.policy.records import OWN_PREFIX
from safelaunch.protocol import Phase
from safelaunch.remedies.engines import ENGINE_REMEDIES
from safelaunch.remedies.loaders import (
    DRAW_ALTERING_LOADER_REMEDIES,
    HARMLESS_LOADER_REMEDIES,
    OPT_IN_LOADER_REMEDIES,
)
from safelaunch.remedies.row import (
    AFTER_LOADING,
    ALL_PHASES,
    WORTH_AN_ATTEMPT_BYTES,
    Adjustments,
    Change,
    Remedy,
    Usage,
)
from safelaunch.remedies.tuning import MICRO_BATCH_REMEDY, SWAP_REMEDIES, TUNING_REMEDIES
from safelaunch.wording import plural

REMEDIED_CAUSES = (
    Cause.OUT_OF_MEMORY,
    Cause.SHARED_MEMORY_FULL,
    Cause.GPU_OUT_OF_MEMORY,
    Cause.COLLECTIVE_TIMEOUT,
    Cause.STALLED,
    Cause.CRASH,
)

SHARE_WEIGHTS = "share_weights"
CONCURRENT_LOADS = "concurrent_loads"


class OwnRemedy(Struct, frozen=True):
    name: str
    args: tuple[str, ...] = ()
    env: tuple[tuple[str, str], ...] = ()
    causes: frozenset[str] = frozenset({Cause.OUT_OF_MEMORY})
    phases: frozenset[str] = ALL_PHASES

    def as_row(self) -> Remedy:
        return Remedy(
            name=OWN_PREFIX + self.name,
            phases=self.phases,
            causes=self.causes,
            saves="",
            costs="",
            next_value=lambda _: 1,
            describe=lambda _: f"with your remedy {self.name}",
        )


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


class Table(Struct, frozen=True):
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

    def _needs_asking(self, row: Remedy, alters_unasked: bool) -> bool:
        alters = row.needs_opt_in or (row.alters_draws and not alters_unasked)
        return alters and row.name not in self.allowed

    def next_changes(
        self,
        cause: str,
        phases: frozenset[str],
        usage: Usage,
        adjustments: Adjustments,
        *,
        alters_unasked: bool = True,
    ) -> tuple[Change, ...]:
        """The cheapest row that can help, and more while they cannot yet cover the shortfall."""
        changes: list[Change] = []
        missing_bytes = usage.shortfall_bytes
        for row, value in self._helpful(cause, phases, usage, adjustments):
            if self._needs_asking(row, alters_unasked):
                continue
            changes.append(Change(row.name, value, row.describe(value)))
            if row.gain_bytes is None:
                break
            if (missing_bytes := missing_bytes - row.gain_bytes(usage, value)) <= 0:
                break
        return tuple(changes)

    def offers(
        self,
        cause: str,
        phases: frozenset[str],
        usage: Usage,
        adjustments: Adjustments,
        *,
        alters_unasked: bool = True,
    ) -> list[str]:
        """What would be tried next, if the user allowed it."""
        return [
            f"--allow-remedies {row.name} would retry {row.describe(value)}; the cost: {row.costs}"
            for row, value in self._helpful(cause, phases, usage, adjustments)
            if self._needs_asking(row, alters_unasked)
        ]


def describe(adjustments: Adjustments) -> list[str]:
    """Those that our own rows made."""
    return Table().describe(adjustments)
