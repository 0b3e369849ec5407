"""An ordinary Trainer script, on random tokens, for comparing the estimate with real runs.

With PHASE_LOG set, rank 0 appends the time at which each phase begins.
"""

import os
import sys
import time
from dataclasses import dataclass

import torch
from transformers import (
    AutoModelForCausalLM,
    HfArgumentParser,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)


@dataclass
class ScriptArguments:
    model_name_or_path: str
    torch_dtype: str = "auto"
    max_seq_length: int = 32
    use_peft: bool = False
    lora_r: int = 8
    lora_target_modules: list[str] | None = None
    lora_modules_to_save: list[str] | None = None


def mark(phase):
    if os.environ.get("RANK", "0") == "0" and "PHASE_LOG" in os.environ:
        with open(os.environ["PHASE_LOG"], "a") as log:
            print(time.time(), phase, file=log)


class MarkPhases(TrainerCallback):
    def on_step_begin(self, args, state, control, **kwargs):
        mark("train")

    def on_step_end(self, args, state, control, **kwargs):
        if control.should_save:
            mark("save")


def main():
    if "--deepspeed" in sys.argv:
        import deepspeed

        deepspeed.init_distributed("gloo")
    script, training = HfArgumentParser(
        [ScriptArguments, TrainingArguments]
    ).parse_args_into_dataclasses()

    mark("load")
    dtype = (
        script.torch_dtype if script.torch_dtype == "auto" else getattr(torch, script.torch_dtype)
    )
    model = AutoModelForCausalLM.from_pretrained(script.model_name_or_path, torch_dtype=dtype)

    mark("setup")
    if script.use_peft:
        from peft import LoraConfig, get_peft_model

        lora = LoraConfig(
            r=script.lora_r,
            target_modules=script.lora_target_modules,
            modules_to_save=script.lora_modules_to_save,
        )
        model = get_peft_model(model, lora)
    shape = (64, script.max_seq_length)
    tokens = torch.randint(model.config.vocab_size, shape, generator=torch.manual_seed(0))
    rows = [{"input_ids": row, "labels": row} for row in tokens]
    trainer = Trainer(model=model, args=training, train_dataset=rows, callbacks=[MarkPhases()])
    trainer.train(resume_from_checkpoint=training.resume_from_checkpoint)
    if training.deepspeed:
        assert type(trainer.model_wrapped).__name__ == "DeepSpeedEngine"

    mark("final")
    trainer.save_model()


if __name__ == "__main__":
    main()
