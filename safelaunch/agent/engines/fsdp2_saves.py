"""FSDP2's full state dicts, of the weights and of the optimizer, which rank 0 gathers."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from safelaunch.agent.engines.spill import Spill, spill_if_told
from safelaunch.agent.hooks import stepping_aside, wrap, wrapped_for_now
from safelaunch.agent.loading.contents import size_bytes_of
from safelaunch.protocol.engines import AboutToSave


def _is_sharded(value: Any) -> bool:
    return hasattr(value, "device_mesh")


def _gathered_bytes(value: Any) -> int:
    if isinstance(value, dict | list | tuple):
        return sum(map(_gathered_bytes, value.values() if isinstance(value, dict) else value))
    return size_bytes_of(value) if _is_sharded(value) else 0


def _visit(
    spill: Spill, original: Callable[..., Any], value: Any, /, *args: Any, **kwargs: Any
) -> Any:
    result = original(value, *args, **kwargs)
    return spill.moving(result) if _is_sharded(value) else result


def _gather(original: Callable[..., Any], state: Any, /, **kwargs: Any) -> Any:
    import torch.distributed as dist

    with ExitStack() as stack:
        with stepping_aside("a light save"):
            if kwargs.get("cpu_offload") and dist.is_initialized():
                size_bytes = _gathered_bytes(state) if dist.get_rank() == 0 else 0
                if spill := stack.enter_context(spill_if_told(AboutToSave(size_bytes, size_bytes))):
                    utils = sys.modules[original.__module__]
                    visit = partial(_visit, spill)
                    stack.enter_context(wrapped_for_now(utils, "_iterate_state_dict", visit))
        return original(state, **kwargs)


def hook_state_dict(state_dict_module: Any) -> None:
    if hasattr(state_dict_module, "_gather_state_dict"):  # as in every torch that has FSDP2
        wrap(state_dict_module, "_gather_state_dict", _gather)
