"""Nested `for` loops at a module's top, with a progress bar, an evaluation and a log kept open."""

import parts
import torch
from tqdm import tqdm

parts.seed()
accelerator = parts.accelerator()
model = parts.Net()
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 2 * parts.STEPS)
model, optimizer, scheduler, loader, held_out = accelerator.prepare(
    model, optimizer, scheduler, parts.loader(), parts.loader(2)
)
log = open("epochs" if parts.RANK == 0 else "other-epochs", "w")  # noqa: SIM115
log.write("a heading\n")
best = float("inf")
for epoch in range(parts.EPOCHS):
    model.train()
    total = 0
    for index, batch in enumerate(tqdm(loader)):
        parts.begins(epoch * parts.STEPS_PER_EPOCH + index + 1)
        loss = parts.loss_of(model, batch)
        accelerator.backward(loss)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        total += loss.detach()
    model.eval()
    with torch.no_grad():
        score = sum(accelerator.gather(parts.loss_of(model, x)).mean() for x in held_out).item()
    best = min(best, score)
    log.write(f"{epoch} {total.item()} {score} {best}\n")
log.close()
parts.finish(model)
