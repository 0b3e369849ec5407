"""Checkpoints of DeepSpeed's experts and pipelines, in the way of `save_state`, two of each."""

from pathlib import Path

import deepspeed
import engine_stand_ins
import process_group
import torch
import torch.distributed as dist
from accelerate import PartialState
from accelerate.checkpointing import save_accelerator_state
from deepspeed.moe.layer import MoE
from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer
from deepspeed.pipe import PipelineModule
from torch import nn

WIDTH = 8


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(WIDTH, WIDTH)
        self.layers = nn.ModuleList(
            MoE(WIDTH, nn.Linear(WIDTH, WIDTH), num_experts=count, ep_size=2) for count in (2, 4)
        )


def experts():
    model = Experts()
    group = {"params": list(model.parameters()), "name": "all"}
    return model, split_params_into_different_moe_groups_for_optimizer(group)


def pipeline():
    layers = [nn.Linear(WIDTH, WIDTH), torch.tanh, nn.Linear(WIDTH, WIDTH), nn.ReLU()]
    layers.append(nn.Linear(WIDTH, WIDTH))
    model = PipelineModule(layers, num_stages=2, loss_fn=nn.MSELoss(), partition_method="uniform")
    return model, list(model.parameters())


def write(build, stage):
    model, weights = build()
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": stage}}
    engine, *_ = deepspeed.initialize(
        model=model, optimizer=torch.optim.AdamW(weights), config=config
    )
    for step in (1, 2):
        folder = Path(f"{build.__name__}-{stage}", f"step_{step}")
        engine.save_checkpoint(str(folder), "pytorch_model")
        save_accelerator_state(folder, [], [], [], [], dist.get_rank(), step)
    engine.load_checkpoint(str(folder), "pytorch_model")


engine_stand_ins.start_on_cpu("deepspeed")
PartialState()
for build in (experts, pipeline):
    for stage in (0, 1):
        write(build, stage)
process_group.leave()
