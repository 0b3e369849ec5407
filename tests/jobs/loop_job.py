"""A hand-written accelerate loop with dropout and shuffling, which saves with save_state."""

import argparse
import json
import os
import re
import time

import common
import torch
from accelerate import Accelerator, skip_first_batches
from accelerate.utils import ProjectConfiguration, set_seed

parser = argparse.ArgumentParser()
parser.add_argument("--resume_from_checkpoint")
parser.add_argument("--epochs", type=int, default=2)
parser.add_argument("--shape", nargs="*", default=[])
options = parser.parse_args()
shape = set(options.shape)
STEPS_PER_EPOCH = 6

set_seed(0)
project = ProjectConfiguration(
    "out", automatic_checkpoint_naming="rotating" in shape, total_limit=1
)
accelerator = Accelerator(cpu=True, project_config=project)
model = torch.nn.Sequential(
    torch.nn.Linear(600, 600), torch.nn.Dropout(0.2), torch.nn.Linear(600, 1)
)
common.fault("load")
optimizer = torch.optim.AdamW(model.parameters())
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.5)
data = torch.randn(STEPS_PER_EPOCH * 2 * accelerator.num_processes, 600)
model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)

step = 0
leaked = []
if checkpoint := options.resume_from_checkpoint:
    checkpoint = os.environ.get("LOAD_INSTEAD", checkpoint)
    accelerator.load_state(checkpoint)
    if "one-folder" in shape:
        with open(os.path.join(checkpoint, "position.json")) as file:
            step = json.load(file)
    else:
        number = int(re.search(r"\d+$", checkpoint)[0])
        step = (number + 1) * 4 if "rotating" in shape else number
common.tear_saves(lambda: step)

for epoch in range(step // STEPS_PER_EPOCH, options.epochs):
    # Like the no_trainer examples, `careless` shuffles with the global generator.
    shuffler = None if "careless" in shape else torch.Generator().manual_seed(epoch)
    loader = torch.utils.data.DataLoader(data, batch_size=2, shuffle=True, generator=shuffler)
    for batch in skip_first_batches(accelerator.prepare(loader), step % STEPS_PER_EPOCH):
        accelerator.wait_for_everyone()
        common.fault(f"step-{step + 1}")
        step += 1
        if leak_mib := int(os.environ.get("LEAK_MIB", 0)):
            leaked.append(b"x" * (leak_mib << 20))
            time.sleep(0.1)  # stands for waiting on a GPU
        if os.environ.get("SLOW_UNTIL_REQUEUE") and "SLURM_RESTART_COUNT" not in os.environ:
            time.sleep(1)
        accelerator.backward(model(batch).square().mean())
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        common.note_step(step)
        if step % 4 or ("main-only" in shape and not accelerator.is_main_process):
            continue
        if "renamed" in shape:
            accelerator.save_state("out/draft")
            accelerator.wait_for_everyone()
            if accelerator.is_main_process:
                os.rename("out/draft", f"out/step_{step}")
            continue
        folder = accelerator.save_state("out/last" if "one-folder" in shape else f"out/step_{step}")
        common.fault(f"after-save-{step}")
        if "one-folder" in shape and accelerator.is_main_process:
            with open(os.path.join(folder, "position.json"), "w") as file:
                json.dump(step, file)

common.write_result(weights=common.weights_digest(model), ranks=accelerator.num_processes)
accelerator.wait_for_everyone()
accelerator.end_training()
