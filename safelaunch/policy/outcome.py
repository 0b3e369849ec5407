"""How an attempt ended on this node."""

import signal
from collections.abc import Mapping
from dataclasses import dataclass, field

from safelaunch.errors import EXIT_OUT_OF_MEMORY, EXIT_STALLED, EXIT_UNFINISHED, EXIT_USAGE
from safelaunch.policy.budget import Budget
from safelaunch.policy.causes import Cause
from safelaunch.policy.diagnose import Diagnosis, Evidence
from safelaunch.policy.remedies.row import Usage

_EXIT_STATUSES = {
    Cause.OUT_OF_MEMORY: EXIT_OUT_OF_MEMORY,
    Cause.RESCUED: EXIT_OUT_OF_MEMORY,
    Cause.KILLED: 128 + signal.SIGKILL,
    Cause.STALLED: EXIT_STALLED,
    Cause.TIME_LIMIT: EXIT_UNFINISHED,
    Cause.NODE_LOST: EXIT_UNFINISHED,
    Cause.DIFFERENT_JOB: EXIT_USAGE,
}


@dataclass(frozen=True)
class Outcome:
    diagnosis: Diagnosis
    evidence: Evidence
    phases: frozenset[str]  # of all ranks at the end; empty if none reported in
    is_in_view: bool  # whether we would have seen any training that it did
    shared_weights: bool
    usage: Usage
    peak_bytes_by_phase: Mapping[str, int]
    limit: Budget  # the tightest one at the end
    model_folder: str | None = None
    refusal: str = ""
    first_limit_bytes: int = 0  # what the job could have had when the attempt began
    lasted_s: float = 0.0
    saved_step: int | None = None  # at which all ranks saved and stopped
    growth_bytes_per_step: float = 0.0
    details: tuple[str, ...] = ()  # stacks and the like, as lines
    step_by_rank: Mapping[int, int | None] = field(default_factory=dict)

    @property
    def peak_bytes(self) -> int:
        return max(self.peak_bytes_by_phase.values(), default=0)

    @property
    def exit_status(self) -> int:
        if self.diagnosis.cause in _EXIT_STATUSES:
            return _EXIT_STATUSES[self.diagnosis.cause]
        if self.diagnosis.signal:
            return 128 + self.diagnosis.signal
        status = self.evidence.launcher_status
        return 128 - status if status < 0 else status
