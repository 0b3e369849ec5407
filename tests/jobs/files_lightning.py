"""A Lightning script that saves to ck/ after each epoch of 4 steps, and has no way to resume."""

import common
import files_parts as parts
import torch
from lightning import pytorch as lightning


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = parts.Net()

    def training_step(self, batch):
        common.fault(f"step-{self.global_step + 1}")
        return self.net(parts.batch_of(self.global_step + 1))["loss"]

    def on_train_batch_end(self, *arguments):
        common.note_step(self.global_step)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def train(**options):
    module = Module()
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=3,
        callbacks=[lightning.callbacks.ModelCheckpoint("ck")],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(module, torch.utils.data.DataLoader(range(4)), **options)
    common.write_result(weights=common.weights_digest(module.net))


if __name__ == "__main__":
    train()
