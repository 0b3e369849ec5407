"""Host RAM on one node in each phase of a job, as sums of named terms with bounds."""

from safelaunch.policy.estimate import fsdp, plain, processes, zero
from safelaunch.policy.estimate.amounts import Amounts
from safelaunch.policy.estimate.terms import Phases
from safelaunch.policy.job import Job, Model
from safelaunch.policy.remedies.row import Adjustments
from safelaunch.protocol import Phase


def estimate(job: Job, model: Model, adjustments: Adjustments) -> Phases:
    """With no adjustments, this is the job under the plain launcher."""
    amounts = Amounts(job, model, adjustments)
    if job.engine.name == "deepspeed":
        by_engine = zero.phases(amounts)
    elif job.engine.name == "fsdp" and not job.training.on_cpu:  # on CPU, accelerate drops it
        by_engine = fsdp.phases(amounts)
    else:
        by_engine = plain.phases(amounts)
    return {
        phase: [term for term in terms + by_engine.get(phase, []) if term.size.high]
        for phase, terms in processes.phases(amounts).items()
        if phase != Phase.SAVE or job.training.saves
    }
