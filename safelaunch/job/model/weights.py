"""The tensors in a file of weights, and how many parameters they hold.

Only a safetensors header or the opcodes of a pickle are read, and nothing is executed. What a
`.bin` file needs is imported on demand, so that other launches do not pay for it.
"""

import io
import math
import os
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

import msgspec

from safelaunch.documents import LimitError
from safelaunch.errors import UsageError
from safelaunch.job.options import Options
from safelaunch.job.policy import TensorGroup
from safelaunch.sizes import MIB

# The format allows 100 MB. A shard of 50,000 tensors has a header of about 7 MB.
MAX_HEADER_BYTES = 16 * MIB
_POINTER_START = b"version "  # of a Git LFS pointer
MAX_PICKLE_BYTES = 2 * MIB  # about 10,000 tensors
_DTYPE_BY_STORAGE = {
    "torch DoubleStorage": "F64",
    "torch FloatStorage": "F32",
    "torch HalfStorage": "F16",
    "torch BFloat16Storage": "BF16",
    "torch IntStorage": "I32",
    "torch CharStorage": "I8",
    "torch ByteStorage": "U8",
}
_PICKLES_BEFORE_LEGACY_WEIGHTS = 3  # a magic number, a version and the byte order
DTYPE_NAMES = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_INDEX = re.compile(r"\.\d+(?=\.)")
# Scales and tables that quantisers store beside the weights, and masks that old models saved.
_NOT_PARAMETERS = re.compile(
    r"(\.(qzeros|scales|g_idx|SCB|weight_format|inv_freq|position_ids|masked_bias|attn\.bias"
    r"|attention\.bias)|absmax|quant_map|quant_state\.\w+|_scales?|_scale_inv|_zero_point"
    r"|weight_shape)$"
)
_PACKED_BITS = {"I32": 32, "U32": 32, "U8": 8}


class Tensor(msgspec.Struct, frozen=True, gc=False):
    dtype: str = ""  # as safetensors names them: BF16, F32, U8
    shape: Annotated[
        tuple[Annotated[int, msgspec.Meta(ge=0, le=2**48)], ...], msgspec.Meta(max_length=16)
    ] = ()


_HEADER = msgspec.json.Decoder(dict[str, msgspec.Raw])
_TENSOR = msgspec.json.Decoder(Tensor)


def read_header(path: Path) -> dict[str, Tensor]:
    try:
        # Without O_NONBLOCK, a pipe of this name would hang the launch.
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as file:
            start = file.read(8) or b""
            if start == _POINTER_START:
                raise UsageError(f"{path}: a Git LFS pointer, not the weights")
            length = int.from_bytes(start, "little")
            if length > MAX_HEADER_BYTES:
                limit = f"our limit of {MAX_HEADER_BYTES // MIB} MiB"
                raise LimitError(f"{path}: its header is longer than {limit}, or it is damaged")
            header = file.read(length) or b""
        if len(start) < 8 or len(header) < length:
            raise UsageError(f"{path}: cut short inside its header")
        entries = _HEADER.decode(header)
        entries.pop("__metadata__", None)
        return {name: _TENSOR.decode(entry) for name, entry in entries.items()}
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}") from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise UsageError(f"{path}: not a safetensors header: {error}") from None


def _tensors_in(stream: io.BytesIO) -> dict[str, Tensor]:
    """torch pickles each as: name, a rebuild function, a storage's id, offset, shape, strides."""
    import pickletools

    tensors: dict[str, Tensor] = {}
    seen: set[tuple[object, object]] = set()
    memo: dict[object, object] = {}
    values: list[object] = []  # since the last tensor
    shape_at: int | None = None
    for opcode, argument, _ in pickletools.genops(stream):
        if opcode.name.endswith("PUT"):
            memo[argument] = values[-1] if values else None
        elif opcode.name == "BINPERSID":
            shape_at = len(values) + 1
        elif shape_at is not None and "TUPLE" in opcode.name:
            texts = [value for value in values if isinstance(value, str)]
            rebuild = next(at for at, text in enumerate(texts) if "._utils _rebuild" in text)
            storage, key = texts[-3:-1]
            shape = tuple(size for size in values[shape_at:] if isinstance(size, int))
            if (key, values[shape_at - 1]) not in seen:  # tied weights share a storage
                seen.add((key, values[shape_at - 1]))
                tensors[texts[rebuild - 1]] = Tensor(_DTYPE_BY_STORAGE.get(storage, ""), shape)
            values, shape_at = [], None
        elif argument is not None and opcode.name != "FRAME":
            values.append(memo.get(argument) if opcode.name.endswith("GET") else argument)
    return tensors


def is_mappable(path: Path) -> bool:
    """torch maps its zip format, but reads the one from before version 1.6 whole."""
    import zipfile

    return zipfile.is_zipfile(path)


def read_pickled(path: Path) -> dict[str, Tensor]:
    import zipfile
    import zlib

    try:
        if is_mappable(path):
            with zipfile.ZipFile(path) as archive:
                entry = next(e for e in archive.infolist() if e.filename.endswith("data.pkl"))
                if entry.file_size > MAX_PICKLE_BYTES:
                    limit = f"our limit of {MAX_PICKLE_BYTES // MIB} MiB"
                    raise LimitError(f"{path}: its list of tensors is longer than {limit}")
                with archive.open(entry) as pickled:
                    return _tensors_in(io.BytesIO(pickled.read(MAX_PICKLE_BYTES)))
        with path.open("rb") as file:
            stream = io.BytesIO(file.read(MAX_PICKLE_BYTES))
        for _ in range(_PICKLES_BEFORE_LEGACY_WEIGHTS):
            _tensors_in(stream)
        return _tensors_in(stream)
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror or error}") from None
    except (
        EOFError,
        LookupError,
        RuntimeError,
        StopIteration,
        TypeError,
        ValueError,
        zipfile.BadZipFile,
        zlib.error,
    ):
        raise UsageError(f"{path}: not a whole PyTorch weights file") from None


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
