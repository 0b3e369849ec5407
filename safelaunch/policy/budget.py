"""How much host RAM a job may use."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Budget:
    """Memory that the kernel cannot reclaim, so page cache is not counted."""

    bytes: int
    source: str  # fits after "the limit is", as in "Slurm job 8543012's allocation"
