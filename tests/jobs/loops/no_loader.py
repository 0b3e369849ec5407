"""No DataLoader: a list of batches that is shuffled in place, and a permutation with no name."""

import random

import parts
import torch

parts.seed()
model = parts.ddp(parts.Net())
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
rows = parts.Noisy().rows[parts.RANK :: parts.RANKS]
scales = [1 + index / 10 for index in range(parts.STEPS_PER_EPOCH)]
step = 0
while True:
    random.shuffle(scales)
    for indices, scale in zip(torch.randperm(len(rows)).split(parts.BATCH), scales, strict=True):
        parts.begins(step + 1)
        for group in optimizer.param_groups:
            group["lr"] = 0.01 * 0.9**step
        batch = rows[indices] * scale + torch.randn(parts.BATCH, 8) / 10, rows[indices]
        loss = parts.loss_of(model, batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
        step += 1
    parts.log(f"{step} {loss.item()}")
    if step >= parts.STEPS:
        break
parts.finish(model)
