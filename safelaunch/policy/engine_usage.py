"""What an attempt showed about DeepSpeed or FSDP, for the remedies to go by."""

from dataclasses import dataclass


@dataclass(frozen=True)
class EngineUsage:
    pass
