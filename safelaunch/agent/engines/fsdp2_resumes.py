"""FSDP2's optimizer, whose state torch makes before it loads any."""

import mmap
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from safelaunch.agent.engines import resumes
from safelaunch.agent.hooks import all_or_none, stepping_aside, wrap, wrapped_for_now
from safelaunch.agent.loading.contents import size_bytes_of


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


def _make_optimizer_state(original: Callable[[Any], None], optimizer: Any) -> None:
    """To load FSDP2's optimizer, torch first steps it with gradients that are all zero."""
    import torch

    with ExitStack() as stack:
        with stepping_aside(resumes.FEATURE):
            weights = (each for group in optimizer.param_groups for each in group["params"])
            shards = (each.to_local() for each in weights if hasattr(each, "to_local"))
            size_bytes = sum(size_bytes_of(each) for each in shards if each.is_cpu)
            if size_bytes and resumes.is_light(size_bytes):
                stack.enter_context(wrapped_for_now(torch, "zeros_like", _untouched_zeros))
                stack.enter_context(all_or_none(resumes.FEATURE))
        original(optimizer)


def hook_state_dict(state_dict_module: Any) -> None:
    if hasattr(state_dict_module, "_init_optim_state"):
        wrap(state_dict_module, "_init_optim_state", _make_optimizer_state)
