"""trl_job.py MODEL grpo|synced-dpo: TRL's trainers, for two epochs of six steps."""

import os
import sys

import common
import datasets
import transformers
import trl

model, method = sys.argv[1:]
texts = [" ".join(f"w{token - 3}" for token in row["labels"].tolist()) for row in common.rows(12)]
arguments = {
    "output_dir": "out",
    "use_cpu": True,
    "bf16": False,
    "per_device_train_batch_size": 2,
    "max_steps": 12,
    "learning_rate": 1e-3,
    "save_steps": 1,
    "report_to": [],
    "disable_tqdm": True,
}


class Faults(transformers.TrainerCallback):
    def on_step_begin(self, args, state, control, **kwargs):
        common.fault(f"step-{state.global_step + 1}")


def reward(completions, **_):
    return [float(sum(map(ord, text)) % 7) for text in completions]


if method == "grpo":
    data = datasets.Dataset.from_dict({"prompt": texts[:6]})
    config = trl.GRPOConfig(
        **arguments, num_generations=2, steps_per_generation=2, max_completion_length=4
    )
    trainer = trl.GRPOTrainer(model, reward, config, train_dataset=data)
else:
    columns = {"prompt": ["w1 w2 "] * 12, "chosen": texts, "rejected": texts[::-1]}
    config = trl.DPOConfig(**arguments, sync_ref_model=True, ref_model_sync_steps=2)
    trainer = trl.DPOTrainer(model, args=config, train_dataset=datasets.Dataset.from_dict(columns))
trainer.add_callback(Faults())
trainer.train(resume_from_checkpoint=os.environ.get("PLAIN_RESUME"))
common.write_result(
    weights=[[common.weights_digest(trainer.model)]], step=trainer.state.global_step
)
