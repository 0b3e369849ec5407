"""What the plan foresees that swap could carry."""

from safelaunch.policy.estimate.amounts import Amounts
from safelaunch.policy.estimate.terms import total
from safelaunch.policy.estimate.zero_state import ZeroState
from safelaunch.policy.job import Job
from safelaunch.policy.plan import Plan
from safelaunch.policy.remedies.row import Adjustments
from safelaunch.policy.swap import Spike
from safelaunch.protocol import Phase

_BEFORE_ANYTHING_IS_PINNED = (Phase.DATA, Phase.LOAD)


def pinned_bytes(job: Job, adjustments: Adjustments) -> int:
    """What offloading keeps page-locked for the GPU's sake, and so out of swap."""
    if job.model is None or not job.readable or job.training.on_cpu:
        return 0
    amounts = Amounts(job, job.model, adjustments)
    engine = amounts.engine
    if engine.name == "fsdp" and engine.parameter_offload:  # the weights, and their gradients
        size = amounts.frozen_size + amounts.trainable_size * 2
        return int((size * amounts.node_share).likely)
    if engine.name != "deepspeed":
        return 0
    state = ZeroState(amounts)
    terms = state.before_first_step() if engine.pins_optimizer is not False else []
    return int(total(terms + state.weights()).likely)


def foreseen_spike(plan: Plan) -> Spike | None:
    """Training, if that is over the budget. Otherwise the phase that is furthest over, if any."""
    limit_bytes = plan.budget.bytes
    excess = {
        phase: int(size.likely - limit_bytes)
        for phase, size in plan.adjusted.counted.items()
        if size.likely > limit_bytes
    }
    if not excess:
        return None
    phase = Phase.TRAIN if Phase.TRAIN in excess else max(excess, key=excess.__getitem__)
    is_pinning = not set(excess) <= set(_BEFORE_ANYTHING_IS_PINNED)
    return Spike(
        phase, excess[phase], limit_bytes, pinned_bytes(plan.job, plan.adjustments) * is_pinning
    )
