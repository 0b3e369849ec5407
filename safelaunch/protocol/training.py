"""Messages about training, saving and resuming."""

from typing import Any

from safelaunch.protocol import Message


def digest(text: str) -> str:
    """Stands in a job's description for a value that is long or secret."""
    import hashlib

    return "#" + hashlib.sha256(text.encode(errors="replace")).hexdigest()[:12]


class Trait:
    """Properties of a job that can make a resume inexact. The names appear in the journal."""

    RANDOM_DATA = "random_data"
    OWN_GENERATOR = "own_generator"
    UNPROBED_DATA = "unprobed_data"
    STREAMING = "streaming"
    PERSISTENT_WORKERS = "persistent_workers"
    NO_DATA_SKIP = "no_data_skip"
    UNORDERED_LOADER = "unordered_loader"
    SPANS_EPOCHS = "spans_epochs"
    MID_EPOCH = "mid_epoch"
    MID_STEP = "mid_step"
    SHORT_OF_END = "short_of_end"  # neither the last step nor early stopping ends training here
    PAUSED = "paused"
    OWN_SAMPLER = "own_sampler"
    MODEL_CHANGED = "model_changed"
    MID_GENERATION = "mid_generation"
    SYNCED_REFERENCE = "synced_reference"
    CALLBACK_STATE = "callback_state"
    CPU_ADAM = "cpu_adam"
    FSDP1 = "fsdp1"
    OWN_RESUME_CODE = "own_resume_code"
    SOME_RANKS_SAVED = "some_ranks_saved"
    UNSEEN_SAVE = "unseen_save"


class OutputFolder(Message):
    """Request, before the script writes there. Answer: Proceed."""

    path: str


class ModelSaved(Message):
    path: str


class LoaderStarts(Message):
    workers: int
    prefetch: int
    fewest_workers: int  # equal to `workers` where the data's order depends on them
    is_iterable: bool = False
    is_persistent: bool = False
    pins: bool = False


class TrainBegins(Message):
    """Request, at `Trainer.train()`. Answer: TrainPlan."""

    asked_checkpoint: str | None
    asked_as_call: int | None  # an earlier call that was handed this very value
    output_folder: str
    description: dict[str, str]
    traits: list[str]
    cannot_resume: str | None


class TrainPlan(Message):
    overrides: bool = False  # whether `checkpoint` replaces what the script asked for
    checkpoint: str | None = None
    is_ours: bool = False  # this run wrote it; only then do the fields below apply
    takes_no_step: bool = False
    epoch_end_pending: bool = False
    callbacks: dict[str, Any] = {}
    sampler: dict[str, str] = {}
    # For a call that had finished:
    end_folder: str | None = None
    best_checkpoint: str | None = None
    result: dict[str, Any] = {}


class TrainEnding(Message):
    """Request, before the `on_train_end` callbacks. Answer: EndPlan."""

    has_checkpoint: bool
    state_bytes: int


class EndPlan(Message):
    end_folder: str  # for each rank's random state, and the Trainer's state
    checkpoint_folder: str | None  # where to save the end state, if we should


class TrainEnded(Message):
    """Request. Answer: Proceed."""

    step: int
    best_checkpoint: str | None
    result: dict[str, Any]
    callbacks: dict[str, Any]


class SaveBegins(Message):
    """Request, before the first byte is written. Answer: Proceed."""

    key: str  # the same on every rank that takes part
    path: str
    step: int
    is_private: bool = False  # the supervisor asked for it
    is_rescue: bool = False


class AboutToRotate(Message):
    """Request, before the Trainer deletes what it takes for old checkpoints. Answer: Proceed."""

    key: str


class SaveEnded(Message):
    """Request. Answer: Proceed."""

    key: str
    traits: list[str] = []
    is_last: bool = False
    epoch_end_pending: bool = False
    callbacks: dict[str, Any] = {}
    sampler: dict[str, str] = {}


class SaveSealed(Message):
    """Request: the script has added what it adds after a save. Answer: Proceed."""

    key: str
    at_next_step: bool = False  # then any rank that takes part has begun this save
    callbacks: dict[str, Any] = {}


class LoadState(Message):
    """Request, at `Accelerator.load_state`. Answer: StateToLoad."""

    path: str | None


class StateToLoad(Message):
    path: str | None
    step: int
    is_resume: bool


class LoopBegins(Message):
    """Request, at a hand-written loop's first optimizer step. Answer: Proceed."""

    loaded_checkpoint: str | None
    description: dict[str, str]


class TrackerOpens(Message):
    """Request. Answer: TrackerPlan."""

    tracker: str


class TrackerPlan(Message):
    key: str
    run: str | None  # the tracker's run that an earlier attempt opened at this point
    first_step: int | None  # where this attempt's training starts, if that is known


class TrackerOpened(Message):
    key: str
    run: str
