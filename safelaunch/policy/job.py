"""A job, as far as host RAM is concerned. Readers fill these in; the estimate works from them."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

BYTES_PER_PARAMETER = {"float64": 8, "float32": 4, "float16": 2, "bfloat16": 2, "float8": 1}


@dataclass(frozen=True)
class TensorGroup:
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


@dataclass(frozen=True)
class Loading:
    """How each rank calls `from_pretrained`."""

    dtype: str | None = None  # or "auto"; None leaves it to transformers
    dtype_known: bool = False  # False: the script may well ask for another
    quantised_bits: int | None = None
    to_device: bool | None = False  # straight onto the GPU, by `device_map`; None: it may be
    copies: int = 1  # models of this size that each rank loads, such as DPO's reference


@dataclass(frozen=True)
class Lora:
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
    # DeepSpeed's defaults, in parameters.
    sub_group_size: int = 10**9
    nvme_optimizer_buffers: int = 4
    nvme_parameter_buffers: int = 5 * 10**8
    nvme_parameters_in_cpu: int = 10**9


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
    def strategy(self) -> str:
        if self.engine.name == "fsdp":
            return "fsdp"
        if self.engine.zero_stage:
            return f"zero{self.engine.zero_stage}"
        return "ddp" if self.world_size > 1 else "single"

    def older_than(self, library: str, *version: int) -> bool:
        """A library that is not installed here counts as current."""
        return self.versions.get(library, version) < version
