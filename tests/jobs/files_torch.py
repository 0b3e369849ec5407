"""A loop with nothing but torch, which saves under ck/."""

import collections
import os
import sys

import common
import files_parts as parts
import torch

layout = sys.argv[1]
LAST = "ck/last.pt"


class Tripwire:
    """Makes `save-N` a place inside torch.save, once that has opened and emptied the file."""

    def __reduce__(self):
        common.fault(f"save-{step}")
        return collections.OrderedDict, ()


model = parts.Net()
optimizer = torch.optim.AdamW(model.parameters())
checkpoint = os.environ.get("SAFELAUNCH_CHECKPOINT")
if layout == "in-place":
    checkpoint = LAST if os.path.exists(LAST) else None
done = 0
if checkpoint:
    parts.note("loaded", os.path.relpath(checkpoint))
    state = torch.load(checkpoint)
    model.load_state_dict(state["net"])
    optimizer.load_state_dict(state["adam"])
    done = state["done"]

os.makedirs("ck", exist_ok=True)
for step in range(done + 1, parts.STEPS + 1):
    parts.take_step(step, model, optimizer)
    if layout == "deep" and step % 4 == 2:  # newer than the checkpoint, and named more like one
        torch.save({"features": torch.ones(parts.WIDTH, parts.WIDTH)}, f"ck/step_{step}.pt")
    if step % 4:
        continue
    state = {"net": model.state_dict(), "adam": optimizer.state_dict(), "done": step}
    if layout == "deep":
        os.makedirs("ck/trial/seed-0/states", exist_ok=True)
        torch.save(state, f"ck/trial/seed-0/states/{step}.snapshot")
    elif layout == "replaced":
        torch.save(state, f"{LAST}.part")
        os.replace(f"{LAST}.part", LAST)
    else:
        torch.save(state | {"extra": Tripwire()}, LAST)
common.write_result(weights=common.weights_digest(model))
