"""Reading an engine's checkpoint through a mapping, and leaving none of it mapped afterwards.

A tensor that still pointed into a file would be a SIGBUS once the file was written over.
"""

import gc
import os
import zipfile
from collections.abc import Callable
from typing import Any

from safelaunch.agent import heap
from safelaunch.agent.hooks import all_or_none, wrap, wrapped_for_now
from safelaunch.agent.link import link
from safelaunch.protocol.engines import AboutToRead, HowToRead

FEATURE = "light resumes"
_SMALLEST_BYTES = 1 << 20  # schedulers and random states are not worth a question


class _Reading:
    """One call that loads a checkpoint, with all the calls inside it."""

    def __init__(self) -> None:
        self.has_read = False
        self._mappings: list[Any] = []

    def load(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        import torch

        if "mmap" not in kwargs and args and self._should_map(args[0]):
            try:
                with wrapped_for_now(torch.UntypedStorage, "from_file", self._note):
                    return original(os.fspath(args[0]), *args[1:], mmap=True, **kwargs)
            except Exception as error:
                # If the file is at fault, this raises what the script would have seen.
                loaded = original(*args, **kwargs)
                link.notice(f"going on without mapping {args[0]}: {type(error).__name__}: {error}")
                return loaded
        return original(*args, **kwargs)

    def _should_map(self, file: Any) -> bool:
        if not (isinstance(file, str | os.PathLike) and os.path.isfile(file)):
            return False
        if (size_bytes := os.path.getsize(file)) < _SMALLEST_BYTES or not zipfile.is_zipfile(file):
            return False
        return self.is_light(size_bytes)

    def is_light(self, size_bytes: int) -> bool:
        link.claim_rank()
        answer = link.ask(AboutToRead(size_bytes), HowToRead)
        self.has_read |= answer is not None
        return answer is not None and answer.is_mapped

    def _note(self, from_file: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._mappings.append(from_file(*args, **kwargs))
        return self._mappings[-1]

    def release(self) -> None:
        gc.collect()  # what torch.load has read hangs on in reference cycles
        heap.trim()
        if self._mappings:
            unmap_tensors(self._mappings)
            self._mappings.clear()


def unmap_tensors(mappings: list[Any]) -> None:
    """Give every live tensor in these storages private memory. Views stay views of each other."""
    import torch

    stretches = [range(each.data_ptr(), each.data_ptr() + each.nbytes()) for each in mappings]
    copies: dict[tuple[int, int], Any] = {}
    plain_types = (torch.Tensor, torch.nn.Parameter)
    for tensor in [each for each in gc.get_objects() if type(each) in plain_types]:
        if not (tensor.is_cpu and tensor.layout == torch.strided and torch._C._has_storage(tensor)):
            continue
        storage = tensor.untyped_storage()
        key = (storage.data_ptr(), storage.nbytes())
        if any(key[0] in stretch for stretch in stretches):
            if key not in copies:
                copies[key] = storage.clone()
            view = torch.empty(0, dtype=tensor.dtype)
            tensor.data = view.set_(
                copies[key], tensor.storage_offset(), tensor.shape, tensor.stride()
            )


_under_way: list[_Reading] = []


def is_light(size_bytes: int) -> bool:
    """Whether a checkpoint is being loaded, and has no room for this much more."""
    return bool(_under_way) and _under_way[-1].is_light(size_bytes)


def _reading(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The outermost call releases, since those inside it hand back parts that it then drops."""
    import torch

    if _under_way or link.is_off(FEATURE):
        return original(*args, **kwargs)
    reading = _Reading()
    _under_way.append(reading)
    try:
        with wrapped_for_now(torch, "load", reading.load):
            result = original(*args, **kwargs)
    finally:
        _under_way.clear()
    if reading.has_read:
        with all_or_none(FEATURE):
            reading.release()
    return result


def _load_state(
    original: Callable[..., Any], accelerator: Any, /, *args: Any, **kwargs: Any
) -> Any:
    if accelerator.distributed_type in ("DEEPSPEED", "FSDP"):
        return _reading(original, accelerator, *args, **kwargs)
    return original(accelerator, *args, **kwargs)


def hook_accelerator(module: Any) -> None:
    wrap(module.Accelerator, "load_state", _load_state)


def hook_fsdp(fsdp_utils: Any) -> None:
    wrap(fsdp_utils, "load_fsdp_model", _reading)
    wrap(fsdp_utils, "load_fsdp_optimizer", _reading)


def hook_deepspeed(engine_module: Any) -> None:
    wrap(engine_module.DeepSpeedEngine, "load_checkpoint", _reading)


def hook_transformers(integration: Any) -> None:
    wrap(integration, "deepspeed_load_checkpoint", _reading)
