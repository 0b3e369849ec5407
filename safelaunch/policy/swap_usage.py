"""What an attempt showed about swap, for the remedies to go by."""

from dataclasses import dataclass


@dataclass(frozen=True)
class SwapUsage:
    allowed_bytes: int = 0  # what the attempt was let have
    reachable_bytes: int = 0  # the most that we could let the next one have
    limit_bytes: int = 0  # on its RAM
