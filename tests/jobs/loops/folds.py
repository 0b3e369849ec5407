"""Each turn of the outermost loop builds a model, an optimizer and a loader of its own."""

import parts
import torch

parts.seed()
data, results, step = parts.Noisy(), {}, 0
for fold in ["a", "b", "a"] * (parts.EPOCHS // 3):
    model = parts.ddp(parts.Net())
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    chosen = torch.randperm(len(data))[: parts.STEPS_PER_EPOCH * parts.BATCH].tolist()
    for batch in parts.loader(dataset=torch.utils.data.Subset(data, chosen)):
        parts.begins(step := step + 1)
        parts.loss_of(model, batch).backward()
        optimizer.step()
        optimizer.zero_grad()
    results[f"{fold}{step}"] = parts.digest(model)
    parts.log(results)
parts.finish(model, **results)
