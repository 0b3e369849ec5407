"""A compiled model."""

import parts
import torch

parts.seed()
model = parts.Net()
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
compiled = torch.compile(parts.ddp(model), backend="aot_eager")
loader, step = parts.loader(parts.STEPS_PER_EPOCH // parts.RANKS), 0
for epoch in range(parts.EPOCHS):
    for batch in loader:
        parts.begins(step := step + 1)
        parts.loss_of(compiled, batch).backward()
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        parts.log(f"{epoch} {compiled(loader.dataset.rows[:2]).sum().item()}")
assert torch._dynamo.utils.counters["stats"]["unique_graphs"]
parts.finish(model)
