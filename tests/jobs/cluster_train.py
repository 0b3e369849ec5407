"""A Trainer script for several nodes. Its faults are chosen by variables, and fire once."""

import argparse
import json
import os
import signal
import time
from pathlib import Path

import common
import process_group
import torch
import transformers

parser = argparse.ArgumentParser()
parser.add_argument("model")
parser.add_argument("--output_dir", default="out")
parser.add_argument("--arguments", type=json.loads, default={}, help="for TrainingArguments")
parser.add_argument("--calls", type=int, default=1)
options = parser.parse_args()
leaked = []
ROTATED = os.environ.get("AFTER_ROTATION")  # a rank that is to die in a save first sees this go


class Faults(transformers.TrainerCallback):
    def on_step_begin(self, args, state, control, **kwargs):
        torch.distributed.barrier()  # no rank is still saving the last step when another is killed
        place = f"step-{steps_before + state.global_step + 1}"
        common.hold(place)
        common.fault(place)
        common.note_step(steps_before + state.global_step + 1)
        if os.environ.get("SIGTERM_AT") == f"{place}@{common.RANK}":
            os.kill(os.getppid(), signal.SIGTERM)
            time.sleep(2)
        if os.environ.get("SLOW_UNTIL_REQUEUE") and "SLURM_RESTART_COUNT" not in os.environ:
            time.sleep(3)
        if os.environ.get("LEAK_MIB"):
            leaked.append(b"x" * (int(os.environ["LEAK_MIB"]) << 20))
        if os.environ.get("SPIKE_AT") == f"{place}@{common.RANK}":
            spike(mib=1200)


def spike(mib):
    held = []
    for _ in range(mib // 10):
        held.append(b"x" * (10 << 20))
        time.sleep(0.02)  # where no cgroup enforces the limit, the watchdog has to see it


def save_and_tear(value, path, *args, real_save=torch.save, **kwargs):
    """Makes `save-N` a place on every rank: half-way through its random state."""
    real_save(value, path, *args, **kwargs)
    if Path(path).name.startswith("rng_state"):
        whole = Path(path).read_bytes()
        os.truncate(path, len(whole) // 2)
        place = f"save-{steps_before + trainer.state.global_step}"
        if f"{place}@{common.RANK}" in os.environ.get("FAULTS", "") and ROTATED:
            while Path(options.output_dir, ROTATED).exists():
                time.sleep(0.01)
        common.fault(place)
        Path(path).write_bytes(whole)


if "save-" in os.environ.get("FAULTS", ""):
    torch.save = save_and_tear
model = transformers.AutoModelForCausalLM.from_pretrained(options.model)
# transformers 5 writes the weights from rank 0 alone, even with save_on_each_node.
model.should_save_on_this_rank = lambda is_main_process: is_main_process
values = {
    "output_dir": options.output_dir,
    "use_cpu": True,
    "per_device_train_batch_size": 2,
    "num_train_epochs": 2,
    "learning_rate": float(os.environ.get("LEARNING_RATE", 1e-3)),
    "save_steps": 4,
    "report_to": [],
    "disable_tqdm": True,
}
steps_before = 0
for call in range(options.calls):
    arguments = transformers.TrainingArguments(**values | options.arguments)
    assert arguments.world_size == 2
    rows = common.rows(24, seed=call)  # 6 steps an epoch
    trainer = transformers.Trainer(model, arguments, train_dataset=rows, callbacks=[Faults()])
    trainer.train()
    steps_before += trainer.state.global_step
common.write_result(weights=common.weights_digest(model))
process_group.leave()
