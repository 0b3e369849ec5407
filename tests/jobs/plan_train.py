"""An ordinary Trainer script, on random tokens, for comparing the estimate with real runs."""

import sys
from dataclasses import dataclass

import torch
from plan_marks import mark, watch
from transformers import AutoModelForCausalLM, HfArgumentParser, Trainer, TrainingArguments


@dataclass
class ScriptArguments:
    model_name_or_path: str
    torch_dtype: str = "auto"
    max_seq_length: int = 32
    max_eval_samples: int = 0
    metrics_from: str = "loss"  # or logits, or tokens
    use_peft: bool = False
    lora_r: int = 8
    lora_target_modules: list[str] | None = None
    lora_modules_to_save: list[str] | None = None


def accuracy(evaluated):
    predicted = evaluated.predictions
    tokens = predicted.argmax(-1) if predicted.ndim == 3 else predicted
    return {"accuracy": (tokens[:, :-1] == evaluated.label_ids[:, 1:]).mean()}


def likeliest(logits, labels):
    return logits.argmax(-1)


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
    shape = (max(64, script.max_eval_samples), script.max_seq_length)
    tokens = torch.randint(model.config.vocab_size, shape, generator=torch.manual_seed(0))
    rows = [{"input_ids": row, "labels": row} for row in tokens]
    trainer = Trainer(
        model=model,
        args=training,
        train_dataset=rows,
        eval_dataset=rows[: script.max_eval_samples] or None,
        compute_metrics=None if script.metrics_from == "loss" else accuracy,
        preprocess_logits_for_metrics=likeliest if script.metrics_from == "tokens" else None,
    )
    watch(trainer)
    trainer.train(resume_from_checkpoint=training.resume_from_checkpoint)
    if training.deepspeed:
        assert type(trainer.model_wrapped).__name__ == "DeepSpeedEngine"

    mark("final")
    trainer.save_model()


if __name__ == "__main__":
    main()
