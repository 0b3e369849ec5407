"""What the generated scripts share: a tiny model with dropout, its data, a kill, and a result."""

import json
import os
import sys

import common
import process_group
import torch
import transformers


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = torch.nn.Embedding(128, 8)
        self.dropout = torch.nn.Dropout(0.2)
        self.middle = torch.nn.Linear(8, 8)
        self.head = torch.nn.Linear(8, 128)

    def forward(self, input_ids, labels, num_items_in_batch=None):
        logits = self.head(self.middle(self.dropout(self.embedding(input_ids))).tanh())
        return {"loss": torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())}


class Kills(transformers.TrainerCallback):
    def on_step_begin(self, args, state, control, **kwargs):
        if torch.distributed.is_initialized():
            torch.distributed.barrier()
        common.fault(f"step-{state.global_step + 1}")


def rows():
    return common.rows(12 * int(os.environ.get("WORLD_SIZE", 1)))  # six steps an epoch


def arguments(**values):
    usual = {
        "output_dir": "out",
        "use_cpu": True,
        "per_device_train_batch_size": 2,
        "max_steps": 16,
        "learning_rate": 1e-2,
        "save_steps": 2,
        "report_to": [],
        "disable_tqdm": True,
        "logging_strategy": "no",
        "dataloader_pin_memory": False,
    }
    return transformers.TrainingArguments(**usual | values | json.loads([*sys.argv, "{}"][1]))


def train(trainer):
    trainer.add_callback(Kills())
    trainer.train(resume_from_checkpoint=os.environ.get("PLAIN_RESUME"))
    common.write_result(
        weights=common.weights_digest(trainer.model), step=trainer.state.global_step
    )
    process_group.leave()
