"""Low-memory saves: the host copies that DeepSpeed and FSDP make go to a file's pages instead."""

import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from safelaunch.agent import patches
from safelaunch.agent.features import (
    best_effort,
)
from safelaunch.agent.hooks import patched, replaced
from safelaunch.agent.link import link
from safelaunch.agent.loading.contents import size_bytes_of
from safelaunch.agent.sharding.costs import fsdp_state_bytes, whole_bytes
from safelaunch.agent.sharding.spill import Spill, spill_if_told
from safelaunch.protocol.engines import AboutToSave

_THIS_SAVE = "a light save"
# In `save_model`, where a state dict is written at once and then dropped.
_saving_trainers: list[Any] = []


def zero3_gather(original: Callable[..., Any], engine: Any, /, *args: Any, **kwargs: Any) -> Any:
    """ZeRO-3 gathers a layer at a time, and rank 0 keeps each in a dict: we are that dict."""
    spill = None

    class SpillingDict(OrderedDict[str, Any]):
        def __setitem__(self, name: str, value: Any) -> None:
            is_tensor = hasattr(value, "data_ptr")
            super().__setitem__(name, spill.moving(value) if spill and is_tensor else value)

    with ExitStack() as stack:
        with best_effort(_THIS_SAVE):
            skips_frozen = args[0] if args else kwargs.get("exclude_frozen_parameters")
            kept = (each for each in engine.parameters() if each.requires_grad or not skips_frozen)
            size_bytes = sum(map(whole_bytes, kept)) * (engine.global_rank == 0)
            if spill := stack.enter_context(spill_if_told(AboutToSave(size_bytes, size_bytes))):
                stack.enter_context(replaced(patches.GATHERED_WEIGHTS, SpillingDict))
        weights = original(engine, *args, **kwargs)
    return OrderedDict(weights) if isinstance(weights, SpillingDict) else weights


def _saves_adapters_only(model: Any) -> bool:
    peft = sys.modules.get("peft")
    is_wrapped = peft is not None and isinstance(model, peft.PeftModel)
    return is_wrapped or getattr(model, "_hf_peft_config_loaded", False)


def _names_to_copy(tensors: dict[str, Any]) -> set[str]:
    """Anyone but the Trainer may keep the result as a snapshot, and so gets a copy of it all."""
    if not _saving_trainers:
        return set(tensors)
    trainer = _saving_trainers[-1]
    if not trainer.args.should_save:
        return set()
    if not _saves_adapters_only(trainer.model):
        return set(tensors)
    frozen = {each.data_ptr() for each in trainer.model.parameters() if not each.requires_grad}
    return {name for name, tensor in tensors.items() if tensor.data_ptr() not in frozen}


def _clone(original: Callable[..., Any], item: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Under ZeRO-1/2, accelerate has every rank copy all the weights to the host."""
    import torch

    if not isinstance(item, dict) or args or kwargs:  # the function calls itself for each value
        return original(item, *args, **kwargs)
    with ExitStack() as stack:
        spill = None
        with best_effort(_THIS_SAVE):
            tensors = {name: value for name, value in item.items() if torch.is_tensor(value)}
            copied, ranks = _names_to_copy(tensors), link.claim_rank().local_world_size
            request = AboutToSave(
                spike_bytes=sum(map(size_bytes_of, tensors.values())) * ranks,
                spill_bytes=sum(size_bytes_of(tensors[name]) for name in copied)
                * (1 if _saving_trainers else ranks),
            )
            spill = stack.enter_context(spill_if_told(request))
        if spill is None:
            return original(item)

        def low_memory(name: str, value: Any) -> Any:
            if name in tensors and name not in copied:
                return value
            copy = spill.copy(value) if name in tensors else None
            return original(value, torch.device("cpu")) if copy is None else copy

        return type(item)({name: low_memory(name, value) for name, value in item.items()})


def zero_state_dict(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with patched(patches.CLONE_WEIGHTS, _clone):
        return original(*args, **kwargs)


def save_model(original: Callable[..., Any], trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    _saving_trainers.append(trainer)
    try:
        return original(trainer, *args, **kwargs)
    finally:
        _saving_trainers.pop()


def _fragment(spill: Spill, engine: Any, original: Callable[[Any], Any], weight: Any) -> Any:
    if not (engine.save_non_zero_checkpoint or engine.has_moe_layers):
        return weight.detach()  # this rank writes no model states
    return spill.moved(original(weight))


def frozen_attributes(original: Callable[..., Any], engine: Any, attribute_of: Any) -> Any:
    """Outside the Trainer's PEFT path, every rank copies its frozen weights off the device."""
    with ExitStack() as stack:
        with best_effort(_THIS_SAVE):
            if attribute_of == engine._get_param_fragment_func:
                frozen = (each for each in engine.parameters() if not each.requires_grad)
                parts = (getattr(each, "ds_tensor", each) for each in frozen)
                size_bytes = sum(size_bytes_of(part) for part in parts if not part.is_cpu)
                ranks = link.claim_rank().local_world_size
                writers = ranks if engine.zero_optimization_stage() == 3 else 1
                request = AboutToSave(size_bytes * ranks, size_bytes * writers)
                if spill := stack.enter_context(spill_if_told(request)):
                    attribute_of = partial(_fragment, spill, engine, attribute_of)
        return original(engine, attribute_of)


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
    with best_effort(_THIS_SAVE):
        _, states, name = args[:3]
        for state in states.values():
            _move(spill, state, name)


_FSDP1_GATHERS: dict[patches.Patch, Callable[..., Any]] = {
    patches.UNIT_WEIGHTS: _unit_weights,
    patches.FLAT_MOMENTS: _flat_moments,
    patches.ORIGINAL_MOMENTS: _original_moments,
}


@contextmanager
def _spilling(accelerator: Any, model: Any, is_optimizer: bool) -> Iterator[None]:
    """FSDP1's full state dicts reach rank 0's host a wrapped module at a time."""
    with ExitStack() as stack:
        with best_effort(_THIS_SAVE):
            is_fsdp = accelerator.distributed_type == "FSDP"
            is_fsdp1 = is_fsdp and getattr(accelerator.state.fsdp_plugin, "fsdp_version", 1) == 1
            if is_fsdp1:
                size_bytes = fsdp_state_bytes(accelerator, model)[is_optimizer]
                size_bytes *= accelerator.is_main_process
                if spill := stack.enter_context(spill_if_told(AboutToSave(size_bytes, size_bytes))):
                    for patch, wrapper in _FSDP1_GATHERS.items():
                        stack.enter_context(patched(patch, partial(wrapper, spill)))
        yield


def fsdp1_state_dict(
    original: Callable[..., Any], accelerator: Any, /, *args: Any, **kwargs: Any
) -> Any:
    with _spilling(accelerator, args[0] if args else kwargs.get("model"), is_optimizer=False):
        return original(accelerator, *args, **kwargs)


def _save_fsdp1(
    is_optimizer: bool, original: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """accelerate's arguments: its plugin, itself, the optimizer if it saves one, and the model."""
    if len(args) < 3 + is_optimizer or "FULL" not in str(args[0].state_dict_type):
        return original(*args, **kwargs)
    with _spilling(args[1], args[2 + is_optimizer], is_optimizer):
        return original(*args, **kwargs)


save_fsdp1_model = partial(_save_fsdp1, False)
save_fsdp1_optimizer = partial(_save_fsdp1, True)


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


def fsdp2_gather(original: Callable[..., Any], state: Any, /, **kwargs: Any) -> Any:
    """FSDP2's full state dicts, of the weights and of the optimizer, which rank 0 gathers."""
    import torch.distributed as dist

    with ExitStack() as stack:
        with best_effort(_THIS_SAVE):
            if kwargs.get("cpu_offload") and dist.is_initialized():
                size_bytes = _gathered_bytes(state) if dist.get_rank() == 0 else 0
                if spill := stack.enter_context(spill_if_told(AboutToSave(size_bytes, size_bytes))):
                    stack.enter_context(patched(patches.VISIT_STATE, partial(_visit, spill)))
        return original(state, **kwargs)
