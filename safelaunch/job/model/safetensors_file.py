"""The tensors of a safetensors file, from its header alone."""

import os
from pathlib import Path
from typing import Annotated

import msgspec

from safelaunch.errors import UsageError
from safelaunch.job.documents import LimitError
from safelaunch.sizes import MIB

# The format allows 100 MB. A shard of 50,000 tensors has a header of about 7 MB.
MAX_HEADER_BYTES = 16 * MIB
_POINTER_START = b"version "  # of a Git LFS pointer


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
