"""A trainer of the script's own, with an epoch in a method. `imported.py` runs it."""

import parts
import torch


class Meter:
    def __init__(self):
        self.total, self.count = 0.0, 0

    def add(self, value):
        self.total += value
        self.count += 1


class Trainer:
    def __init__(self, model, loader):
        self.model, self.loader = model, loader
        self.optimizer = torch.optim.RMSprop(model.parameters(), lr=0.01)
        self.epoch = self.step = 0

    def train_epoch(self):
        meter = Meter()
        for x, y in self.loader:
            self.step += 1
            parts.begins(self.step)
            loss = parts.loss_of(self.model, (x, y))
            loss.backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            meter.add(loss.item())
        return meter

    def fit(self):
        while self.epoch < parts.EPOCHS:
            self.epoch += 1
            meter = self.train_epoch()
            parts.log(f"{self.epoch} {meter.total / meter.count}")
