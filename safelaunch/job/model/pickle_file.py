"""The tensors of a `.bin` file, from the opcodes of its pickle. Nothing in it is executed."""

import io
import pickletools
import zipfile
import zlib
from pathlib import Path

from safelaunch.errors import UsageError
from safelaunch.job.documents import LimitError
from safelaunch.job.model.safetensors_file import Tensor
from safelaunch.sizes import MIB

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


def _tensors_in(stream: io.BytesIO) -> dict[str, Tensor]:
    """torch pickles each as: name, a rebuild function, a storage's id, offset, shape, strides."""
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
    return zipfile.is_zipfile(path)


def read_pickled(path: Path) -> dict[str, Tensor]:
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
