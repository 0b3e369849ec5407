"""An accelerate loop that has no resume flag: it looks for its newest save by itself."""

import os
import sys
from pathlib import Path

import common
import files_parts as parts
import safetensors.torch
import torch
from accelerate import Accelerator

layout = sys.argv[1]
WEIGHTS = {
    "subfolder": "transformer/diffusion_pytorch_model.safetensors",
    "lora-file": "pytorch_lora_weights.safetensors",
}


def save_weights(models, weights, folder):
    path = Path(folder, WEIGHTS[layout])
    path.parent.mkdir(exist_ok=True)
    safetensors.torch.save_file(weights.pop(), path)  # popped, so no model.safetensors is written


def load_weights(models, folder):
    models.pop().load_state_dict(safetensors.torch.load_file(Path(folder, WEIGHTS[layout])))


accelerator = Accelerator(cpu=True, project_dir="out")
if layout in WEIGHTS:
    accelerator.register_save_state_pre_hook(save_weights)
    accelerator.register_load_state_pre_hook(load_weights)
model = parts.Net()
model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
done = max((int(path.name.split("-")[1]) for path in Path("out").glob("checkpoint-*")), default=0)
if done:
    accelerator.load_state(f"out/checkpoint-{done}")

for step in range(done + 1, parts.STEPS + 1):
    parts.take_step(step, model, optimizer, accelerator.backward)
    if step % 4 == 0 and layout == "renamed":
        accelerator.save_state("out/unfinished")
        os.rename("out/unfinished", f"out/checkpoint-{step}")
    elif step % 4 == 0:
        accelerator.save_state(f"out/checkpoint-{step}")
common.write_result(weights=common.weights_digest(model))
