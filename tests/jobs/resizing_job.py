"""An ordinary Trainer script with no resume code. Its second epoch needs more RAM than its first.

It stands for training with progressive resizing: from the second epoch on, each loader worker
keeps a large decoding buffer, and each rank keeps larger activations.
"""

import argparse
import os

import process_group
import torch
import transformers

MIB = 1024 * 1024
WORKER_BUFFER_BYTES = 150 * MIB
RANK_BUFFER_BYTES = 400 * MIB
activations: list[torch.Tensor] = []


class Samples(torch.utils.data.Dataset):
    def __init__(self) -> None:
        self.tokens = torch.randint(128, (48, 16), generator=torch.Generator().manual_seed(0))
        self.are_large = False
        self.buffer = None

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        if self.are_large and self.buffer is None:
            self.buffer = torch.ones(WORKER_BUFFER_BYTES, dtype=torch.uint8)
        return {"input_ids": self.tokens[index], "labels": self.tokens[index]}


class ProgressiveResizing(transformers.TrainerCallback):
    def __init__(self, samples: Samples) -> None:
        self.samples = samples

    def on_epoch_begin(self, args, state, control, **kwargs) -> None:
        self.samples.are_large = state.epoch >= 1

    def on_step_begin(self, args, state, control, **kwargs) -> None:
        if state.epoch > 1.3 and not activations:
            activations.append(torch.ones(RANK_BUFFER_BYTES, dtype=torch.uint8))


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--model_name_or_path", required=True)
    parser.add_argument("--output_dir", required=True)
    options = parser.parse_args()

    samples = Samples()
    trainer = transformers.Trainer(
        model=transformers.AutoModelForCausalLM.from_pretrained(options.model_name_or_path),
        args=transformers.TrainingArguments(
            output_dir=options.output_dir,
            use_cpu=True,
            per_device_train_batch_size=2,
            num_train_epochs=2,
            save_steps=7,
            dataloader_num_workers=4,
            dataloader_prefetch_factor=1,
            ddp_find_unused_parameters=False,
            report_to=[],
            disable_tqdm=not os.isatty(2),
        ),
        train_dataset=samples,
        callbacks=[ProgressiveResizing(samples)],
    )
    trainer.train()
    trainer.save_model()
    process_group.leave()
