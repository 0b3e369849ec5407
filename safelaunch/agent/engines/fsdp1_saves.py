"""FSDP1's full state dicts, which reach rank 0's host a wrapped module at a time."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from safelaunch.agent.engines.costs import fsdp_state_bytes
from safelaunch.agent.engines.spill import Spill, spill_if_told
from safelaunch.agent.hooks import stepping_aside, wrap, wrapped_for_now
from safelaunch.protocol.engines import AboutToSave

_FEATURE = "a light save"


def _move(spill: Spill, state: dict[str, Any], name: str) -> None:
    import torch

    value = state[name]
    if type(value) is torch.Tensor and value.is_cpu and value.dim():
        state[name] = spill.moved(value)
        vars(state[name]).update(vars(value))  # FSDP marks those that it has cloned


def _unit_weights(spill: Spill, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    *others, clone = args
    if kwargs or not callable(clone):
        return original(*args, **kwargs)

    def clone_and_move(state: dict[str, Any], prefix: str, name: str) -> None:
        clone(state, prefix, name)
        _move(spill, state, name)

    return original(*others, clone_and_move)


def _flat_moments(spill: Spill, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    states = original(*args, **kwargs)
    for state in states:
        for name in state:
            _move(spill, state, name)
    return states


def _original_moments(
    spill: Spill, original: Callable[..., None], /, *args: Any, **kwargs: Any
) -> None:
    original(*args, **kwargs)
    with stepping_aside(_FEATURE):
        _, states, name = args[:3]
        for state in states.values():
            _move(spill, state, name)


_GATHERS: tuple[tuple[str, str, Callable[..., Any]], ...] = (
    ("_state_dict_utils", "_common_unshard_post_state_dict_hook", _unit_weights),
    ("_optim_utils", "_unflatten_optim_state", _flat_moments),
    ("_optim_utils", "_unflatten_orig_param_states", _original_moments),
)


@contextmanager
def _spilling(accelerator: Any, model: Any, is_optimizer: bool) -> Iterator[None]:
    with ExitStack() as stack:
        with stepping_aside(_FEATURE):
            is_fsdp = accelerator.distributed_type == "FSDP"
            is_fsdp1 = is_fsdp and getattr(accelerator.state.fsdp_plugin, "fsdp_version", 1) == 1
            if is_fsdp1:
                size_bytes = fsdp_state_bytes(accelerator, model)[is_optimizer]
                size_bytes *= accelerator.is_main_process
                if spill := stack.enter_context(spill_if_told(AboutToSave(size_bytes, size_bytes))):
                    for module_name, name, wrapper in _GATHERS:
                        module = sys.modules[f"torch.distributed.fsdp.{module_name}"]
                        stack.enter_context(wrapped_for_now(module, name, partial(wrapper, spill)))
        yield


def _get_state_dict(
    original: Callable[..., Any], accelerator: Any, /, *args: Any, **kwargs: Any
) -> Any:
    with _spilling(accelerator, args[0] if args else kwargs.get("model"), is_optimizer=False):
        return original(accelerator, *args, **kwargs)


def _save(is_optimizer: bool, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """accelerate's arguments: its plugin, itself, the optimizer if it saves one, and the model."""
    if len(args) < 3 + is_optimizer or "FULL" not in str(args[0].state_dict_type):
        return original(*args, **kwargs)
    with _spilling(args[1], args[2 + is_optimizer], is_optimizer):
        return original(*args, **kwargs)


def hook_accelerator(module: Any) -> None:
    wrap(module.Accelerator, "get_state_dict", _get_state_dict)


def hook_fsdp(fsdp_utils: Any) -> None:
    wrap(fsdp_utils, "save_fsdp_model", partial(_save, False))
    wrap(fsdp_utils, "save_fsdp_optimizer", partial(_save, True))
