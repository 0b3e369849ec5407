"""From the tensors in a model's files to its parameters, unpacking quantised ones."""

import math
import re
from collections import Counter
from collections.abc import Mapping

from safelaunch.job.model.safetensors_file import Tensor
from safelaunch.job.options import Options
from safelaunch.policy.job import TensorGroup

DTYPE_NAMES = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_INDEX = re.compile(r"\.\d+(?=\.)")
# Scales and tables that quantisers store beside the weights, and masks that old models saved.
_NOT_PARAMETERS = re.compile(
    r"(\.(qzeros|scales|g_idx|SCB|weight_format|inv_freq|position_ids|masked_bias|attn\.bias"
    r"|attention\.bias)|absmax|quant_map|quant_state\.\w+|_scales?|_scale_inv|_zero_point"
    r"|weight_shape)$"
)
_PACKED_BITS = {"I32": 32, "U32": 32, "U8": 8}


def quantised_bits(config: Options) -> int | None:
    """Bits for each weight, if the model was quantised before it was saved."""
    method = config.word("quantization_config.quant_method")
    if config.flag("quantization_config.load_in_4bit") or method == "mxfp4":
        return 4
    stated = config.count(
        "quantization_config.bits",
        "quantization_config.w_bit",
        "quantization_config.config_groups.group_0.weights.num_bits",
        least=1,
    )
    return stated or (8 if config.raw("quantization_config") else None)


def group_tensors(tensors: Mapping[str, Tensor], bits: int | None) -> tuple[TensorGroup, ...]:
    members: dict[tuple[str, Tensor], list[str]] = {}
    for name, tensor in tensors.items():
        members.setdefault((_INDEX.sub("", name), tensor), []).append(name)
    groups = []
    for (_, tensor), names in members.items():
        if not _NOT_PARAMETERS.search(names[0]):
            parameters = math.prod(tensor.shape) * len(names)
            if bits and tensor.dtype in _PACKED_BITS:
                parameters = parameters * _PACKED_BITS[tensor.dtype] // bits
            groups.append(TensorGroup(names[0], tensor.shape, len(names), parameters))
    return tuple(groups)


def main_dtype(tensors: Mapping[str, Tensor]) -> str | None:
    sizes: Counter[str] = Counter()
    for tensor, count in Counter(tensors.values()).items():
        if tensor.dtype in DTYPE_NAMES:
            sizes[DTYPE_NAMES[tensor.dtype]] += math.prod(tensor.shape) * count
    return max(sizes, key=sizes.__getitem__, default=None)


def dtype_name(word: str | None) -> str | None:
    """One name for `bf16`, `torch.bfloat16` and their like; None for anything else."""
    word = (word or "").removeprefix("torch.")
    short = {"bf16": "bfloat16", "fp16": "float16", "half": "float16", "fp32": "float32"}
    short |= {"float": "float32", "double": "float64"}
    return short.get(word, word if word in DTYPE_NAMES.values() else None)
