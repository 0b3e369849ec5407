"""How an attempt ended on this node."""

import signal
from collections.abc import Mapping
from dataclasses import dataclass, field

from msgspec import Struct

from safelaunch.causes import Cause
from safelaunch.errors import EXIT_OUT_OF_MEMORY, EXIT_STALLED, EXIT_UNFINISHED, EXIT_USAGE
from safelaunch.failures.policy.diagnosis import Diagnosis, Evidence
from safelaunch.host.policy import Budget
from safelaunch.remedies.row import Usage

_EXIT_STATUSES = {
    Cause.OUT_OF_MEMORY: EXIT_OUT_OF_MEMORY,
    Cause.RESCUED: EXIT_OUT_OF_MEMORY,
    Cause.KILLED: 128 + signal.SIGKILL,
    Cause.STALLED: EXIT_STALLED,
    Cause.STOPPED: EXIT_UNFINISHED,
    Cause.TIME_LIMIT: EXIT_UNFINISHED,
    Cause.NODE_LOST: EXIT_UNFINISHED,
    Cause.DIFFERENT_JOB: EXIT_USAGE,
}


class Reported(Struct, frozen=True):
    """What the handlers of the ranks' messages have learned during an attempt."""

    usage: Usage
    failed_feature: str | None
    shared_weights: bool
    model_folder: str | None
    saved_step: int | None
    growth_bytes_per_step: float
    ignored_checkpoint: bool
    can_save_loop: bool
    safety_takes_disk: bool
    advice_by_rank: Mapping[int, tuple[str, ...]]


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
    has_stepped: bool = False
    ignored_checkpoint: bool = False  # it began to train without the one that it was offered
    saved_step: int | None = None  # at which all ranks saved and stopped
    growth_bytes_per_step: float = 0.0
    is_retry_wanted: bool = False  # whatever its cause: by the user, or for the kind of exception
    can_save_loop: bool = False  # and the run is too young to have had a safety checkpoint
    details: tuple[str, ...] = ()  # stacks and the like, as lines
    advice_by_rank: Mapping[int, tuple[str, ...]] = field(default_factory=dict)  # their own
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
