"""A `while` loop in a class that takes its batches with `next()`, from an endless generator."""

import parts
import torch


def cycle(loader):
    while True:
        yield from loader


class Solver:
    def __init__(self):
        self.accelerator = parts.accelerator()
        model = parts.Net()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
        prepared = self.accelerator.prepare(model, optimizer, parts.loader(), parts.loader(4))
        self.model, self.optimizer, loader, self.extra_loader = prepared
        self.batches = cycle(loader)
        self.step, self.losses = 0, []

    def solve(self):
        extra = iter(self.extra_loader)
        while self.step < parts.STEPS:
            parts.begins(self.step + 1)
            try:
                other = next(extra)
            except StopIteration:
                extra = iter(self.extra_loader)
                other = next(extra)
            batch = [torch.cat(pair) for pair in zip(next(self.batches), other, strict=True)]
            loss = parts.loss_of(self.model, batch)
            self.optimizer.zero_grad()
            self.accelerator.backward(loss)
            self.optimizer.step()
            self.step += 1
            self.losses.append(loss.item())
            if self.step % parts.STEPS_PER_EPOCH == 0:
                parts.log(self.losses)
                self.losses.clear()


parts.seed()
solver = Solver()
solver.solve()
parts.finish(solver.model)
