"""What follows from the shapes of a model's tensors: LoRA's size, above all."""

import re

from safelaunch.policy.job import Lora, Model, TensorGroup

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
