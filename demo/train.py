"""An ordinary Trainer script with no resume code. A library that it calls leaks at every step."""

import argparse
import ctypes
import os
import time

import torch
import transformers

LEAK_BYTES = 10 * 1024 * 1024
libc = ctypes.CDLL(None)
libc.malloc.restype = ctypes.c_void_p


class Leak(transformers.TrainerCallback):
    def on_step_begin(self, args, state, control, **kwargs) -> None:
        ctypes.memset(libc.malloc(LEAK_BYTES), 1, LEAK_BYTES)
        time.sleep(0.05)  # a real model's step takes longer


class StepLog(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs) -> None:
        if state.is_world_process_zero:
            print(f"step {state.global_step}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--model_name_or_path", required=True)
    parser.add_argument("--output_dir", required=True)
    options = parser.parse_args()

    tokens = torch.randint(128, (96, 16), generator=torch.Generator().manual_seed(0))
    trainer = transformers.Trainer(
        model=transformers.AutoModelForCausalLM.from_pretrained(options.model_name_or_path),
        args=transformers.TrainingArguments(
            output_dir=options.output_dir,
            use_cpu=True,
            per_device_train_batch_size=2,
            num_train_epochs=2,
            save_steps=20,
            ddp_find_unused_parameters=False,
            report_to=[],
            disable_tqdm=not os.isatty(2),
        ),
        train_dataset=[{"input_ids": row, "labels": row} for row in tokens],
        callbacks=[Leak(), StepLog()],
    )
    trainer.train()
    trainer.save_model()
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
