"""Writes model files with the real libraries, and prints the sizes that they themselves count."""

import json
import sys
from pathlib import Path

import torch
import transformers
from accelerate.commands.config.config_args import load_config_from_file
from deepspeed.runtime.zero.config import DeepSpeedZeroConfig
from peft import LoraConfig, get_peft_model

# Each with the library's default sizes, which are those of a published model.
ARCHITECTURES = "llama mistral mixtral qwen2_moe qwen3_moe deepseek_v3 gpt_oss gemma2 phi3 phi"
ARCHITECTURES += " gpt2 gpt_neox gptj opt falcon bloom bert t5 bart"

folder, configs = map(Path, sys.argv[1:])
counts = {}
for kind in ARCHITECTURES.split():
    config = transformers.AutoConfig.for_model(kind)
    config.save_pretrained(folder / kind)
    factory = transformers.AutoModelForCausalLM
    if config.is_encoder_decoder:
        factory = transformers.AutoModelForSeq2SeqLM
    with torch.device("meta"):
        counts[kind] = factory.from_config(config).num_parameters()

config = transformers.GPT2Config(n_embd=32, n_layer=2, n_head=2, vocab_size=100, n_positions=16)
model = transformers.GPT2LMHeadModel(config).half()
counts["saved"] = model.num_parameters()
model.save_pretrained(folder / "safetensors", max_shard_size="20KB")
for name, is_zip in (("zip", True), ("legacy", False)):
    (folder / name).mkdir()
    path = folder / name / "pytorch_model.bin"
    torch.save(model.state_dict(), path, _use_new_zipfile_serialization=is_zip)
lora = LoraConfig(r=4, target_modules="all-linear", modules_to_save=["lm_head"])
counts["trainable"] = get_peft_model(model, lora).get_nb_trainable_parameters()[0]

for path in configs.glob("accelerate/*.yaml"):
    counts[path.name] = load_config_from_file(str(path)).num_processes
for path in configs.glob("deepspeed/*.json"):
    zero = json.loads(path.read_text())["zero_optimization"]
    counts[path.name] = int(DeepSpeedZeroConfig(**zero).stage)
print(json.dumps(counts))
