"""Loading an engine's checkpoint: all of it, through a mapping, and leaving none of it mapped.

A tensor that still pointed into a file would be a SIGBUS once the file was written over.
"""

import gc
import mmap
import os
import zipfile
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from safelaunch.agent import heap, patches
from safelaunch.agent.features import (
    Feature,
    all_or_none,
    best_effort,
    is_off,
    say_going_on_without,
)
from safelaunch.agent.hooks import patched
from safelaunch.agent.link import link
from safelaunch.agent.loading.contents import size_bytes_of
from safelaunch.protocol.debug import log_swallowed
from safelaunch.protocol.engines import AboutToRead, HowToRead

_SMALLEST_BYTES = 1 << 20  # schedulers and random states are not worth a question
_LEFT_OUT = "the optimizer's state and the weights of small parameter groups"


class _Reading:
    """One call that loads a checkpoint, with all the calls inside it."""

    def __init__(self) -> None:
        self.has_read = False
        self._mappings: list[Any] = []

    def load(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if "mmap" not in kwargs and args and self._should_map(args[0]):
            try:
                with patched(patches.RESUME_MAPPING, self._note):
                    return original(os.fspath(args[0]), *args[1:], mmap=True, **kwargs)
            except Exception as error:
                log_swallowed()
                # If the file is at fault, this raises what the script would have seen.
                loaded = original(*args, **kwargs)
                say_going_on_without(f"mapping {args[0]}", f"{type(error).__name__}: {error}")
                return loaded
        return original(*args, **kwargs)

    def _should_map(self, file: Any) -> bool:
        if not (isinstance(file, str | os.PathLike) and os.path.isfile(file)):
            return False
        if (size_bytes := os.path.getsize(file)) < _SMALLEST_BYTES or not zipfile.is_zipfile(file):
            return False
        return self.is_low_memory(size_bytes)

    def is_low_memory(self, size_bytes: int) -> bool:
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
            view = torch.empty(0, dtype=tensor.dtype, device="cpu")
            tensor.data = view.set_(
                copies[key], tensor.storage_offset(), tensor.shape, tensor.stride()
            )


_under_way: list[_Reading] = []


def is_low_memory(size_bytes: int) -> bool:
    """Whether a checkpoint is being loaded, and has no room for this much more."""
    return bool(_under_way) and _under_way[-1].is_low_memory(size_bytes)


def read_checkpoint(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The outermost call releases, since those inside it hand back parts that it then drops."""
    if _under_way or is_off(Feature.LOW_MEMORY_RESUMES):
        return original(*args, **kwargs)
    reading = _Reading()
    _under_way.append(reading)
    try:
        with patched(patches.RESUME_LOAD, reading.load):
            result = original(*args, **kwargs)
    finally:
        _under_way.clear()
    if reading.has_read:
        with all_or_none(Feature.LOW_MEMORY_RESUMES):
            reading.release()
    return result


def load_state(original: Callable[..., Any], accelerator: Any, /, *args: Any, **kwargs: Any) -> Any:
    if accelerator.distributed_type in ("DEEPSPEED", "FSDP"):
        return read_checkpoint(original, accelerator, *args, **kwargs)
    return original(accelerator, *args, **kwargs)


def _untouched_zeros(original: Callable[..., Any], like: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Pages that are only read take no memory. The optimizer asks for its own with arguments."""
    import torch
    from torch.distributed.tensor import DTensor

    if args or kwargs or not isinstance(like, DTensor):
        return original(like, *args, **kwargs)
    shard = like.to_local()
    if not (shard.is_cpu and shard.numel() and shard.is_contiguous()):
        return original(like)
    pages = mmap.mmap(-1, size_bytes_of(shard), flags=mmap.MAP_PRIVATE)
    zeros = torch.frombuffer(pages, dtype=shard.dtype).view(shard.shape)
    # Not `from_local`, which would move an offloaded shard to the mesh's device.
    return DTensor(zeros, like._spec, requires_grad=False)


def make_optimizer_state(original: Callable[[Any], None], optimizer: Any) -> None:
    """To load FSDP2's optimizer, torch first steps it with gradients that are all zero."""
    with ExitStack() as stack:
        with best_effort(Feature.LOW_MEMORY_RESUMES):
            weights = (each for group in optimizer.param_groups for each in group["params"])
            shards = (each.to_local() for each in weights if hasattr(each, "to_local"))
            size_bytes = sum(size_bytes_of(each) for each in shards if each.is_cpu)
            if size_bytes and is_low_memory(size_bytes):
                stack.enter_context(patched(patches.RESUME_ZEROS, _untouched_zeros))
                stack.enter_context(all_or_none(Feature.LOW_MEMORY_RESUMES))
        original(optimizer)


def _restore_small_masters(zero: Any, saved: dict[str, Any]) -> None:
    pairs = zip(zero.fp32_partitioned_groups_flat, saved["fp32_flat_groups"], strict=True)
    for number, (master, saved_master) in enumerate(pairs):
        if not zero._swappable_optimizer_subgroup(number):
            master.data.copy_(saved_master.data)


def _restore_optimizer(zero: Any, saved: dict[str, Any]) -> None:
    import torch

    for name in ("loss_scaler", "dynamic_loss_scale", "overflow"):
        setattr(zero, name, saved[name])
    zero._set_fp32_optimizer_param_groups()
    zero.optimizer.load_state_dict(saved["optimizer_state_dict"])
    zero._clear_fp32_optimizer_param_groups()
    if hasattr(zero, "_move_state_to_backup_optimizer"):  # with an offload ratio below 1
        zero._move_state_to_backup_optimizer()
    for master in zero.fp32_partitioned_groups_flat:
        swapped = zero.optimizer_swapper.swap_params_info.get(master.ds_id)
        # A tensor that is on NVMe was saved empty. The swapper fills those that it knows of.
        state = zero.optimizer.state.get(master, {}).items()
        moments = {name: each for name, each in state if torch.is_tensor(each) and not each.numel()}
        if swapped and moments:
            for name, moment in moments.items():
                moment.ds_id = f"{name}-{master.ds_id}"
            del swapped.tensors[1:]
            swapped.add_state_tensors(list(moments.values()))


def load_model_states(
    original: Callable[..., Any], engine: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """Adds what DeepSpeed leaves out when it resumes an optimizer that is on NVMe.

    It goes on to copy the swap files and to derive all weights from their masters, but never reads
    the rank's optimizer shard. So Adam would start anew and write over its saved moments, the loss
    scale and the learning rate would be those of the first step, and each sub-group that is too
    small to be swapped would return to its initial weights.
    """
    path, client_state = original(engine, *args, **kwargs)
    if path is None or not getattr(engine, "zero_nvme_offload_optimizer", bool)():
        return path, client_state
    if kwargs.get("load_module_only") or engine.load_universal_checkpoint():
        return path, client_state
    # This cannot be skipped, since the resume would be wrong. An error here fails the load.
    shard_path = engine._get_zero_ckpt_name(*args[:2])  # the folder and the tag
    saved = engine.checkpoint_engine.load(shard_path, map_location="cpu")["optimizer_state_dict"]
    _restore_small_masters(engine.optimizer, saved)
    if kwargs.get("load_optimizer_states", True):
        _restore_optimizer(engine.optimizer, saved)
    link.notice(f"restored {_LEFT_OUT}, which DeepSpeed's own resume from NVMe leaves out")
    return path, client_state
