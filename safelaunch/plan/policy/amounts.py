"""The counts and widths that every engine's terms are made from."""

import math
import re
from dataclasses import replace

from safelaunch.job.policy import BYTES_PER_PARAMETER, Job, Lora, Model, TensorGroup
from safelaunch.plan.policy.terms import ALWAYS, PROBABLY, Span, exactly
from safelaunch.remedies.engines import LIGHT_ENGINE, UNPINNED
from safelaunch.remedies.row import Adjustments
from safelaunch.sizes import MIB

_EMBEDDING = re.compile(r"emb|\b(wte|wpe|shared|lm_head)\b|attention_bias")
_ROUTER = re.compile(r"\b(gate|router)\.weight")
# PEFT adapts the query and the value, or the one matrix that holds them, under many names.
_DEFAULT_TARGETS = (
    *("q_proj", "v_proj", "q", "v", "query", "value", "q_lin", "v_lin"),
    *("c_attn", "query_key_value", "qkv_proj", "Wqkv"),
)
# From 125M to 400B parameters, a transformer is about this many times as wide as it is deep.
_WIDTH_PER_LAYER = 128
_TYPICAL_VOCABULARY = 32_000

FLOAT32_BYTES = 4
HALF_BYTES = 2
ADAM_MOMENTS = 2
# A size worked out from a config misses unusual layers, and "7B" models have 6.7B to 7.6B.
_INEXACT = Span(0.85, 1, 1.15)
# glibc's highest mmap threshold: smaller blocks come from its heap, which seldom shrinks.
LARGEST_HEAP_BLOCK_BYTES = 32 * MIB
# bitsandbytes keeps a float32 scale for every 64 weights; GPTQ and AWQ keep about as much.
_SCALE_BYTES_PER_WEIGHT = 4 / 64


def typical_tensors(parameters: int) -> tuple[TensorGroup, ...]:
    """For a model of which we have only the size: twelve square matrices' worth in each layer."""
    width = max(round((parameters * _WIDTH_PER_LAYER / 12) ** (1 / 3)), 1)
    vocabulary = min(_TYPICAL_VOCABULARY, parameters // (8 * width))
    layers = max(round((parameters - 2 * vocabulary * width) / (12 * width**2)), 1)
    matrices = [(f"{name}_proj", width, layers) for name in "qkvo"]
    matrices += [(f"{name}_proj", width * 8 // 3, layers) for name in ("up", "gate", "down")]
    matrices += [("embed_tokens", vocabulary, 1), ("lm_head", vocabulary, 1)]
    return tuple(
        TensorGroup(f"{name}.weight", (rows, width), count, rows * width * count)
        for name, rows, count in matrices
    )


def tensors_of(model: Model) -> tuple[TensorGroup, ...]:
    return model.tensors or typical_tensors(model.parameters)


def is_embedding(group: TensorGroup) -> bool:
    return bool(_EMBEDDING.search(group.name))


def linear_layers(tensors: tuple[TensorGroup, ...]) -> list[TensorGroup]:
    return [group for group in tensors if len(group.shape) == 2 and not is_embedding(group)]


def _is_named(group: TensorGroup, names: tuple[str, ...]) -> bool:
    module = "." + group.name.removesuffix(".weight")
    # A pattern is not run: the module names in it say nearly as much, and cannot backtrack.
    patterns = [name for name in names if not re.fullmatch(r"[\w.]+", name)]
    words = [word for pattern in patterns for word in re.findall(r"[A-Za-z]\w*", pattern)]
    return any(module.endswith(f".{name}") for name in (*names, *words))


def adapter_parameters(model: Model, lora: Lora) -> int:
    tensors = tensors_of(model)
    matrices = [group for group in tensors if len(group.shape) == 2]
    targets = [group for group in matrices if _is_named(group, lora.targets or _DEFAULT_TARGETS)]
    if not targets:  # "all-linear", or names that this architecture spells in another way
        targets = [group for group in linear_layers(tensors) if not _ROUTER.search(group.name)]
    return sum(lora.rank * sum(group.shape) * group.count for group in targets)


def saved_module_parameters(model: Model, lora: Lora) -> int:
    """PEFT trains a whole copy of each of `modules_to_save`."""
    tensors = tensors_of(model)
    parameters = 0
    for name in set(lora.modules_to_save):
        inside = [group.parameters for group in tensors if f"{name}." in group.name]
        if not inside and name == "lm_head":  # tied to the embeddings, so not in the files
            inside = [
                max((group.parameters for group in tensors if is_embedding(group)), default=0)
            ]
        parameters += sum(inside)
    return parameters


def pinned_bytes(block_bytes: float) -> float:
    """torch rounds each pinned block up to a power of two."""
    return float(2 ** math.ceil(math.log2(block_bytes))) if block_bytes >= 1 else 0.0


def pinned(block_bytes: Span) -> Span:
    return Span(block_bytes.low, pinned_bytes(block_bytes.likely), pinned_bytes(block_bytes.high))


def _asked_dtype(job: Job) -> str:
    return job.loading.dtype or ("float32" if job.older_than("transformers", 5) else "auto")


def load_dtype(job: Job, model: Model) -> str:
    if (dtype := _asked_dtype(job)) == "auto":
        return model.config_dtype or model.stored_dtype or "bfloat16"
    return dtype


def is_dtype_known(job: Job, model: Model) -> bool:
    return job.loading.dtype_known and (_asked_dtype(job) != "auto" or bool(model.stored_dtype))


def trainable_parameters(job: Job, model: Model) -> int:
    if job.training.trainable_parameters is not None:
        return job.training.trainable_parameters
    if lora := job.training.lora:
        return adapter_parameters(model, lora) + saved_module_parameters(model, lora)
    if job.loading.quantised_bits or model.stored_bits:  # only an adapter can be trained on these
        return adapter_parameters(model, Lora())
    return model.parameters


class Amounts:
    """Counts are of parameters, widths are bytes for each, and sizes are bytes of one copy."""

    def __init__(self, job: Job, model: Model, adjustments: Adjustments) -> None:
        self.job, self.model, self.adjustments = job, model, adjustments
        self.engine, self.training = job.engine, job.training
        if UNPINNED in adjustments:
            self.engine = replace(job.engine, pins_optimizer=False, pins_parameters=False)
        self.is_low_memory = LIGHT_ENGINE in adjustments
        self.ranks = job.local_ranks
        self.node_share = 1 if job.engine.shards_within_node else 1 / job.nodes  # of each shard
        self.tensors = tensors_of(model)
        self.largest_tensor = max(group.parameters // group.count for group in self.tensors)

        certainty = ALWAYS if model.exact else _INEXACT
        if job.in_doubt or model.is_pipeline:
            certainty *= PROBABLY
        trainable = trainable_parameters(job, model)
        self.trains_all = trainable >= model.parameters
        self.parameters = certainty * model.parameters
        self.trainable = certainty * trainable * (PROBABLY if job.training.may_freeze else ALWAYS)
        self.frozen = self.parameters * (not self.trains_all)
        if job.training.trainable_parameters is not None:  # the count includes any adapter
            self.frozen = exactly(max(model.parameters - trainable, 0))

        self.dtype = load_dtype(job, model)
        self.width = exactly(BYTES_PER_PARAMETER[self.dtype])
        if not is_dtype_known(job, model):
            self.width = Span(
                min(HALF_BYTES, self.width.likely),
                self.width.likely,
                max(FLOAT32_BYTES, self.width.likely),
            )
        self.bits = job.loading.quantised_bits or model.stored_bits
        self.weights_size = self.parameters * self._packed_width(self.width)
        if job.loading.to_device is None and not self.trains_all:  # it may be quantised, unseen
            self.weights_size *= Span(0.25, 1, 1)
        self.frozen_size = self.weights_size * (self.frozen.likely / model.parameters)
        self.trainable_size = self.trainable * self.width
        if job.training.lora and job.training.trainable_parameters is None:
            # PEFT keeps adapters in float32.
            adapter = adapter_parameters(model, job.training.lora)
            self.trainable_size += PROBABLY * adapter * max(FLOAT32_BYTES - self.width.likely, 0)

        stated = job.training.optimizer_moments
        self.moments = Span(0, ADAM_MOMENTS, ADAM_MOMENTS) if stated is None else exactly(stated)

    def _packed_width(self, width: Span) -> Span:
        if not self.bits:
            return width
        embedded = sum(group.parameters for group in self.tensors if is_embedding(group))
        share = min(embedded / self.model.parameters, 1)  # these stay as they are
        return width * share + (self.bits / 8 + _SCALE_BYTES_PER_WEIGHT) * (1 - share)

    def frozen_size_at(self, width: Span) -> Span:
        return self.frozen_size if self.bits else self.frozen * width

    def heap_size(self, width: float) -> float:
        """Of one copy of the weights, the part in blocks that glibc keeps when they are freed."""
        return width * sum(
            group.parameters
            for group in self.tensors
            if group.parameters / group.count * width <= LARGEST_HEAP_BLOCK_BYTES
        )

    def pinning_by_tensor(self, width: float) -> Span:
        """What rounding multiplies the size by, when each rank pins its part of each tensor."""
        parts = [
            (g.parameters * width / g.count / self.job.world_size, g.count) for g in self.tensors
        ]
        rounded = sum(pinned_bytes(size) * count for size, count in parts)
        factor = max(rounded / max(sum(size * count for size, count in parts), 1), 1)
        return Span(1, factor, factor if self.model.tensors else 2)
