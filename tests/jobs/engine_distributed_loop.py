"""A loop that saves with `torch.distributed.checkpoint`: by itself, or inside a `save_state`."""

import json
import os
import sys
from pathlib import Path

import common
import torch
import torch.distributed.checkpoint as dcp
from accelerate import Accelerator
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

is_bare = sys.argv[1] == "bare"
accelerator = Accelerator()
torch.manual_seed(0)
model = torch.nn.Linear(64, 64)
optimizer = torch.optim.AdamW(model.parameters())


def shards_in(folder):
    return Path(folder) if is_bare else Path(folder, "shards")


def state():
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


done = 0
if start := os.environ.get("SAFELAUNCH_CHECKPOINT"):
    if not is_bare:
        accelerator.load_state(start)
    dcp.load(loaded := state(), checkpoint_id=shards_in(start))
    set_state_dict(
        model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"]
    )
    done = int(start.rpartition("_")[2])
for step in range(done + 1, 7):
    model(torch.full((64,), float(step))).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    common.note_step(step)
    if step % 2 == 0:
        folder = f"out/step_{step}"
        if not is_bare:
            accelerator.save_state(folder)
        dcp.save(state(), checkpoint_id=shards_in(folder))
        shard = shards_in(folder) / "__0_0.distcp"
        whole = shard.read_bytes()
        os.truncate(shard, len(whole) // 2)
        common.fault(f"save-{step}")
        shard.write_bytes(whole)
Path("result.json").write_text(json.dumps(model.weight.tolist()))
