"""Load models in many ways, and record all that a script could tell about each.

Beside that it records the share of the weights that lies in unwritten pages of a file, as the
kernel reports it. With --prepare it writes the local checkpoints instead.
"""

import argparse
import bisect
import copy
import hashlib
import json
import os
import shutil
from pathlib import Path

import process_group
import torch
import transformers
from safetensors.torch import load_file, save
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    AutoModelForSequenceClassification,
)

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("models", type=Path)
parser.add_argument("output", type=Path)
parser.add_argument("--prepare", action="store_true")
arguments = parser.parse_args()
rank = int(os.environ.get("RANK", "0"))
own_folder = arguments.output / f"rank{rank}"


def prepare():
    sizes = {"hidden_size": 256, "intermediate_size": 512, "vocab_size": 512}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 4}
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**sizes, tie_word_embeddings=True)
    llama = transformers.LlamaForCausalLM(config).bfloat16()
    llama.save_pretrained(arguments.models / "single")
    llama.save_pretrained(arguments.models / "sharded", max_shard_size="1MB")
    mixtral = transformers.MixtralForCausalLM(transformers.MixtralConfig(**sizes))
    mixtral.bfloat16().save_pretrained(arguments.models / "experts")
    weights = llama.state_dict()
    for name in ("bin", "old_bin", "sharded_bin"):
        config.save_pretrained(arguments.models / name)
    torch.save(weights, arguments.models / "bin/pytorch_model.bin")
    old_bin = arguments.models / "old_bin/pytorch_model.bin"
    torch.save(weights, old_bin, _use_new_zipfile_serialization=False)
    weight_map = {name: f"part{'layers' in name:d}.bin" for name in weights}
    for file_name in set(weight_map.values()):
        part = {name: weights[name] for name in weights if weight_map[name] == file_name}
        torch.save(part, arguments.models / "sharded_bin" / file_name)
    index = json.dumps({"metadata": {}, "weight_map": weight_map})
    (arguments.models / "sharded_bin/pytorch_model.bin.index.json").write_text(index)


def digest(tensor):
    flat = tensor.detach().contiguous().view(-1)
    return hashlib.sha256(flat.view(torch.uint8).numpy()).hexdigest()


def shared_share(model):
    starts, is_clean_file = [], []
    for line in Path("/proc/self/smaps").read_text().splitlines():
        fields = line.split()
        if not fields[0].endswith(":"):
            starts.append(int(fields[0].split("-")[0], 16))
            is_clean_file.append(fields[4] != "0")
        elif fields[0] == "Anonymous:" and fields[1] != "0":
            is_clean_file[-1] = False
    weights = list(model.parameters())
    shared = [w for w in weights if is_clean_file[bisect.bisect(starts, w.data_ptr()) - 1]]
    return sum(each.nbytes for each in shared) / sum(each.nbytes for each in weights)


def describe(model):
    first_name_at = {}
    tensors = {
        name: [
            digest(tensor),
            str((type(tensor), tensor.dtype, tensor.device, tensor.shape, tensor.stride())),
            tensor.requires_grad,
            first_name_at.setdefault(tensor.untyped_storage().data_ptr(), name),
        ]
        for name, tensor in model.state_dict(keep_vars=True).items()
    }
    seen = {
        "tensors": tensors,
        "random_state": digest(torch.get_rng_state()),
        "name_or_path": model.name_or_path,
        "config": model.config.to_json_string(use_diff=False),
    }
    (saved := own_folder / "saved").mkdir(parents=True)
    model.save_pretrained(saved)  # transformers 5 writes on rank 0 only
    seen["saved"] = {
        file.name: hashlib.sha256(file.read_bytes()).hexdigest() for file in saved.iterdir()
    }
    shutil.rmtree(saved)
    return {"seen": seen, "shared_share": shared_share(model)}


def local(name, dtype=torch.float32, **options):
    folder = str(arguments.models / name)
    return AutoModelForCausalLM.from_pretrained(folder, torch_dtype=dtype, **options)


def scribble(model):
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(1)
    return model


def beside_a_written_twin():
    first, second = local("single"), local("single")
    scribble(first)
    return second


def after_another_rank_wrote():
    model = local("single")
    other = scribble(local("single")) if rank == 1 else None
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
    del other
    return model


def written_in_one_place_then_cast():
    model = local("single")
    model.model.layers[0].mlp.up_proj.weight.data[300, 7] = 42  # .data bumps no version counter
    return model.half()


def deep_copy():
    model = local("single")
    twin = copy.deepcopy(model)
    scribble(model)
    return twin


def resumed():
    model = local("single")
    weights = {name: weight + 0 for name, weight in model.state_dict().items()}
    weights["model.layers.0.self_attn.q_proj.weight"] += 1
    model.load_state_dict(weights)
    return model


def checkpoint_replaced():
    folder = own_folder / "replaced"
    shutil.copytree(arguments.models / "single", folder, dirs_exist_ok=True)
    load = AutoModelForCausalLM.from_pretrained
    before = load(str(folder), torch_dtype=torch.float32)
    stored = load_file(arguments.models / "single/model.safetensors")
    newer = save({name: weight + 1 for name, weight in stored.items()}, {"format": "pt"})
    (folder / "model.safetensors").write_bytes(newer)  # the same inode and size
    after = load(str(folder), torch_dtype=torch.float32)
    assert torch.equal(
        before.model.embed_tokens.weight, stored["model.embed_tokens.weight"].float()
    )
    after.name_or_path = after.config.name_or_path = "replaced"
    return after


def broadcast_of_a_written_weight():
    """DDP must still even out what differs. Alone, this process plays rank 0."""
    model = local("single").requires_grad_(False)
    model.model.norm.requires_grad_(True)
    attention = model.model.layers[0].self_attn
    (attention.q_proj if rank == 0 else attention.k_proj).weight[100, 3] = 42
    if torch.distributed.is_initialized():
        torch.nn.parallel.DistributedDataParallel(model)
    return model


LOCAL_CASES = {
    "safetensors": lambda: local("single"),
    "sharded_safetensors": lambda: local("sharded"),
    "bin": lambda: local("bin"),
    "sharded_bin": lambda: local("sharded_bin"),
    "old_format_bin": lambda: local("old_bin"),
    "old_format_bin_uncast": lambda: local("old_bin", torch.bfloat16, low_cpu_mem_usage=True),
    "low_cpu_mem_usage": lambda: local("sharded", low_cpu_mem_usage=True),
    "device_map_cpu": lambda: local("single", device_map="cpu"),
    "fused_experts": lambda: local("experts"),
    "fused_experts_uncast": lambda: local("experts", torch.bfloat16),
    "moved_to_cpu0": lambda: local("single", torch.bfloat16).to("cpu:0"),
    "cast_after_load": lambda: local("single", torch.bfloat16).float(),
    "second_model": beside_a_written_twin,
    "deep_copy": deep_copy,
    "after_another_rank_wrote": after_another_rank_wrote,
    "written_then_cast": written_in_one_place_then_cast,
    "resumed": resumed,
    "checkpoint_replaced": checkpoint_replaced,
    "broadcast": broadcast_of_a_written_weight,
}
HUB_CASES = {
    "distilgpt2": lambda: AutoModelForCausalLM.from_pretrained(
        "distilbert/distilgpt2", torch_dtype=torch.bfloat16
    ),
    "t5_fp16": lambda: AutoModelForSeq2SeqLM.from_pretrained(
        "google-t5/t5-small", torch_dtype=torch.float16
    ),
    "distilbert_new_head": lambda: AutoModelForSequenceClassification.from_pretrained(
        "distilbert/distilbert-base-uncased", num_labels=3
    ).to("cpu:0"),
}


def record():
    if "RANK" in os.environ:
        torch.distributed.init_process_group("gloo")
    results = {}
    for name, load in (LOCAL_CASES | HUB_CASES).items():
        torch.manual_seed(0)
        results[name] = describe(load())
    (arguments.output / f"rank{rank}.json").write_text(json.dumps(results))
    process_group.leave()


transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
if arguments.prepare:
    prepare()
else:
    record()
