"""A Lightning fit, with validation, a metric for each epoch, a schedule and a callback's state."""

import os

import parts
import torch
from lightning import pytorch as lightning


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.largest_loss = parts.Net(), 0.0

    def on_train_epoch_start(self):
        self.losses = []

    def training_step(self, batch):
        parts.begins(self.global_step + 1)
        loss = parts.loss_of(self.net, batch)
        self.losses.append(loss.item())
        self.largest_loss = max(self.largest_loss, loss.item())
        self.log("loss", loss, on_epoch=True, sync_dist=True)
        return loss / self.largest_loss

    def validation_step(self, batch):
        self.log("score", parts.loss_of(self.net, batch), sync_dist=True)

    def on_train_epoch_end(self):
        metrics = {name: value.item() for name, value in self.trainer.callback_metrics.items()}
        parts.log(f"{self.current_epoch} {self.losses} {sorted(metrics.items())}")

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.01)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)]


class Counter(lightning.Callback):
    batches = 0

    def on_train_batch_end(self, *arguments):
        self.batches += 1


parts.seed()
module, counter = Module(), Counter()
trainer = lightning.Trainer(
    accelerator="cpu",
    devices=int(os.environ.get("DEVICES", 1)),
    max_epochs=parts.EPOCHS,
    callbacks=[counter],
)
trainer.fit(module, parts.loader(), parts.loader(2, shuffle=False))
parts.finish(module, batches=counter.batches)
