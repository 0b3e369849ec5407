"""A transformer's matrices, worked out from config.json. Norms and biases are left out."""

import math
from collections.abc import Iterator

from safelaunch.job.model.weights import dtype_name, quantised_bits
from safelaunch.job.options import Options
from safelaunch.job.policy import Model, TensorGroup

_HIDDEN = ("hidden_size", "n_embd", "d_model", "n_embed", "dim")
_LAYERS = ("num_hidden_layers", "n_layer", "encoder_layers", "num_layers", "n_layers", "depth")
_HEADS = ("num_attention_heads", "n_head", "num_heads", "n_heads", "encoder_attention_heads")
_MLP = ("intermediate_size", "n_inner", "d_ff", "ffn_dim", "ffn_hidden_size", "encoder_ffn_dim")
_EXPERTS = ("num_local_experts", "n_routed_experts", "num_experts")
# A config omits `tie_word_embeddings` where it is true, except for these, which default to false.
_UNTIED = ("llama", "mistral", "mixtral", "qwen", "phi", "gpt_neox", "gptj", "codegen", "deepseek")
_LEARNED_POSITIONS = ("gpt2", "gpt_neo", "gpt_bigcode", "opt", "bert", "roberta", "distilbert")

_Matrix = tuple[str, int, int]  # name, outputs, inputs


def _attention(config: Options, hidden: int) -> list[_Matrix]:
    heads = config.count(*_HEADS, least=1) or 1
    if latent := config.count("kv_lora_rank"):  # DeepSeek's latent attention
        keys = ("qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim", "q_lora_rank")
        rotary, plain, value, query = (config.count(key) or 0 for key in keys)
        return [
            ("q_a_proj", query, hidden),
            ("q_proj", heads * (plain + rotary), query or hidden),
            ("kv_a_proj_with_mqa", latent + rotary, hidden),
            ("kv_b_proj", heads * (plain + value), latent),
            ("o_proj", hidden, heads * value),
        ]
    head = config.count("head_dim", "d_kv") or hidden // heads
    shared_heads = config.count("num_key_value_heads", "num_kv_heads", "n_head_kv") or heads
    if config.flag("multi_query") and not config.flag("new_decoder_architecture"):
        shared_heads = 1
    return [
        ("q_proj", heads * head, hidden),
        ("k_proj", shared_heads * head, hidden),
        ("v_proj", shared_heads * head, hidden),
        ("o_proj", hidden, heads * head),
    ]


def _mlp(config: Options, hidden: int, width: int) -> list[_Matrix]:
    activation = config.word("feed_forward_proj", "hidden_activation", "hidden_act") or ""
    gated = activation.startswith(("gated", "silu", "swi"))
    gated |= (config.word("model_type") or "").startswith(("llama", "mistral", "qwen", "gemma"))
    plain = [("up_proj", width, hidden), ("down_proj", hidden, width)]
    return [*plain, ("gate_proj", width, hidden)] if gated else plain


def _stack(config: Options) -> Iterator[tuple[str, list[_Matrix], int]]:
    hidden, layers = config.count(*_HIDDEN, least=1), config.count(*_LAYERS, least=1)
    if not hidden or not layers:
        return
    kind = config.word("model_type") or ""
    vocabulary = config.count("vocab_size") or 0
    yield "model.", [("embed_tokens", vocabulary, hidden)], 1
    tied = config.flag("tie_word_embeddings")
    if tied is False or (tied is None and kind.startswith(_UNTIED)):
        yield "", [("lm_head", vocabulary, hidden)], 1
    if kind.removeprefix("xlm-") in _LEARNED_POSITIONS:
        positions = config.count("max_position_embeddings", "n_positions") or 0
        yield "model.", [("embed_positions", positions, hidden)], 1

    decoders = 0
    if config.flag("is_encoder_decoder"):
        decoders = config.count("num_decoder_layers", "decoder_layers") or layers
    yield "model.layers.0.self_attn.", _attention(config, hidden), layers + 2 * decoders

    width = config.count(*_MLP, least=1) or 4 * hidden
    dense = layers + decoders
    if experts := config.count(*_EXPERTS):
        step = config.count("decoder_sparse_step", "interleave_moe_layer_step", least=1) or 1
        sparse = max(layers - (config.count("first_k_dense_replace") or 0), 0) // step
        dense -= sparse
        expert_width = config.count("moe_intermediate_size") or width
        shared_width = config.count("shared_expert_intermediate_size")
        shared_width = shared_width or expert_width * (config.count("n_shared_experts") or 0)
        yield "model.layers.0.mlp.", [("gate", experts, hidden)], sparse
        yield "model.layers.0.mlp.experts.0.", _mlp(config, hidden, expert_width), sparse * experts
        yield "model.layers.0.mlp.shared_experts.", _mlp(config, hidden, shared_width), sparse
    yield "model.layers.0.mlp.", _mlp(config, hidden, width), dense


def tensors_from_config(config: Options) -> tuple[TensorGroup, ...]:
    """Empty for a config that does not describe a transformer."""
    towers = {}
    for key in ("text_config", "llm_config", "vision_config", "audio_config"):
        if isinstance(section := config.raw(key), dict):
            towers[key.replace("config", "model.")] = Options([]).add(section, key)
    if not towers.keys() & {"text_model.", "llm_model."}:
        towers[""] = config
    return tuple(
        TensorGroup(f"{tower}{prefix}{name}.weight", tuple(shape), count, parameters)
        for tower, options in towers.items()
        for prefix, matrices, count in _stack(options)
        for name, *shape in matrices
        if (parameters := math.prod(shape) * count)
    )


def model_from_config(config: Options, source: str) -> Model:
    """With no parameters, if the config does not describe a transformer."""
    tensors = tensors_from_config(config)
    dtype = dtype_name(config.word("dtype", "torch_dtype", "text_config.dtype"))
    return Model(
        parameters=sum(group.parameters for group in tensors),
        source=source,
        exact=False,
        stored_dtype=dtype,
        config_dtype=dtype,
        stored_bits=quantised_bits(config),
        tensors=tensors,
    )
