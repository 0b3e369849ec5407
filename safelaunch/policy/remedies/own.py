"""Remedies that the user writes in the settings: arguments or variables for the next attempt."""

from dataclasses import dataclass

from safelaunch.policy.causes import Cause
from safelaunch.policy.remedies.row import ALL_PHASES, Remedy

OWN_PREFIX = "own:"  # before its name, in the adjustments
REMEDIED_CAUSES = (
    Cause.OUT_OF_MEMORY,
    Cause.SHARED_MEMORY_FULL,
    Cause.GPU_OUT_OF_MEMORY,
    Cause.COLLECTIVE_TIMEOUT,
    Cause.STALLED,
    Cause.CRASH,
)


@dataclass(frozen=True)
class OwnRemedy:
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
