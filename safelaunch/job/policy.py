"""What we know of a job and its script. Readers fill these in; other packages decide by them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from msgspec import Struct

BYTES_PER_PARAMETER = {"float64": 8, "float32": 4, "float16": 2, "bfloat16": 2, "float8": 1}


class TensorGroup(Struct, frozen=True):
    """Tensors of one shape whose names differ only in their layer and expert numbers."""

    name: str  # of the first
    shape: tuple[int, ...]
    count: int
    parameters: int  # of all together


@dataclass(frozen=True)
class Model:
    parameters: int
    source: str  # where the count comes from, as in "the safetensors headers in models/llama"
    exact: bool = True  # False: worked out from a config file, or a round figure
    name: str = ""
    stored_dtype: str | None = None
    config_dtype: str | None = None  # which "auto" goes by, where there is one
    stored_bits: int | None = None  # of weights that were quantised before they were saved
    pickled: bool = False
    mappable: bool = True  # can be mapped from its files, without a copy
    largest_file_bytes: int | None = None
    tensors: tuple[TensorGroup, ...] = ()
    is_pipeline: bool = False  # several models, of which a script loads and trains only some
    is_on_disk: bool = True  # False: as the Hub describes it


@dataclass(frozen=True)
class Loading:
    """How each rank calls `from_pretrained`."""

    dtype: str | None = None  # or "auto"; None leaves it to transformers
    dtype_known: bool = False  # False: the script may well ask for another
    quantised_bits: int | None = None
    to_device: bool | None = False  # straight onto the GPU, by `device_map`; None: it may be
    copies: int = 1  # models of this size that each rank loads, such as DPO's reference


class Lora(Struct, frozen=True):
    rank: int = 8
    targets: tuple[str, ...] = ()  # module names; none means PEFT's default
    modules_to_save: tuple[str, ...] = ()
    merges: bool = False  # into the weights, after training


@dataclass(frozen=True)
class Engine:
    """What spreads the training over the ranks."""

    name: str = "torch"  # torch, deepspeed or fsdp
    source: str = ""  # the file or flags that configure it
    zero_stage: int = 0
    fsdp_version: int = 1
    precision: str | None = None  # where the DeepSpeed file states it
    shards_within_node: bool = False  # FSDP's hybrid strategies
    optimizer_offload: str | None = None  # cpu or nvme
    parameter_offload: str | None = None
    pins_optimizer: bool | None = None  # None: the installed version's default
    pins_parameters: bool | None = None
    offloaded_share: float = 1.0  # of the optimizer, by ZeRO-Offload++'s `ratio`
    loads_sharded: bool | None = False  # zero.Init, or FSDP's efficient loading; None: it may
    gathers_on_save: bool = False  # ZeRO-3's 16-bit gather, or FSDP's full state dict
    is_guess: bool = False  # from the names of the script's own flags: for the estimate alone
    # DeepSpeed's defaults, in parameters.
    sub_group_size: int = 10**9
    nvme_optimizer_buffers: int = 4
    nvme_parameter_buffers: int = 5 * 10**8
    nvme_parameters_in_cpu: int = 10**9


@dataclass(frozen=True)
class Evaluation:
    batch_size: int = 8
    rows: int | None = None
    length: int | None = None  # in tokens, as seen in the running script
    gathers_logits: bool = False  # whole, for `compute_metrics`
    joins_on_host: bool = True  # each batch to those before it, which copies them all
    is_mapped: bool = False  # what it gathers goes to a file, as it does when RAM is short


@dataclass(frozen=True)
class Training:
    on_cpu: bool = False
    mixed_precision: str | None = None  # bfloat16 or float16
    lora: Lora | None = None
    trainable_parameters: int | None = None  # as counted inside the running script
    may_freeze: bool = False  # the script may train fewer parameters than we can see
    optimizer_moments: float | None = None  # values kept for each parameter; None: not stated
    uses_trainer: bool = False  # transformers' Trainer, whose way of saving we know
    saves: bool = True
    saves_optimizer: bool = True
    kept_checkpoints: int | None = None
    resumes: bool = False
    batch_size: int = 8
    accumulates: bool | None = None  # gradients, over several batches; None: it may
    sequence_length: int | None = None
    length_is_known: bool = False  # False: the rows may be shorter, or of any length if it is None
    rows_fall_short: bool = False  # the length is only where the trainer cuts a row off
    recomputes: bool = False  # activations, in the backward pass
    predicts_tokens: bool = True  # so it has a logit for each token and each word of the vocabulary
    compiles: bool = False  # with `torch.compile`
    uses_trl: bool = False  # one of its trainers
    evaluation: Evaluation | None = None
    loader_workers: int = 0  # per rank
    may_have_workers: bool = False  # that we cannot see
    prefetch: int = 2
    data_processes: int = 0  # that prepare the data set
    data_file_bytes: int = 0


@dataclass(frozen=True)
class Job:
    script: str
    local_ranks: int = 1
    nodes: int = 1
    output_dir: str | None = None
    notes: tuple[str, ...] = ()  # problems worth a line at launch
    guesses: tuple[str, ...] = ()  # what we could not find, and what we took in its place
    may_need_more: bool = False  # by any amount, should one of those guesses be wrong
    model_name: str = ""  # as the job gives it, even if no such model was found
    model: Model | None = None
    loading: Loading = Loading()
    engine: Engine = Engine()
    training: Training = Training()
    single_without_gpus: bool = False  # accelerate would ignore --num_processes there
    in_doubt: bool = False  # the script may train another model, or with another engine
    devices_here: int = 0  # GPUs on this machine, which may be a login node
    has_launcher: bool = True  # a launcher process, with torch imported, stays beside the ranks
    shm_free_bytes: int | None = None
    disk_free_bytes: int | None = None  # where the checkpoints go
    versions: Mapping[str, tuple[int, ...]] = field(default_factory=dict)  # by library
    readable: bool = True  # False: a file that decides the estimate could not be read

    @property
    def world_size(self) -> int:
        return self.local_ranks * self.nodes

    @property
    def without_gpus(self) -> "Job":
        ranks = 1 if self.single_without_gpus else self.local_ranks
        return replace(self, local_ranks=ranks, training=replace(self.training, on_cpu=True))

    @property
    def with_mapped_predictions(self) -> "Job":
        evaluation = self.training.evaluation
        if not (evaluation and evaluation.gathers_logits):
            return self
        mapped = replace(evaluation, is_mapped=True)
        return replace(self, training=replace(self.training, evaluation=mapped))

    @property
    def strategy(self) -> str:
        if self.engine.name == "fsdp":
            return "fsdp"
        if self.engine.zero_stage:
            return f"zero{self.engine.zero_stage}"
        return "ddp" if self.world_size > 1 else "single"

    def older_than(self, library: str, *version: int) -> bool:
        """A library that is not installed here counts as current."""
        return self.versions.get(library, version) < version


@dataclass(frozen=True)
class ScriptHints:
    digest: str = ""
    config_digest: str = ""  # of the config files that the command or the script names
    variables: frozenset[str] = frozenset()  # environment variables that it may read
    resume_flag: str | None = None
    resume_flag_takes_path: bool = True
    resumes_itself: bool = False  # it calls load_state, or reads SAFELAUNCH_CHECKPOINT
    saves_state: bool = False
    trains_repeatedly: bool = False
    config_files: tuple[str, ...] = ()  # those that the command names
    output_variables: frozenset[str] = frozenset()  # they may decide where it saves
    loads_from_folder: bool | None = (
        None  # `torch.load` gets a name joined to a path; None: unclear
    )

    @property
    def loop_can_resume(self) -> bool:
        return self.resumes_itself or self.resume_flag is not None


def with_resume_flag(script_args: Sequence[str], hints: ScriptHints, checkpoint: str) -> list[str]:
    """The script's arguments, with the checkpoint in place of any that the user named."""
    flag = hints.resume_flag
    words = list(script_args)
    if flag is None:
        return words
    end = words.index("--") if "--" in words else len(words)
    if not hints.resume_flag_takes_path:
        return words if flag in words[:end] else [*words[:end], flag, *words[end:]]
    kept = []
    remaining = words[:end]
    while remaining:
        word = remaining.pop(0)
        if word.partition("=")[0] != flag.rstrip("="):
            kept.append(word)
        elif "=" not in word and remaining and not remaining[0].startswith("--"):
            remaining.pop(0)
    # A name that ends in "=" is joined to its value, as Hydra wants it.
    added = [flag + checkpoint] if flag.endswith("=") else [flag, checkpoint]
    return [*kept, *added, *words[end:]]
