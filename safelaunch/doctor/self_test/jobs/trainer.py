"""A Trainer job with dropout and shuffling, which saves and has no code to resume."""

from typing import Any

from safelaunch.doctor.self_test.jobs import shared
from safelaunch.doctor.self_test.policy import SAVE_EVERY_STEPS, STEPS

with shared.quick_imports():
    from transformers import (
        LlamaConfig,
        LlamaForCausalLM,
        Trainer,
        TrainerCallback,
        TrainingArguments,
    )

held: list[bytes] = []


class Steps(TrainerCallback):  # type: ignore[misc]
    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        held.extend(shared.leaked())
        shared.end_step(state.global_step)


shared.make_repeatable()
arguments = TrainingArguments(
    output_dir="out",
    use_cpu=shared.IS_ON_CPU,
    max_steps=STEPS,
    per_device_train_batch_size=4,
    learning_rate=1e-3,
    save_steps=SAVE_EVERY_STEPS,
    save_total_limit=2,
    report_to=[],
    disable_tqdm=True,
)
config = LlamaConfig(
    vocab_size=shared.VOCABULARY,
    hidden_size=128,
    intermediate_size=384,  # makes the files large enough to be backed up by hard links
    num_hidden_layers=2,
    num_attention_heads=2,
    attention_dropout=0.1,
    attn_implementation="eager",  # the fused kernels' gradients vary from run to run
)
model = LlamaForCausalLM(config)
rows = [{"input_ids": row, "labels": row} for row in shared.tokens()]
Trainer(model=model, args=arguments, train_dataset=rows, callbacks=[Steps()]).train()
shared.finish(model)
