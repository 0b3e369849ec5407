"""How a run stands now, as `safelaunch status` tells it."""

from dataclasses import dataclass

from safelaunch.causes import Cause
from safelaunch.journal.policy.records import Joined, Launched, Saved
from safelaunch.journal.policy.status import Figures

_STOPS = (Cause.STOPPED, Cause.INTERRUPTED, Cause.TERMINATED, Cause.TIME_LIMIT)


class RunState:
    RUNNING = "running"
    FINISHED = "finished"
    STOPPED = "stopped"  # by a person, or by the scheduler
    FAILED = "failed"
    DEAD = "dead"  # its supervisor recorded no ending


def state_of(outcome: str | None, is_live: bool) -> str:
    if is_live:
        return RunState.RUNNING
    if outcome is None:
        return RunState.DEAD
    if outcome == Cause.SUCCESS:
        return RunState.FINISHED
    return RunState.STOPPED if outcome in _STOPS else RunState.FAILED


@dataclass(frozen=True)
class Standing:
    id: str
    folder: str
    state: str
    outcome: str | None
    script: str | None
    launch: Launched | None
    joined: Joined | None
    attempts: int
    last_cause: str | None  # of the latest attempt that has ended
    is_in_attempt: bool
    is_stopping: bool
    silent_s: float | None  # since its heartbeat, where nothing surer shows whether it lives
    figures: Figures
    checkpoint: Saved | None  # the newest whose files are in place
    memory_node: int | None = None  # the fullest, which `figures` describe

    @property
    def is_live(self) -> bool:
        return self.state == RunState.RUNNING

    @property
    def left_s(self) -> float | None:
        step, total, step_s = self.figures.step, self.figures.total_steps, self.figures.step_s
        if not (self.is_live and self.is_in_attempt and total and step_s) or step is None:
            return None
        return max(0, total - step) * step_s

    @property
    def unsaved_steps(self) -> int | None:
        """What a kill would cost now."""
        step, resume_step = self.figures.step, self.figures.resume_step
        if not self.is_live or resume_step is None:
            return None
        return max(0, (step or 0) - resume_step) if self.is_in_attempt else 0

    @property
    def unsaved_s(self) -> float | None:
        steps, step_s = self.unsaved_steps, self.figures.step_s
        return None if steps is None or step_s is None else steps * step_s
