"""A Trainer script with dropout and shuffling, on the tests' device."""

import argparse
import json

import common
import gpu_common
import torch
import transformers
from gpu_common import DEVICE, IS_GPU, MIB

parser = argparse.ArgumentParser()
parser.add_argument("--model_name_or_path")
parser.add_argument("--arguments", type=json.loads, default={}, help="for TrainingArguments")
parser.add_argument("--lora_r", type=int)
parser.add_argument("--load_in_4bit", action="store_true")
parser.add_argument("--hungry-from", type=int, help="the step from which only one row fits")
options = parser.parse_args()
GPU_LIMIT_BYTES = 2048 * MIB
adapter_devices = []


def allocate(size_bytes):
    if IS_GPU:
        total_bytes = torch.cuda.get_device_properties(0).total_memory
        torch.cuda.set_per_process_memory_fraction(GPU_LIMIT_BYTES / total_bytes)
        torch.empty(size_bytes, dtype=torch.uint8, device=DEVICE)
    elif size_bytes > GPU_LIMIT_BYTES:
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.40 GiB")


class Steps(transformers.TrainerCallback):
    def on_step_begin(self, args, state, control, **kwargs):
        if options.hungry_from and state.global_step + 1 >= options.hungry_from:
            allocate(args.per_device_train_batch_size * GPU_LIMIT_BYTES * 6 // 10)
        gpu_common.begin_step(state.global_step + 1)


def note_where_adapters_load():
    from peft.utils import save_and_load

    real_load = save_and_load.safe_load_file

    def load(path, device="cpu", **kwargs):
        adapter_devices.append(str(device))
        return real_load(path, device=device, **kwargs)

    save_and_load.safe_load_file = load


def load_model():
    more = {}
    if options.load_in_4bit:
        config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        more = {"quantization_config": config, "device_map": {"": 0}}
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model_name_or_path, **more)
    if options.lora_r:
        import peft

        note_where_adapters_load()
        lora = peft.LoraConfig(r=options.lora_r, lora_dropout=0.1, task_type="CAUSAL_LM")
        model = peft.get_peft_model(model, lora)
    return model


settings = {
    "output_dir": "out",
    "use_cpu": not IS_GPU,
    "max_steps": 12,
    "save_steps": 4,
    "per_device_train_batch_size": 2,
    "learning_rate": 1e-3,
    "report_to": [],
    "disable_tqdm": True,
}
if options.arguments.get("torch_compile"):
    settings["torch_compile_backend"] = gpu_common.COMPILER
arguments = transformers.TrainingArguments(**settings | options.arguments)
transformers.set_seed(0)
model = load_model()
trainer = transformers.Trainer(model, arguments, train_dataset=common.rows(14), callbacks=[Steps()])
if scaler := trainer.accelerator.scaler:
    scaler.set_growth_interval(3)
trainer.train()

states = [x for each in trainer.optimizer.state.values() for x in each.values()]
states = [each for each in states if torch.is_tensor(each) and each.dim()]
gpu_common.finish(
    model,
    loss_scale=scaler and scaler.get_scale(),
    adapter_devices=adapter_devices,
    state_bytes=sum(each.nbytes for each in states),
    paged_bytes=sum(each.nbytes for each in states if getattr(each, "is_paged", False)),
)
