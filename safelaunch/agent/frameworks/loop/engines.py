"""The weights and optimizer states that DeepSpeed, FSDP or Lightning save themselves."""

import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from safelaunch.agent.state import kinds
from safelaunch.agent.state.census import Census
from safelaunch.agent.state.kinds import is_a
from safelaunch.protocol.training import Trait

_FSDP1 = "torch.distributed.fsdp.fully_sharded_data_parallel.FullyShardedDataParallel"
_FSDP2 = "torch.distributed.fsdp.FSDPModule", "torch.distributed.fsdp._fully_shard."
_FSDP2_BEFORE_2_6 = "torch.distributed._composable.fsdp."
_TAG = "shards"


@dataclass
class Engine:
    models: list[Any]
    optimizers: list[Any]
    save: Callable[[str], object]  # on every rank, with the checkpoint's folder
    load: Callable[[str], object]
    traits: list[str] = field(default_factory=list)

    def weights(self) -> Iterator[Any]:
        for model in self.models:
            yield from model.parameters()


def _deepspeed(number: int, engine: Any) -> Engine:
    tag = f"{_TAG}_{number}"

    def load(folder: str) -> None:
        if engine.load_checkpoint(folder, tag)[0] is None:
            raise FileNotFoundError(os.path.join(folder, tag))

    return Engine(
        [engine],
        [engine.basic_optimizer, engine.client_optimizer],
        lambda folder: engine.save_checkpoint(folder, tag, save_latest=False),
        load,
        [Trait.CPU_ADAM] * ("CPUAdam" in type(engine.basic_optimizer).__name__),
    )


def _fsdp(models: list[Any], optimizers: list[Any]) -> Engine:
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    model = models[0] if len(models) == 1 else torch.nn.ModuleList(models)
    for module in model.modules():  # an evaluation leaves the root's weights gathered
        if hasattr(type(module), "reshard"):
            module.reshard()
    weights = set(map(id, model.parameters()))
    own = [x for x in optimizers if any(id(y) in weights for y in x.param_groups[0]["params"])]

    def state() -> dict[str, Any]:
        return dict(zip(("model", "optimizers"), get_state_dict(model, own), strict=True))

    def load(folder: str) -> None:
        dcp.load(loaded := state(), checkpoint_id=os.path.join(folder, _TAG))
        set_state_dict(
            model, own, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizers"]
        )

    is_fsdp1 = any(kinds.is_from(type(each), (_FSDP1,)) for each in model.modules())
    return Engine(
        models,
        own,
        lambda folder: dcp.save(state(), checkpoint_id=os.path.join(folder, _TAG)),
        load,
        [Trait.FSDP1] * is_fsdp1,
    )


def optimizers_in(census: Census) -> list[Any]:
    """Not accelerate's wrappers around them."""
    found = (each for each in census.objects.values() if is_a(each, torch.optim.Optimizer))
    return [each for each in found if "param_groups" in vars(each)]


def may_be_sharded() -> bool:
    return "deepspeed" in sys.modules or "torch.distributed.fsdp" in sys.modules


def engines_in(census: Census) -> list[Engine]:
    modules = [each for each in census.objects.values() if is_a(each, torch.nn.Module)]
    deepspeeds = [x for x in modules if kinds.is_from(type(x), ("deepspeed.runtime.engine.",))]
    found = [_deepspeed(number, engine) for number, engine in enumerate(deepspeeds)]
    prefixes = (_FSDP1, *_FSDP2, _FSDP2_BEFORE_2_6)
    if sharded := {id(each) for each in modules if kinds.is_from(type(each), prefixes)}:
        inner = {id(child) for each in modules for child in each.children()}
        tops = (each for each in modules if id(each) not in inner)
        models = [x for x in tops if not sharded.isdisjoint(map(id, x.modules()))]
        found.append(_fsdp(models, optimizers_in(census)))
    return found
