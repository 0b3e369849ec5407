"""Plain torch and DDP, with loader workers, and one function for an epoch and its evaluation.

It exports its weights as each epoch begins.
"""

import os

import parts
import torch


def run_epoch(model, loader, optimizer, first_step):
    model.train(optimizer is not None)
    total = 0.0
    for step, batch in enumerate(loader, first_step):
        if optimizer:
            parts.begins(step)
            optimizer.zero_grad()
        with torch.set_grad_enabled(optimizer is not None):
            loss = parts.loss_of(model, batch)
        if optimizer:
            loss.backward()
            optimizer.step()
        total += loss.item()
    return total


def main():
    parts.seed()
    model = parts.ddp(parts.Net())
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
    data = parts.Noisy()
    sampler = torch.utils.data.DistributedSampler(data, parts.RANKS, parts.RANK)
    loader = parts.loader(dataset=data, sampler=sampler, num_workers=2)
    for epoch in range(parts.EPOCHS):
        sampler.set_epoch(epoch)
        parts.log(f"epoch {epoch} begins")
        if parts.RANK == 0:
            torch.save(model.state_dict(), "draft.pt")
            os.replace("draft.pt", f"before-{epoch}.pt")
        total = run_epoch(model, loader, optimizer, epoch * parts.STEPS_PER_EPOCH + 1)
        score = run_epoch(model, parts.loader(1), None, 0)
        scheduler.step()
        parts.log(f"{epoch} {total} {score}")
    exports = [torch.load(f"before-{epoch}.pt").values() for epoch in range(parts.EPOCHS)]
    parts.finish(model, *exports)


if __name__ == "__main__":
    main()
