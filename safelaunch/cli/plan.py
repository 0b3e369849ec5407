"""`safelaunch plan`: say what would happen, and run none of the user's code."""

from collections.abc import Sequence

from safelaunch.policy.budget import Budget
from safelaunch.policy.job import Job
from safelaunch.policy.plan import Measured, weights_bytes


def show_plan(
    job: Job, budget: Budget, measured: Sequence[Measured], *, share_weights: str, as_json: bool
) -> int:
    print(f"weights: {weights_bytes(job)} bytes of {budget.bytes}")
    return 0
