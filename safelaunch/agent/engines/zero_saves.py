"""DeepSpeed's host copies of the weights at a save."""

import sys
from collections import OrderedDict
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from safelaunch.agent.engines.costs import whole_bytes
from safelaunch.agent.engines.spill import Spill, spill_if_told
from safelaunch.agent.hooks import on_import, stepping_aside, wrap, wrapped_for_now
from safelaunch.agent.link import link
from safelaunch.agent.loading.contents import size_bytes_of
from safelaunch.protocol.engines import AboutToSave

_FEATURE = "a light save"
# In `save_model`, where a state dict is written at once and then dropped.
_saving_trainers: list[Any] = []


def _gather(
    engine_module: Any, original: Callable[..., Any], engine: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """ZeRO-3 gathers a layer at a time, and rank 0 keeps each in a dict: we are that dict."""
    spill = None

    class SpillingDict(OrderedDict[str, Any]):
        def __setitem__(self, name: str, value: Any) -> None:
            is_tensor = hasattr(value, "data_ptr")
            super().__setitem__(name, spill.moving(value) if spill and is_tensor else value)

    with ExitStack() as stack:
        with stepping_aside(_FEATURE):
            skips_frozen = args[0] if args else kwargs.get("exclude_frozen_parameters")
            kept = (each for each in engine.parameters() if each.requires_grad or not skips_frozen)
            size_bytes = sum(map(whole_bytes, kept)) * (engine.global_rank == 0)
            if spill := stack.enter_context(spill_if_told(AboutToSave(size_bytes, size_bytes))):
                stack.callback(setattr, engine_module, "OrderedDict", engine_module.OrderedDict)
                engine_module.OrderedDict = SpillingDict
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
        with stepping_aside(_FEATURE):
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

        def light(name: str, value: Any) -> Any:
            if name in tensors and name not in copied:
                return value
            copy = spill.copy(value) if name in tensors else None
            return original(value, torch.device("cpu")) if copy is None else copy

        return type(item)({name: light(name, value) for name, value in item.items()})


def _get_state_dict(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    utils = sys.modules.get("deepspeed.checkpoint.utils")
    if not hasattr(utils, "clone_tensors_for_torch_save"):
        return original(*args, **kwargs)
    with wrapped_for_now(utils, "clone_tensors_for_torch_save", _clone):
        return original(*args, **kwargs)


def _save_model(original: Callable[..., Any], trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    _saving_trainers.append(trainer)
    try:
        return original(trainer, *args, **kwargs)
    finally:
        _saving_trainers.pop()


def _fragment(spill: Spill, engine: Any, original: Callable[[Any], Any], weight: Any) -> Any:
    if not (engine.save_non_zero_checkpoint or engine.has_moe_layers):
        return weight.detach()  # this rank writes no model states
    return spill.moved(original(weight))


def _frozen_attributes(original: Callable[..., Any], engine: Any, attribute_of: Any) -> Any:
    """Outside the Trainer's PEFT path, every rank copies its frozen weights off the device."""
    with ExitStack() as stack:
        with stepping_aside(_FEATURE):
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


def hook_engine(engine_module: Any) -> None:
    engine_class = engine_module.DeepSpeedEngine
    wrap(engine_class, "_zero3_consolidated_16bit_state_dict", partial(_gather, engine_module))
    if hasattr(engine_class, "_get_zero_frozen_param_attributes"):
        wrap(engine_class, "_get_zero_frozen_param_attributes", _frozen_attributes)
    on_import(
        "accelerate.accelerator",
        lambda module: wrap(module.Accelerator, "get_state_dict", _get_state_dict),
    )
    on_import(
        "transformers.trainer", lambda module: wrap(module.Trainer, "save_model", _save_model)
    )
