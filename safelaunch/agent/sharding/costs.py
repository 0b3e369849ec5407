"""Tells the supervisor, once an engine is set up, what a save will add to host RAM."""

import math
from collections.abc import Callable, Iterable
from typing import Any

from safelaunch.agent.features import (
    Feature,
    best_effort,
)
from safelaunch.agent.link import link
from safelaunch.protocol.engines import SaveCost

_FLOAT32_BYTES = 4
_ADAM_MOMENTS = 2


def whole_bytes(weight: Any) -> int:
    """Of all its shards together."""
    return int(getattr(weight, "ds_numel", weight.numel()) * weight.element_size())


def checkpoint_bytes(
    weights: Iterable[Any], modules: Iterable[Any], optimizer_bytes_per_weight: int
) -> int:
    """About what all ranks write for these weights, of which FSDP1's modules hold only a part."""
    whole_counts: dict[int, int] = {}
    for module in modules:
        flat = getattr(vars(module).get("_handle"), "flat_param", None)
        if flat is not None:
            whole_counts[id(flat)] = sum(flat._numels)
            whole_counts.update(zip(map(id, flat._params or ()), flat._numels, strict=False))
    return sum(
        whole_counts.get(id(weight), getattr(weight, "ds_numel", weight.numel()))
        * (weight.element_size() + optimizer_bytes_per_weight)
        for weight in weights
    )


def _deepspeed_cost(engine: Any) -> SaveCost:
    sizes = [whole_bytes(each) for each in engine.parameters()]
    on_host = engine.device.type == "cpu"
    offloads = bool(engine.zero_use_cpu_optimizer())
    # torch.save brings the optimizer's flat tensors from the device one at a time.
    flat_parameters = sum(
        getattr(each, "ds_numel", each.numel())
        for each in engine.parameters()
        if each.requires_grad
    ) / (engine.world_size if engine.zero_optimization() else 1)
    if engine.zero_optimization_stage() == 3:
        flat_parameters = min(flat_parameters, engine.zero_sub_group_size())
        copies = engine.global_rank == 0 and engine.zero_gather_16bit_weights_on_model_save()
    else:
        copies = True
    flat_bytes = 0 if on_host or offloads else math.ceil(flat_parameters) * _FLOAT32_BYTES
    low_memory_bytes = max(flat_bytes, max(sizes, default=0))
    return SaveCost(max(low_memory_bytes, sum(sizes) * copies), low_memory_bytes)


def _shards_of_each_weight(accelerator: Any) -> int:
    """An FSDP2 weight has the shape of the whole; FSDP1's has that of one rank's part."""
    is_fsdp2 = getattr(accelerator.state.fsdp_plugin, "fsdp_version", 1) == 2
    return 1 if is_fsdp2 else int(accelerator.num_processes)


def fsdp_state_bytes(accelerator: Any, model: Any) -> tuple[int, int]:
    """Of the whole model: its weights, and its optimizer's state."""
    weights, shards = list(model.parameters()), _shards_of_each_weight(accelerator)
    trained_bytes = sum(whole_bytes(each) for each in weights if each.requires_grad)
    return shards * sum(map(whole_bytes, weights)), shards * trained_bytes * _ADAM_MOMENTS


def _fsdp_cost(accelerator: Any, model: Any) -> SaveCost:
    weights = list(model.parameters())
    state_bytes = max(fsdp_state_bytes(accelerator, model))
    piece_bytes = max(map(whole_bytes, weights), default=0) * _shards_of_each_weight(accelerator)
    on_host = all(each.device.type == "cpu" for each in weights)
    if "FULL" not in str(accelerator.state.fsdp_plugin.state_dict_type):
        shard_bytes = piece_bytes if on_host else state_bytes // accelerator.num_processes
        return SaveCost(shard_bytes, shard_bytes)
    low_memory_bytes = piece_bytes * (accelerator.is_main_process or on_host)
    return SaveCost(
        state_bytes if accelerator.is_main_process else low_memory_bytes, low_memory_bytes
    )


def prepare(original: Callable[..., Any], accelerator: Any, /, *args: Any, **kwargs: Any) -> Any:
    prepared = original(accelerator, *args, **kwargs)
    with best_effort(Feature.SAVE_COSTS):
        if accelerator.distributed_type == "FSDP":
            for item in prepared if isinstance(prepared, tuple) else [prepared]:
                if hasattr(item, "named_parameters"):
                    link.tell(_fsdp_cost(accelerator, item))
    return prepared


def set_up(original: Callable[..., None], engine: Any, /, *args: Any, **kwargs: Any) -> None:
    link.claim_rank()
    original(engine, *args, **kwargs)
    with best_effort(Feature.SAVE_COSTS):
        link.tell(_deepspeed_cost(engine))
