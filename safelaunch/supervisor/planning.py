"""The check before launch."""

from collections.abc import Callable, Sequence

from safelaunch.policy.budget import Budget
from safelaunch.policy.job import Job
from safelaunch.policy.plan import Measured, weights_bytes
from safelaunch.protocol import Message
from safelaunch.sizes import format_size


class Planner:
    def __init__(
        self,
        job: Job,
        budget: Budget,
        measured: Sequence[Measured],
        *,
        share_weights: str,
        force: bool,
        say: Callable[[str], None],
    ) -> None:
        size = weights_bytes(job)
        self.summary = (
            f"needs {format_size(size)} for weights" if size else "its need is not yet known"
        )
        self.late_adjustments: dict[str, int] = {}

    def check(self) -> dict[str, int]:
        return {}

    def handle(self, rank: object, message: Message) -> bool:
        return False
