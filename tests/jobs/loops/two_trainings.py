"""One training after another. The second has a new model, which starts from the first's."""

import parts
import torch


def train(accelerator, model, epochs, step):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    model, optimizer, loader = accelerator.prepare(model, optimizer, parts.loader())
    for epoch in range(epochs):
        for batch in loader:
            parts.begins(step := step + 1)
            loss = parts.loss_of(model, batch)
            accelerator.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
        parts.log(f"{epoch} {loss.item()}")
    return step


parts.seed()
accelerator = parts.accelerator()
first = parts.Net()
steps = train(accelerator, first, 1, 0)
parts.log(f"between them: {parts.digest(first)}")
second = torch.nn.Sequential(first.requires_grad_(False), parts.Net())
train(accelerator, second, parts.EPOCHS - 1, steps)
parts.finish(second)
