"""What the user can do once we have nothing left to try, with the best evidence first."""

from collections.abc import Sequence

from safelaunch.causes import MEMORY_CAUSES, Cause
from safelaunch.failures.policy.outcome import Outcome
from safelaunch.protocol import Phase
from safelaunch.sizes import format_size

_BY_CAUSE = {
    Cause.SHARED_MEMORY_FULL: "enlarge /dev/shm: --shm-size in Docker, an emptyDir in Kubernetes",
    Cause.GPU_OUT_OF_MEMORY: "try gradient checkpointing, shorter sequences or sharding",
    Cause.COLLECTIVE_TIMEOUT: "look for code that only some ranks run",
    Cause.DEVICE_FAULT: "look for Xid errors in `dmesg`, or try another GPU or node",
    Cause.DISK_FULL: "free some space, or lower save_total_limit",
    Cause.BAD_CHECKPOINT: "`safelaunch checkpoints --deep` finds damage; --fresh starts anew",
    Cause.UNSUPPORTED_VERSIONS: "upgrade torch to 2.6 or later, and DeepSpeed to 0.16 or later",
}


def _from_the_ranks(outcome: Outcome) -> list[str]:
    """The kernel may have picked a rank that only waited for the one at work."""
    blamed, by_rank = outcome.diagnosis.blamed, outcome.advice_by_rank
    own = by_rank.get(blamed.rank or 0) if blamed else None
    return list(own or next(filter(None, by_rank.values()), ()))


def _from_measurements(outcome: Outcome, leak: str | None) -> list[str]:
    blamed = outcome.diagnosis.blamed
    phase = blamed.phase if blamed else None
    if phase in (Phase.LOAD, Phase.SETUP) and outcome.usage.loads_float32:
        return ["load in bfloat16, which halves the weights"]
    if outcome.has_stepped and leak:
        return [f"stop the growth: {leak}"]
    return ["look for what grows from step to step"] * (outcome.growth_bytes_per_step > 0)


def advice(
    outcome: Outcome, offers: Sequence[str], swap_hints: Sequence[str], leak: str | None
) -> list[str]:
    cause = outcome.diagnosis.cause
    if cause not in MEMORY_CAUSES:
        return [*offers, *filter(None, [_BY_CAUSE.get(cause)])]
    fewer_ranks = ", or run fewer ranks per node" * (len(outcome.step_by_rank) > 1)
    return [
        *_from_the_ranks(outcome),
        *_from_measurements(outcome, leak),
        *offers,
        *swap_hints,
        f"give it more than {format_size(outcome.limit.bytes)}{fewer_ranks}",
    ]
