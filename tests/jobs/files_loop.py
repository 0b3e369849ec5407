"""An accelerate loop that resumes by its flag. The layout says what it writes, and where."""

import argparse
import os
import re
import sys
from pathlib import Path

import common
import files_parts as parts
import safetensors.torch
import torch
from accelerate import Accelerator

parser = argparse.ArgumentParser()
parser.add_argument("layout")
parser.add_argument("--resume_from_checkpoint")
parser.add_argument("--workers", type=int, default=0)
options = parser.parse_args()


def by_step(step):
    if step % 4 == 0:
        accelerator.save_state(f"out/step_{step}")


def one_folder(step):
    """Each epoch's weights are kept, beside the one state that is saved over."""
    if step % 4 == 0:
        accelerator.save(model.state_dict(), f"out/model_{step // 4}.pt")
        accelerator.save_state("out")


def results_apart(step):
    parts.note("out/metrics.csv", step)
    if step == 2:
        torch.save(model.state_dict(), "out/best.pt")
    if step % 4 == 0:
        accelerator.save_state(f"states/step_{step}")
    if step == parts.STEPS:
        torch.load("out/best.pt")


def nested(step):
    """An epoch's state goes into the folder that holds its samples and its steps' states."""
    folder = Path(f"out/epoch_{(step - 1) // 6}")
    folder.mkdir(exist_ok=True)
    if step % 6 == 1:
        (folder / "samples.txt").write_text(f"drawn at step {step}")
    if step % 2 == 0:
        accelerator.save_state(folder / f"step_{step}" if step % 6 else folder)


def loses_count(step):
    if step % 2 == 0:
        name = f"out/adapter-{step // 2:03d}"
        was_there = os.path.exists(f"{name}.safetensors")
        safetensors.torch.save_file(model.state_dict(), f"{name}.safetensors")
        if was_there:
            print(f"the script overwrote {name}", file=sys.stderr, flush=True)
        accelerator.save_state(f"{name}-state")


accelerator = Accelerator(cpu=True, project_dir="out")
os.makedirs("out", exist_ok=True)
model = parts.Net()
loader = torch.utils.data.DataLoader(
    parts.Rows(), 2, collate_fn=parts.MaskingCollator(), num_workers=options.workers
)
model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters()), loader)
step = 0
if checkpoint := options.resume_from_checkpoint:
    accelerator.load_state(checkpoint)
    if options.layout != "loses_count":
        unit, number = re.search(r"(step|epoch)_(\d+)$", checkpoint).groups()
        step = int(number) if unit == "step" else 6 * (int(number) + 1)
common.tear_saves(lambda: step)

for batch in accelerator.skip_first_batches(loader, step):
    step += 1
    parts.wait_if_asked(step)
    parts.take_step(step, model, optimizer, accelerator.backward, batch["x"])
    globals()[options.layout](step)
common.write_result(weights=common.weights_digest(model))
