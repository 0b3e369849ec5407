"""A hand-written loop whose steps are mostly waiting. It saves, and resumes exactly by itself."""

import argparse
import os
import time
from pathlib import Path

import common
import torch
from accelerate import Accelerator, skip_first_batches
from accelerate.utils import set_seed

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int)
parser.add_argument("--save_every", type=int)
parser.add_argument("--pause_s", type=float)
parser.add_argument("--resume_from_checkpoint")
options = parser.parse_args()
STEPS_PER_EPOCH = 100

set_seed(0)
accelerator = Accelerator(cpu=True)
model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Dropout(0.2), torch.nn.Linear(64, 1))
optimizer = torch.optim.AdamW(model.parameters())
data = torch.randn(STEPS_PER_EPOCH * 2 * accelerator.num_processes, 64)
model, optimizer = accelerator.prepare(model, optimizer)

step = 0
newest = max(Path("out").glob("step_*"), key=lambda path: int(path.name[5:]), default=None)
if checkpoint := options.resume_from_checkpoint or newest:
    accelerator.load_state(checkpoint)
    step = int(Path(checkpoint).name[5:])

for epoch in range(step // STEPS_PER_EPOCH, options.steps // STEPS_PER_EPOCH):
    shuffler = torch.Generator().manual_seed(epoch)
    loader = torch.utils.data.DataLoader(data, batch_size=2, shuffle=True, generator=shuffler)
    for batch in skip_first_batches(accelerator.prepare(loader), step % STEPS_PER_EPOCH):
        step += 1
        if accelerator.is_main_process:
            with open("clock", "a") as clock:
                print(os.getpid(), step, time.time(), file=clock)
        time.sleep(options.pause_s)  # stands for waiting on a GPU
        accelerator.backward(model(batch).square().mean())
        optimizer.step()
        optimizer.zero_grad()
        if step % options.save_every == 0:
            accelerator.save_state(f"out/step_{step}")

common.write_result(weights=common.weights_digest(model))
accelerator.wait_for_everyone()
accelerator.end_training()
