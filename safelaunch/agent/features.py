"""The features that the agent can go on without, and the three ways in which one is dropped."""

import enum
from collections.abc import Iterator
from contextlib import contextmanager

from safelaunch.agent.link import link, was_raised_while_waiting
from safelaunch.protocol.debug import log_swallowed
from safelaunch.protocol.emergency import EMERGENCY_FEATURE
from safelaunch.protocol.loops import LOOP_FEATURE
from safelaunch.protocol.process import FEATURE_OFF_PREFIX, FeatureFailed
from safelaunch.protocol.training import CENSUS_FEATURE, END_STATE_FEATURE


@enum.unique
class Feature(enum.Enum):
    """A value is only the wording after "going on without", and is free to change."""

    __hash__ = object.__hash__  # Enum's is written in Python, and each patched call looks one up

    EXIT_REPORTS = "knowing how the ranks end"
    LAUNCHER_START = "a faster start of the launcher"
    SIGNALS = "saving on a signal"
    WORKER_SIGNALS = "keeping loader workers alive through a signal"
    SEEDS = "the same random state on every attempt"
    BUILD_LOCKS = "clearing the locks of a killed compiler"
    TURNS = "taking turns"
    MODEL_LOADING = "sharing weights and taking turns"
    DIFFUSERS_LOADING = "turns at loading diffusers' models"
    SHARING = "sharing weights"
    BROADCASTS = "keeping weights shared through the first broadcast"
    RANDOM_STATES = "letting torch load a checkpoint's random state"
    ADAPTER_DEVICE = "loading a resumed adapter on each rank's own GPU"
    SAVE_COSTS = "knowing what a save takes"
    ZERO_SAVES = "low-memory saves under DeepSpeed"
    FSDP1_SAVES = "low-memory saves under FSDP1"
    FSDP2_SAVES = "low-memory saves under FSDP2"
    LOW_MEMORY_RESUMES = "light resumes"
    NVME_RESUMES = "completing a resume from NVMe"
    ZERO_SETTINGS = "the remedies for DeepSpeed's settings"
    ZERO_INIT = "an early zero.Init"
    FLATTENING_TURNS = "turns at ZeRO's set-up"
    LATE_PLAN = "a plan for the real model"
    LOADER_REMEDIES = "the loader remedies"
    FINGERPRINTS = "fingerprints of the data"
    OUTPUTS = "knowing where the results go"
    HUB_UPLOADS = "keeping safelaunch's folders off the Hub"
    NATIVE_FILES = "seeing the files that a save writes"
    TRAINER = "following and resuming the Trainer"
    EMERGENCY_CHECKPOINTS = "rescue checkpoints"
    END_STATE = "checkpoints of the end state"
    CENSUS = "keeping the state that a checkpoint lacks"
    REDONE_STEPS = "checking redone steps"
    DDP_BUCKETS = "keeping DDP's order of summing"
    LOOP_STEPS = "counting a loop's steps"
    LOOP_SAVES = "following save_state and load_state"
    LOOP_CHECKPOINTS = "checkpoints of this loop"
    LOOP_LENGTH = "a total of steps in `status`"
    LOOP_LOGS = "leaving out the steps that a tracker has had"
    LIGHTNING = "checkpoints of this Lightning fit"
    EVALUATION_FILES = "keeping an evaluation's predictions out of host RAM"
    EVALUATION_ADVICE = "naming what an evaluation's RAM depends on"
    WANDB = "continuing the W&B run"
    MLFLOW = "continuing the MLflow run"
    TENSORBOARD = "continuing the TensorBoard run"
    SHARD_SIZE = "smaller shards"
    GPU_REMEDIES = "the remedies for GPU memory"
    COLLECTIVE_TIMEOUT = "a longer collective timeout"
    DATA_PROCESSES = "fewer processes for preparing data"
    LEAKS = "naming a leak"


# Journals hold these after FEATURE_OFF_PREFIX, so they never change. `all_or_none` needs one.
_STORED_NAMES = {
    Feature.EMERGENCY_CHECKPOINTS: EMERGENCY_FEATURE,
    Feature.END_STATE: END_STATE_FEATURE,
    Feature.CENSUS: CENSUS_FEATURE,
    Feature.LOOP_CHECKPOINTS: LOOP_FEATURE,
    Feature.LOW_MEMORY_RESUMES: "light resumes",
    Feature.ZERO_INIT: "an early zero.Init",
}
# A turn that could not be given up at a collective would be a deadlock.
_DEPENDENTS = {
    Feature.TURNS: (Feature.MODEL_LOADING, Feature.DIFFUSERS_LOADING, Feature.FLATTENING_TURNS)
}

switched_off: set[Feature] = set()  # in this process, since one of their patches does not fit


def say_going_on_without(what: Feature | str, reason: str) -> None:
    link.notice(f"going on without {what.value if isinstance(what, Feature) else what}: {reason}")


def switch_off(feature: Feature, reason: str) -> None:
    if feature not in switched_off:
        switched_off.update((feature, *_DEPENDENTS.get(feature, ())))
        say_going_on_without(feature, reason)


def is_off(feature: Feature) -> bool:
    """Because a patch does not fit, or because it failed an earlier attempt."""
    stored_name = _STORED_NAMES.get(feature)
    has_failed = stored_name is not None and FEATURE_OFF_PREFIX + stored_name in link.adjustments
    return has_failed or feature in switched_off


@contextmanager
def best_effort(what: Feature | str) -> Iterator[None]:
    """Turn a failure in our own code into one line. Never put the user's code inside."""
    try:
        yield
    except Exception as error:
        if was_raised_while_waiting(error):
            raise
        log_swallowed()
        say_going_on_without(what, f"{type(error).__name__}: {error}")


@contextmanager
def all_or_none(feature: Feature) -> Iterator[None]:
    """For code that changes collectives or a checkpoint's contents, and so cannot be skipped.

    If it fails, so does the attempt, and in the next one `is_off(feature)` on every rank.
    """
    stored_name = _STORED_NAMES[feature]
    try:
        yield
    except Exception as error:
        link.tell(FeatureFailed(stored_name, f"{type(error).__name__}: {error}"[:300]))
        raise
