"""Models of any size that take no disk: real safetensors headers over sparse files."""

import json
import math
from pathlib import Path

# Hidden size, MLP size, layers, vocabulary, and the width of keys and values.
LLAMA_1B5 = (2048, 5504, 27, 32000, 2048)
LLAMA_2_7B = (4096, 11008, 32, 32000, 4096)
LLAMA_3_8B = (4096, 14336, 32, 128256, 1024)
LLAMA_2_70B = (8192, 28672, 80, 32000, 1024)
LLAMA_3_405B = (16384, 53248, 126, 128256, 1024)

_WIDTHS = {"F32": 4, "I32": 4, "F16": 2, "BF16": 2, "U8": 1, "F8_E4M3": 1}
_DTYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}


def write_safetensors(path: Path, tensors: dict[str, tuple[str, list[int]]]) -> None:
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name, (dtype, shape) in tensors.items():
        end = offset + math.prod(shape) * _WIDTHS[dtype]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [offset, end]}
        offset = end
    text = json.dumps(header).encode()
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + offset)


def llama_shapes(size: tuple[int, ...]) -> dict[str, list[int]]:
    hidden, mlp, layers, vocabulary, key_width = size
    layer = {
        "self_attn.q_proj": [hidden, hidden],
        "self_attn.k_proj": [key_width, hidden],
        "self_attn.v_proj": [key_width, hidden],
        "self_attn.o_proj": [hidden, hidden],
        "mlp.gate_proj": [mlp, hidden],
        "mlp.up_proj": [mlp, hidden],
        "mlp.down_proj": [hidden, mlp],
        "input_layernorm": [hidden],
        "post_attention_layernorm": [hidden],
    }
    return {
        "model.embed_tokens.weight": [vocabulary, hidden],
        **{f"model.layers.{n}.{k}.weight": v for n in range(layers) for k, v in layer.items()},
        "model.norm.weight": [hidden],
        "lm_head.weight": [vocabulary, hidden],
    }


def llama_config(size: tuple[int, ...], dtype: str = "BF16") -> dict[str, object]:
    hidden, mlp, layers, vocabulary, key_width = size
    return {
        "model_type": "llama",
        "hidden_act": "silu",
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": hidden // 64,
        "num_key_value_heads": key_width // 64,
        "vocab_size": vocabulary,
        "tie_word_embeddings": False,
        "torch_dtype": _DTYPES[dtype],
    }


def write_llama(folder: Path, size: tuple[int, ...], dtype: str = "BF16", shards: int = 1) -> Path:
    tensors = [(name, (dtype, shape)) for name, shape in llama_shapes(size).items()]
    weight_map = {}
    for shard in range(shards):
        name = f"model-{shard + 1:05}-of-{shards:05}" if shards > 1 else "model"
        write_safetensors(folder / f"{name}.safetensors", dict(tensors[shard::shards]))
        weight_map |= {tensor: f"{name}.safetensors" for tensor, _ in tensors[shard::shards]}
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    (folder / "config.json").write_text(json.dumps(llama_config(size, dtype)))
    return folder
