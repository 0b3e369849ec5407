"""LoRA on a model loaded as fp32. Each rank reports its weights, its memory and its timing.

It knows nothing of safelaunch.
"""

import argparse
import fcntl
import hashlib
import json
import os
import time
from contextlib import ExitStack
from pathlib import Path

import process_group
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, Trainer, TrainerCallback, TrainingArguments, set_seed

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("output", type=Path)
parser.add_argument("--steps", type=int, default=2)
parser.add_argument("--strategy", choices=["ddp", "zero1", "zero2", "zero3", "fsdp"], default="ddp")
parser.add_argument("--lock", action="store_true", help="load one rank at a time, by a file lock")
parser.add_argument("--die-after-writes", type=int, help="in the first attempt, while loading")
arguments = parser.parse_args()
arguments.output.mkdir(parents=True, exist_ok=True)
rank = int(os.environ.get("RANK", "0"))
report = {}


def private_bytes():
    fields = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return int(fields["RssAnon"].split()[0]) * 1024


def strategy_arguments():
    if arguments.strategy.startswith("zero"):
        import deepspeed

        deepspeed.init_distributed("gloo")
        config = {
            "zero_optimization": {"stage": int(arguments.strategy[-1]), "reduce_bucket_size": 1e6},
            "bf16": {"enabled": True},
            "train_micro_batch_size_per_gpu": "auto",
        }
        return {"deepspeed": config, "bf16": True}
    if arguments.strategy == "fsdp":
        # accelerate drops FSDP on a CPU unless it takes the CPU for a GPU.
        from accelerate import DistributedType, PartialState

        torch.distributed.init_process_group("gloo")
        os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"
        PartialState._prepare_backend = lambda *_, **__: ("gloo", DistributedType.MULTI_GPU)
        return {"fsdp": True, "fsdp_config": {"version": 2, "cpu_ram_efficient_loading": True}}
    return {"ddp_find_unused_parameters": False}


def die_while_writing(writes):
    """A SIGKILL between two writes to one file, whoever makes them."""
    real_write = os.write

    def write(descriptor, data):
        nonlocal writes
        writes -= 1
        if writes <= 0 and os.fstat(descriptor).st_size:
            draft = Path(os.readlink(f"/proc/self/fd/{descriptor}"))
            whole = {file.name: file.stat().st_mtime_ns for file in draft.parent.glob("*[!t]")}
            Path("killed.json").write_text(json.dumps(whole))
            os.kill(os.getpid(), 9)
        return real_write(descriptor, data)

    os.write = write


def shared_files():
    paths = {Path(line.split()[-1]) for line in Path("/proc/self/maps").read_text().splitlines()}
    return {
        path.name: path.stat().st_mtime_ns
        for path in paths
        if "safelaunch" in path.parent.name and path.name != "board"
    }


def digest(model):
    hasher = hashlib.sha256()
    for weight in model.parameters():
        local = weight.to_local() if hasattr(weight, "to_local") else weight
        local = getattr(weight, "ds_tensor", local)
        hasher.update(local.detach().reshape(-1).view(torch.uint8).numpy())
    return hasher.hexdigest()


class Watch(TrainerCallback):
    def on_step_end(self, *_, **__):
        report.setdefault("first_step_at_s", time.time())
        report["training_bytes"] = private_bytes() - imports_bytes


def train():
    with ExitStack() as turn:
        if arguments.lock:
            fcntl.flock(turn.enter_context(open(arguments.output / "lock", "w")), fcntl.LOCK_EX)
        model = AutoModelForCausalLM.from_pretrained(arguments.model, torch_dtype=torch.float32)
    report["loaded_bytes"] = private_bytes() - imports_bytes
    report["copy_bytes"] = 4 * model.num_parameters()
    report["shared_files"] = shared_files()
    lora = LoraConfig(r=4, target_modules=["q_proj", "v_proj"], lora_dropout=0.1)
    model = get_peft_model(model, lora)
    rows = torch.randint(model.config.vocab_size, (64, 8))
    data = [{"input_ids": row, "labels": row} for row in rows]
    trainer = Trainer(model=model, args=settings, train_dataset=data, callbacks=[Watch()])
    report["loss"] = trainer.train().training_loss
    report["engine"] = type(trainer.model_wrapped).__name__
    report["weights"] = digest(model)


# Built before the model, as ZeRO-3 and FSDP's efficient loading need.
settings = TrainingArguments(
    output_dir=str(arguments.output),
    use_cpu=True,
    max_steps=arguments.steps,
    per_device_train_batch_size=1,
    learning_rate=1e-3,
    save_strategy="no",
    report_to=[],
    disable_tqdm=True,
    **strategy_arguments(),
)
set_seed(0)
import transformers.models.llama.modeling_llama  # noqa: E402, F401  (counts as an import)

imports_bytes = private_bytes()
report["imported_at_s"] = time.time()
if arguments.die_after_writes and not Path("killed.json").exists():
    die_while_writing(arguments.die_after_writes)
train()
(arguments.output / f"rank{rank}.json").write_text(json.dumps(report))
process_group.leave()
