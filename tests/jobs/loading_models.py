"""Write a Llama with random bf16 weights, a layer at a time, so that it never has to fit in RAM."""

import argparse
import json
from pathlib import Path

import torch
from safetensors.torch import save_file

# Hidden size, feed-forward size, layers and vocabulary.
SHAPES = {
    "1M": (128, 384, 2, 1024),
    "10M": (512, 1408, 3, 1024),
    "50M": (512, 1408, 16, 1024),
    "60M": (768, 2048, 7, 8000),
    "250M": (1024, 2816, 16, 21504),
    "2.5B": (2560, 6912, 30, 25600),
}


def shards(hidden, inner, layers, vocabulary):
    yield {
        "model.embed_tokens.weight": (vocabulary, hidden),
        "model.norm.weight": (hidden,),
        "lm_head.weight": (vocabulary, hidden),
    }
    for layer in range(layers):
        shapes = {f"self_attn.{letter}_proj": (hidden, hidden) for letter in "qkvo"}
        shapes |= {"mlp.gate_proj": (inner, hidden), "mlp.up_proj": (inner, hidden)}
        shapes |= {"mlp.down_proj": (hidden, inner)}
        shapes |= {"input_layernorm": (hidden,), "post_attention_layernorm": (hidden,)}
        yield {f"model.layers.{layer}.{name}.weight": shape for name, shape in shapes.items()}


def random_weight(shape):
    weight = torch.ones(shape) if len(shape) == 1 else torch.empty(shape).uniform_(-0.03, 0.03)
    return weight.bfloat16()


def write_llama(folder, size):
    hidden, inner, layers, vocabulary = SHAPES[size]
    folder.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    weight_map, total_bytes = {}, 0
    for number, shapes in enumerate(shards(*SHAPES[size]), 1):
        file_name = f"model-{number:05}-of-{layers + 1:05}.safetensors"
        weights = {name: random_weight(shape) for name, shape in shapes.items()}
        save_file(weights, folder / file_name, {"format": "pt"})
        weight_map |= dict.fromkeys(weights, file_name)
        total_bytes += sum(weight.nbytes for weight in weights.values())
    index = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": hidden // 64,
        "vocab_size": vocabulary,
        "tie_word_embeddings": False,
        "torch_dtype": "bfloat16",
    }
    (folder / "config.json").write_text(json.dumps(config))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("size", choices=SHAPES)
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    write_llama(arguments.folder, arguments.size)
