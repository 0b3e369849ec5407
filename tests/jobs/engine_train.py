"""Training under real DeepSpeed or FSDP on the CPU. It knows nothing of safelaunch.

Several trainings, separated by `+`, share one launch and so its imports. With PHASE_SOCKET set,
rank 0 names each phase there as it begins, while the other ranks wait.
"""

import argparse
import gc
import json
import os
import signal
import socket
import sys
import time
from contextlib import ExitStack
from itertools import groupby
from pathlib import Path
from unittest.mock import patch

import common
import engine_stand_ins
import process_group
import torch
import torch.distributed as dist
from accelerate import Accelerator, DeepSpeedPlugin, FullyShardedDataParallelPlugin
from accelerate.state import AcceleratorState
from transformers import (
    AutoModelForCausalLM,
    LlamaConfig,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    set_seed,
)

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("engine", help="deepspeed-1, -2 or -3, fsdp-full, fsdp-sharded or fsdp1-full")
parser.add_argument("output", type=Path)
parser.add_argument("--local_rank", help="from DeepSpeed's launcher")
parser.add_argument("--model", help="a folder; without one, a tiny Llama with tied weights")
parser.add_argument("--dtype", default="auto")
parser.add_argument("--zero", type=json.loads, default={}, help="more of `zero_optimization`")
parser.add_argument("--deepspeed", help="a config file, in place of the dict that is made here")
parser.add_argument("--arguments", type=json.loads, default={}, help="more TrainingArguments")
parser.add_argument("--lora", nargs="*", help="the modules to save beside the adapter")
parser.add_argument("--steps", type=int, default=4)
parser.add_argument("--save-every", type=int, default=2)
parser.add_argument("--start", help="the checkpoint to resume from")
parser.add_argument("--loop", action="store_true", help="by hand, with save_state")
parser.add_argument("--late-arguments", action="store_true", help="load the model first")
parser.add_argument("--full-device", type=int, metavar="MIB", help="see engine_stand_ins")
parser.add_argument("--copies-overlap", action="store_true", help="see `copies_overlapping`")
watcher = current_phase = None


def mark(phase):
    global watcher, current_phase
    current_phase = phase
    if "PHASE_SOCKET" in os.environ:
        dist.barrier()
        if common.RANK == 0:
            if watcher is None:
                watcher = socket.socket(socket.AF_UNIX)
                watcher.connect(os.environ["PHASE_SOCKET"])
            watcher.sendall(phase.encode())
            watcher.recv(1)
        dist.barrier()


class Marks(TrainerCallback):
    has_saved = False

    def on_train_begin(self, *_, **__):
        mark("step")

    def on_step_end(self, args, state, control, **_):
        common.note_step(state.global_step)
        common.fault(f"step-{state.global_step}")
        if os.environ.get("SIGTERM_AT") == f"step-{state.global_step}":
            os.kill(os.getpid(), signal.SIGTERM)
            while not os.path.exists("go"):
                time.sleep(0.01)
        mark("save" if control.should_save else "step")

    def on_epoch_end(self, args, state, control, **_):
        if control.should_save:
            mark("save")

    def on_save(self, args, state, control, **_):
        if control.should_training_stop:
            mark("step")
        self.has_saved = True

    def on_step_begin(self, *_, **__):
        """A save lasts until here, so that it includes whatever a launcher does after it."""
        if self.has_saved:
            mark("step")
        self.has_saved = False


def deepspeed_config(job):
    zero = {"stage": int(job.engine[-1]), "reduce_bucket_size": 1e6, "allgather_bucket_size": 1e6}
    if zero["stage"] == 3:
        zero["stage3_gather_16bit_weights_on_model_save"] = True
    return {
        "zero_optimization": zero | job.zero,
        "bf16": {"enabled": job.dtype != "float32"},
        "train_micro_batch_size_per_gpu": 1,
    }


def state_dict_type(job):
    return f"{job.engine.partition('-')[2].upper()}_STATE_DICT"


def fsdp_version(job):
    return 1 if job.engine.startswith("fsdp1") else 2


def load_model(job):
    mark("load")
    set_seed(0)
    if job.model:
        model = AutoModelForCausalLM.from_pretrained(job.model, dtype=job.dtype)
    else:
        sizes = {"hidden_size": 192, "intermediate_size": 384, "num_hidden_layers": 2}
        config = LlamaConfig(
            vocab_size=129, num_attention_heads=2, tie_word_embeddings=True, **sizes
        )
        model = AutoModelForCausalLM.from_config(config)
    if job.lora is not None:
        from peft import LoraConfig, get_peft_model

        lora = LoraConfig(r=4, target_modules=["q_proj"], modules_to_save=job.lora or None)
        model = get_peft_model(model, lora)
    return model


def training_arguments(job):
    if job.engine.startswith("deepspeed"):
        config = deepspeed_config(job)
        engine = {"deepspeed": job.deepspeed or config, "bf16": config["bf16"]["enabled"]}
    else:
        config = {"version": fsdp_version(job), "cpu_ram_efficient_loading": bool(job.model)}
        if fsdp_version(job) == 1:
            config["sync_module_states"] = False  # which needs a GPU
        engine = {"fsdp": True, "fsdp_config": config | {"state_dict_type": state_dict_type(job)}}
    settings = {"max_steps": job.steps, "save_steps": job.save_every, "logging_steps": 1}
    settings |= {"per_device_train_batch_size": 1, "learning_rate": 1e-3, "optim": "adamw_torch"}
    settings |= {"use_cpu": True, "report_to": [], "disable_tqdm": True}
    return TrainingArguments(str(job.output), **settings | engine | job.arguments)


def with_trainer(job):
    model = load_model(job) if job.late_arguments else None
    arguments = training_arguments(job)
    model = model or load_model(job)
    was_sharded = any(hasattr(weight, "ds_id") for weight in model.parameters())
    rows = common.rows(job.steps * dist.get_world_size())
    trainer = Trainer(model, arguments, train_dataset=rows, eval_dataset=rows, callbacks=[Marks()])
    mark("resume" if job.start else "setup")
    trainer.train(resume_from_checkpoint=job.start)
    mark("final")
    if trainer.is_fsdp_enabled:
        trainer.accelerator.state.fsdp_plugin.set_state_dict_type("FULL_STATE_DICT")
    trainer.save_model(str(job.output / "final"))
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    result = {"loss": losses[-1], "sharded_at_load": was_sharded, "device": arguments.device.type}
    return trainer.model_wrapped, result


def with_loop(job):
    if job.engine.startswith("deepspeed"):
        plugin = {"deepspeed_plugin": DeepSpeedPlugin(hf_ds_config=deepspeed_config(job))}
    else:
        settings = {"fsdp_version": fsdp_version(job), "state_dict_type": state_dict_type(job)}
        plugin = {"fsdp_plugin": FullyShardedDataParallelPlugin(**settings)}
    accelerator = Accelerator(**plugin)
    model = load_model(job)
    if job.engine.startswith("fsdp1"):  # its optimizer is made for the flattened weights
        model = accelerator.prepare(model)
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad])
    if job.engine.startswith("fsdp1"):
        optimizer = accelerator.prepare(optimizer)
    else:
        model, optimizer = accelerator.prepare(model, optimizer)
    start, done = os.environ.get("SAFELAUNCH_CHECKPOINT") or job.start, 0
    if start:
        accelerator.load_state(start)
        done = int(start.rpartition("-")[2])
    for step in range(done + 1, job.steps + 1):
        tokens = common.rows(1, seed=step * 100 + common.RANK)[0]["input_ids"][None]
        loss = model(input_ids=tokens, labels=tokens).loss
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        common.note_step(step)
        common.fault(f"step-{step}")
        if step % job.save_every == 0:
            accelerator.save_state(str(job.output / f"checkpoint-{step}"))
    weights = accelerator.get_state_dict(model)
    if accelerator.is_main_process:
        accelerator.unwrap_model(model).save_pretrained(job.output / "final", state_dict=weights)
    return model, {"loss": loss.item()}


def settings_in_force(engine):
    zero = engine._config.zero_config
    return json.loads(zero.model_dump_json()) | {"optimizer": type(engine.basic_optimizer).__name__}


def copies_overlapping():
    """All ranks hold their copies of the weights at once, as when copying takes seconds.

    A small model is copied so fast that one rank may drop its copy before the other has made one.
    """
    get_state_dict = Accelerator.get_state_dict

    def get_and_hold(*args, **kwargs):
        weights = get_state_dict(*args, **kwargs)
        mark(current_phase)  # waits for all ranks, and for the watcher to measure
        return weights

    return patch.object(Accelerator, "get_state_dict", get_and_hold)


def train(job):
    with ExitStack() as stand_ins:
        if job.full_device:
            stand_ins.enter_context(engine_stand_ins.full_device(job.full_device << 20))
        if job.copies_overlap:
            stand_ins.enter_context(copies_overlapping())
        model, result = with_loop(job) if job.loop else with_trainer(job)
    mark("end")
    if job.engine.startswith("deepspeed"):
        assert model.zero_optimization_stage() == int(job.engine[-1])
        result["zero"] = settings_in_force(model)
    else:
        assert isinstance(model, dist.fsdp.FSDPModule | dist.fsdp.FullyShardedDataParallel)
    # Writing over a file that is still mapped would be a SIGBUS.
    assert "/checkpoint-" not in Path("/proc/self/maps").read_text()
    if common.RANK == 0:
        (job.output / "result.json").write_text(json.dumps(result))
    dist.barrier()
    AcceleratorState._reset_state(reset_partial_state=True)


def main():
    parts = groupby(sys.argv[1:], key=lambda word: word == "+")
    jobs = [parser.parse_args(list(words)) for is_plus, words in parts if not is_plus]
    if all(job.arguments.get("use_cpu", True) for job in jobs):
        engine_stand_ins.start_on_cpu(jobs[0].engine)
    gc.freeze()
    gc.set_threshold(700)  # as in any script, now that the imports are over
    for job in jobs:
        train(job)
    process_group.leave()


if __name__ == "__main__":
    main()
