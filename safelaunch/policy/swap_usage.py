"""What an attempt showed about swap, for the remedies to go by."""

from dataclasses import dataclass


@dataclass(frozen=True)
class SwapUsage:
    pass
