"""How the model is loaded and trained, under the names that the common trainers use."""

import os
import re
from dataclasses import replace
from pathlib import Path

from safelaunch.job.model.weights import dtype_name
from safelaunch.job.options import Options
from safelaunch.job.policy import Engine, Evaluation, Loading, Lora, Training
from safelaunch.job.script import Script

_DTYPE = ("dtype", "torch_dtype", "model_dtype", "model_init_kwargs.dtype")
_LORA_SWITCH = ("use_peft", "use_lora", "use_peft_lora", "lora_enable", "lora")
_METHOD = ("finetuning_type", "adapter", "train_type", "peft_type")
_LORA_RANK = ("lora_r", "lora_rank")
_QUANTISED = ("quantization_config", "load_in_4bit", "load_in_8bit")
_WORKERS = ("dataloader_num_workers", "num_workers")
_DATA_PROCESSES = ("preprocessing_num_workers", "dataset_num_proc", "dataset_processes", "num_proc")
_SEQUENCE = ("max_seq_length", "max_length", "sequence_len", "cutoff_len", "block_size")
_RECOMPUTING = ("gradient_checkpointing", "activation_checkpointing")
_DYNAMO_BACKEND = ("dynamo_backend", "dynamo_config.dynamo_backend")
_FILLED_ROWS = ("packing", "sample_packing", "pad_to_max_length", "pad_to_sequence_len")
_TOKEN_HEAD = re.compile(r"LM|Language|ConditionalGeneration|Seq2Seq|ImageTextToText")
_TRL_TRAINER = re.compile(r"(SFT|DPO|GRPO|KTO|RLOO)Trainer")
_TRL_CUTS_OFF_AT = 1024  # tokens, by default
# Values for each parameter, by a part of the optimizer's name. The first match counts.
_MOMENTS = (("8bit", 0.5), ("4bit", 0.25), ("adafactor", 0), ("sgd", 0), ("lomo", 0), ("lion", 1))


def _is_llama_factory(options: Options) -> bool:
    return bool(
        options.raw("finetuning_type") or (options.raw("stage") and options.raw("template"))
    )


def _is_yaml_trainer(options: Options) -> bool:
    """axolotl or LLaMA-Factory, whose YAML says all that there is to know."""
    return _is_llama_factory(options) or options.is_from_yaml("base_model")


def _is_trl(options: Options) -> bool:
    return any(map(_TRL_TRAINER.fullmatch, options.words("trainer_class")))


def _precision(options: Options, launcher: Options) -> str | None:
    if options.word("bf16") in ("auto", "full") or options.flag("bf16", "pure_bf16", "bfloat16"):
        return "bfloat16"
    if options.flag("fp16"):
        return "float16"
    if _is_trl(options) and options.flag("bf16") is None:  # its default
        return "bfloat16"
    return dtype_name(options.word("mixed_precision") or launcher.word("mixed_precision"))


def _quantised_bits(options: Options) -> int | None:
    for bits in (4, 8):
        keys = (f"load_in_{bits}bit", f"use_{bits}bit_quantization", f"use_{bits}bit")
        if options.flag(*keys, f"quantization_config.load_in_{bits}bit"):
            return bits
    bits_stated = options.count("quantization_bit", "bits", "quantization_config.bits")
    if bits_stated and bits_stated <= 8:
        return bits_stated
    return 4 if options.word("adapter") == "qlora" else None


def read_loading(options: Options, launcher: Options, script: Script, engine: Engine) -> Loading:
    word = options.word(*_DTYPE)
    dtype = "auto" if word == "auto" else dtype_name(word)
    known = dtype is not None or word == "default"
    bits = _quantised_bits(options)
    device_map = options.raw("device_map")
    to_device: bool | None = bool(bits) or device_map not in (None, "cpu", {"": "cpu"})
    if _is_yaml_trainer(options):
        dtype, known = _precision(options, launcher) or dtype, True
        to_device = bool(bits) or not (engine.name == "fsdp" or engine.zero_stage == 3)
    elif not to_device and (options.is_computed("device_map", *_QUANTISED) or not script.loads):
        to_device = None
    if not known and word is None and not script.loads:
        if _is_trl(options):  # given a name, it loads in float32, whatever it computes in
            dtype = "float32"
        elif options.flag("bf16", "fp16"):
            dtype = _precision(options, launcher)  # as many scripts do
    compares = script.makes_reference or options.word("rl", "stage") in ("dpo", "kto")
    copies = max(script.loads, 2 if compares and not _lora(options, script) else 1)
    return Loading(dtype, known, bits, to_device, copies)


def _lora(options: Options, script: Script) -> Lora | None:
    method = options.word(*_METHOD)
    if method and not re.fullmatch(r"[a-z0-9_-]+", method):
        options.reject(*_METHOD, expected="a method such as lora or full")
    switch = options.flag(*_LORA_SWITCH)
    if method or _is_llama_factory(options):
        switch = (method or "lora").endswith(("lora", "dora"))
    elif switch is None:
        # A rank alone turns LoRA on, except in axolotl and TRL, and where it is only a default.
        is_inert = options.is_from_yaml(*_LORA_RANK) or options.is_default(*_LORA_RANK)
        switch = options.has(*_LORA_RANK) and not is_inert
    if not switch:
        return None
    targets = options.words("lora_target_modules", "lora_target", "target_modules")
    by_default = not targets and _is_llama_factory(options)
    if options.flag("lora_target_linear") or targets == ("all",) or by_default:
        targets = ("all-linear",)
    saved = options.words("lora_modules_to_save", "modules_to_save", "additional_target")
    rank = options.count(*_LORA_RANK)
    if rank == 0:
        return None
    return Lora(rank or 8, targets, saved, script.merges or bool(options.flag("merge_lora")))


def _data_file_bytes(options: Options, cwd: Path) -> int:
    names = options.words("train_file", "data_path", "data_files", "dataset_path")
    return sum(os.path.getsize(cwd / name) for name in names if os.path.isfile(cwd / name))


def _predicts_tokens(options: Options) -> bool:
    name = options.text("model_class") or ""
    return bool(_TOKEN_HEAD.search(name)) or "For" not in name


def _evaluation(options: Options, *, on_cpu: bool) -> Evaluation | None:
    strategy = options.word("eval_strategy", "evaluation_strategy")
    is_asked_for = strategy not in (None, "no") or options.flag("do_eval", "calls_evaluate")
    if not is_asked_for or options.flag("has_eval_dataset") is False:
        return None
    keeps_less = ("preprocess_logits_for_metrics", "predict_with_generate", "batch_eval_metrics")
    gathers = options.flag("compute_metrics") or options.is_computed("compute_metrics")
    gathers &= not any(options.flag(key) for key in (*keeps_less, "prediction_loss_only"))
    joins = options.flag("eval_do_concat_batches") is not False
    return Evaluation(
        batch_size=options.count("per_device_eval_batch_size", "eval_batch_size", least=1) or 8,
        rows=options.count("eval_rows", "max_eval_samples") or None,
        length=options.count("longest_eval_row"),
        gathers_logits=gathers and _predicts_tokens(options),
        joins_on_host=joins and (on_cpu or options.has("eval_accumulation_steps")),
    )


def _with_batches(training: Training, options: Options) -> Training:
    is_trl = _is_trl(options)
    seen = options.count("longest_row")
    stated = max(options.count(*_SEQUENCE, least=-1) or 0, 0) or _TRL_CUTS_OFF_AT * is_trl
    is_filled = options.has("block_size") or any(options.flag(key) for key in _FILLED_ROWS)
    cuts_off = is_trl or _is_yaml_trainer(options)
    recomputes = [options.flag(key) for key in _RECOMPUTING]
    return replace(
        training,
        sequence_length=seen or stated or None,
        length_is_known=bool(seen or (stated and is_filled)),
        rows_fall_short=cuts_off and not (seen or is_filled),
        recomputes=any(recomputes) or (is_trl and False not in recomputes),
        predicts_tokens=_predicts_tokens(options),
        uses_trl=is_trl,
        evaluation=_evaluation(options, on_cpu=training.on_cpu),
    )


def _compiles(options: Options, launcher: Options) -> bool:
    backend = options.word("torch_compile_backend") or launcher.word(*_DYNAMO_BACKEND)
    return backend == "inductor" or options.word("torch_compile") in ("yes", "true", "1")


def read_training(options: Options, launcher: Options, script: Script, cwd: Path) -> Training:
    optimizer = options.word("optim", "optimizer")
    moments = next((count for part, count in _MOMENTS if part in (optimizer or "")), 2)
    if _is_yaml_trainer(options):
        may_freeze = options.word(*_METHOD) not in (None, "full", "lora", "qlora")
        may_freeze |= bool(options.raw("unfrozen_parameters"))
    else:
        lora_is_off = options.flag(*_LORA_SWITCH) is False and not options.is_computed("use_peft")
        may_freeze = script.may_freeze or (script.mentions_lora and not lora_is_off)
    uses_trainer = script.uses_trainer or _is_yaml_trainer(options)
    uses_trainer |= bool(options.raw("save_strategy", "save_steps")) and not script.loads
    batches = options.count("gradient_accumulation_steps") or launcher.count(
        "gradient_accumulation_steps"
    )
    on_cpu = (
        options.flag("use_cpu", "no_cuda", "cpu")
        or launcher.flag("cpu")
        or launcher.flag("use_cpu")
    )
    training = Training(
        on_cpu=bool(on_cpu) or launcher.word("distributed_type") == "multi_cpu",
        mixed_precision=_precision(options, launcher),
        lora=_lora(options, script),
        may_freeze=may_freeze,
        optimizer_moments=moments
        if optimizer or (uses_trainer and not script.makes_optimizer)
        else None,
        uses_trainer=uses_trainer,
        compiles=_compiles(options, launcher),
        saves=options.word("save_strategy") != "no",
        saves_optimizer=not options.flag("save_only_model"),
        kept_checkpoints=options.count("save_total_limit"),
        resumes=options.word("resume_from_checkpoint") not in (None, "no", "false", "none"),
        batch_size=options.count("per_device_train_batch_size", "micro_batch_size", least=1) or 8,
        accumulates=batches > 1 if batches else False if uses_trainer else None,
        loader_workers=options.count(*_WORKERS) or 0,
        may_have_workers=not script.was_read or options.is_computed(*_WORKERS, "**"),
        prefetch=options.count("dataloader_prefetch_factor", "prefetch_factor") or 2,
        data_processes=options.count(*_DATA_PROCESSES) or 0,
        data_file_bytes=_data_file_bytes(options, cwd),
    )
    return _with_batches(training, options)
