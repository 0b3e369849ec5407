"""Messages about training, saving and resuming."""

from typing import Any

from safelaunch.protocol import Message

END_STATE_FEATURE = "checkpoints of the end state"
SAMPLES_PREFIX = "samples-"  # of a file in the runtime folder, with what a loader has fetched
CENSUS_FEATURE = "the census"
STATE_FILE_PREFIX = "safelaunch_state_"


def state_file_name(rank: int, is_addition: bool = False) -> str:
    """In a checkpoint. The addition has what the script changed right after the save."""
    return f"{STATE_FILE_PREFIX}{rank}{'_added' * is_addition}.zip"


def digest(text: str) -> str:
    """Stands in a job's description for a value that is long or secret."""
    import hashlib

    return "#" + hashlib.sha256(text.encode(errors="replace")).hexdigest()[:12]


class Fact:
    """Keys of a job's description, beside its arguments' names. They appear in the journal."""

    WORLD_SIZE = "the world size"
    ENGINE = "the engine"
    ZERO_STAGE = "the ZeRO stage"
    BATCH_SIZE = "the batch size"
    BASE_MODEL = "the base model"
    TRAINABLE_WEIGHTS = "the trainable weights' shapes and types"
    TRAIN_LENGTH = "the training data's length"
    EVAL_LENGTH = "the evaluation data's length"
    # From before `DataSeen`:
    END_SAMPLES = "the training data's first or last sample"
    SPREAD_SAMPLES = "the training data's content"


class Trait:
    """Properties of a job that can make a resume inexact. The names appear in the journal."""

    RANDOM_DATA = "random_data"
    OWN_GENERATOR = "own_generator"
    COUNTING_DATA = "counting_data"  # a fetch changes one of the data set's numbers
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
    OWN_SAMPLER = "own_sampler"  # this and the next: only in saves that have no state file
    MODEL_CHANGED = "model_changed"
    MID_GENERATION = "mid_generation"
    SYNCED_REFERENCE = "synced_reference"
    CALLBACK_STATE = "callback_state"  # only in saves that have no state file
    NO_CENSUS = "no_census"
    NO_POSITION = "no_position"
    CPU_ADAM = "cpu_adam"
    FSDP1 = "fsdp1"
    OWN_RESUME_CODE = "own_resume_code"
    SOME_RANKS_SAVED = "some_ranks_saved"
    UNSEEN_SAVE = "unseen_save"
    OWN_LOADER = "own_loader"  # a subclass loads the weights, from wherever it put them
    NO_EPOCH_END_REPLAY = "no_epoch_end_replay"


class DataCheck:
    """How the samples that an earlier attempt fingerprinted read now."""

    NOT_COMPARED = "not_compared"
    SAME = "same"
    CHANGED = "changed"
    NEVER_REPEATS = "never_repeats"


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


class WhichData(Message):
    """Request, before TrainBegins, or without a folder before LoopBegins. Answer: DataToCheck."""

    output_folder: str | None


class DataToCheck(Message):
    """Empty unless the training is about to be resumed."""

    batches: list[dict[str, Any]] = []
    is_of_a_view: bool = False
    described: list[str] = []  # the names in its recorded description


class DataSeen(Message):
    traits: list[str]
    batches: list[dict[str, Any]]
    is_of_a_view: bool


class TrainBegins(Message):
    """Request, at `Trainer.train()`. Answer: TrainPlan."""

    asked_checkpoint: str | None
    asked_as_call: int | None  # an earlier call that was handed this very value
    output_folder: str
    description: dict[str, str]
    traits: list[str]
    cannot_resume: str | None
    data_check: str = DataCheck.NOT_COMPARED


class TrainStarted(Message):
    """Request, once the Trainer has loaded whatever it resumes from. Answer: Proceed."""

    step: int


class TrainPlan(Message):
    overrides: bool = False  # whether `checkpoint` replaces what the script asked for
    checkpoint: str | None = None
    is_ours: bool = False  # this run wrote it; only then do the fields below apply
    takes_no_step: bool = False
    epoch_end_pending: bool = False
    state_files: list[str] = []  # to be put back in this order
    was_paused: bool = False
    most_growth_bytes: int | None = None  # if the memory ran out
    # From the journal, for a save that has no state file:
    callbacks: dict[str, Any] = {}
    sampler: dict[str, str] = {}
    # For any call:
    settings_changed: bool = False
    steps_file: str | None = None
    is_retry: bool = False
    ran_out_evaluating: bool = False
    # For a call that had finished:
    end_folder: str | None = None
    best_checkpoint: str | None = None
    result: dict[str, Any] = {}


class StateRestored(Message):
    """Request, once a rank is where the run's checkpoint was. Answer: Proceed."""

    reasons: list[str]  # why it may not be exact
    has_census: bool
    has_position: bool
    is_deterministic: bool


class StepsRedone(Message):
    """Once from each rank of a retry: how the steps that it did again compare."""

    steps: list[int] = []  # the first and the last, if there were any
    other_data_at: int | None = None
    other_loss_at: int | None = None
    losses: list[str] = []  # there, before and now
    saw_data: bool = True
    saw_loss: bool = True
    is_deterministic: bool = True


class TrainEnding(Message):
    """Request, before the `on_train_end` callbacks. Answer: EndPlan."""

    can_save: bool  # and no checkpoint has the end state yet
    state_bytes: int


class EndPlan(Message):
    end_folder: str  # for each rank's random state, and the Trainer's state
    checkpoint_folder: str | None  # where to save the end state, if we should


class TrainEnded(Message):
    """Request. Answer: Proceed."""

    step: int
    best_checkpoint: str | None
    result: dict[str, Any]


class SaveBegins(Message):
    """Request, before the first byte is written. Answer: Proceed."""

    key: str  # the same on every rank that takes part
    path: str
    step: int
    is_private: bool = False  # the supervisor asked for it
    is_emergency: bool = False
    added: list[str] = []  # what the script has written there since its last step
    is_of_files: bool = False  # `torch.save` calls at one step, each of which begins and ends it
    training: int | None = None  # for a checkpoint of ours of a hand-written loop
    is_safety: bool = False


class AboutToRotate(Message):
    """Request, before the Trainer deletes what it takes for old checkpoints. Answer: Proceed."""

    key: str


class SaveEnded(Message):
    """Request. Answer: Proceed."""

    key: str
    traits: list[str] = []
    is_last: bool = False
    epoch_end_pending: bool = False
    problem: str | None = None  # in a safety checkpoint, whose failures are not raised


class SaveSealed(Message):
    """Request: the script has added what it adds after a save. Answer: Proceed."""

    key: str
    at_next_step: bool = False  # then any rank that takes part has begun this save
    logs: list[str] = []  # files there that the script appends to


class LoadState(Message):
    """Request, at `Accelerator.load_state`. Answer: StateToLoad."""

    path: str | None


class StateToLoad(Message):
    path: str | None
    step: int
    is_resume: bool


class LoopBegins(Message):
    """Request, at a hand-written loop's first optimizer step. Answer: LoopPlan."""

    loaded_checkpoint: str | None
    description: dict[str, str]
    data_check: str = DataCheck.NOT_COMPARED


class LoopPlan(Message):
    resumed_step: int | None  # of the save of this run's that it has loaded
    knows_step: bool = True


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
