"""Whether a job fits its budget, as launched and with the remedies that it needs."""

from collections.abc import Mapping
from dataclasses import dataclass

from safelaunch.policy.job import Job


@dataclass(frozen=True)
class Measured:
    """A peak that an earlier attempt or run of this job reached in one phase."""

    phase: str
    peak_bytes: int
    cut_off: bool  # by a kill, so the phase needs at least this much
    adjustments: Mapping[str, int]


def weights_bytes(job: Job) -> int | None:
    return job.model and job.model.parameters * 2 * job.local_ranks
