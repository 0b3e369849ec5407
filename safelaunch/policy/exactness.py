"""How exactly a resume continues the training."""

from collections.abc import Collection

from safelaunch.policy.remedies.loaders import LOADER_PERSISTENCE, LOADER_WORKERS
from safelaunch.policy.remedies.row import Adjustments
from safelaunch.protocol.training import Trait

_REASONS = {
    Trait.OWN_RESUME_CODE: "the script's own resume code decides the data order and random draws",
    Trait.UNSEEN_SAVE: "we did not see the save, and judged it by its files",
    Trait.SOME_RANKS_SAVED: "only some ranks called save_state: the others' random state is lost",
    Trait.STREAMING: "streaming data may come in another order",
    Trait.PERSISTENT_WORKERS: "persistent loader workers draw other random numbers after a restart",
    Trait.UNORDERED_LOADER: "dataloader_in_order is off, so batches come in no fixed order",
    Trait.NO_DATA_SKIP: "ignore_data_skip starts the epoch's data again",
    Trait.SPANS_EPOCHS: "this transformers miscounts epochs that end inside an accumulation",
    Trait.MID_GENERATION: "it was saved inside a generation batch, which is generated anew",
    Trait.SYNCED_REFERENCE: "sync_ref_model changes the reference model, which no checkpoint holds",
    Trait.OWN_GENERATOR: "the collator or data set has a random generator that no checkpoint holds",
    Trait.MID_STEP: "it was saved in the middle of a step",
    Trait.PAUSED: "a callback had stopped the training there, which we take for a pause",
    Trait.OWN_SAMPLER: "a sampler that we do not know may give the data another order",
    Trait.MODEL_CHANGED: "the script had frozen or unfrozen weights, and must do so again",
    Trait.CALLBACK_STATE: "a callback keeps state that no checkpoint holds",
    Trait.CPU_ADAM: "DeepSpeed's offloaded optimizer resumes with a small drift",
    Trait.FSDP1: "FSDP1's resume has not been shown to be exact",
}
_REASONS_BY_REMEDY = {
    LOADER_PERSISTENCE: "loader workers that start anew for each epoch draw other random numbers",
    "stream_workers": "fewer workers read an iterable data set in another order",
    "data_processes": "fewer processes may have grouped and packed the data differently",
    "micro_batch": "a smaller micro-batch changes rounding and random draws",
}
# These still matter when no step is left to take.
_AFTER_THE_LAST_STEP = (Trait.CALLBACK_STATE, Trait.OWN_RESUME_CODE, Trait.UNSEEN_SAVE)


def why_draws_differ(traits: Collection[str], adjustments: Adjustments) -> list[str]:
    """Why the batches and random draws are not those of an undisturbed run."""
    return _why_data_draws_differ(traits, adjustments) + [
        reason for name, reason in _REASONS_BY_REMEDY.items() if name in adjustments
    ]


def _why_data_draws_differ(traits: Collection[str], adjustments: Adjustments) -> list[str]:
    if Trait.RANDOM_DATA in traits:
        subject = "a random collator or data set draws other numbers"
    elif Trait.UNPROBED_DATA in traits:
        subject = "the data could not be probed, and if it is random it draws other numbers"
    else:
        return []
    if LOADER_WORKERS in adjustments:
        return [f"{subject} with fewer loader workers"]
    return [f"{subject} after a resume in mid-epoch"] if Trait.MID_EPOCH in traits else []


def why_inexact(traits: Collection[str], adjustments: Adjustments, is_last: bool) -> list[str]:
    if is_last:
        return [_REASONS[trait] for trait in _AFTER_THE_LAST_STEP if trait in traits]
    reasons = [reason for trait, reason in _REASONS.items() if trait in traits]
    return why_draws_differ(traits, adjustments) + reasons


def verdict(reasons: Collection[str]) -> str:
    return f"may not be exact: {'; '.join(reasons)}" if reasons else "exact"
