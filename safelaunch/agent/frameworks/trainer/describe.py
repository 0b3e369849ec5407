"""What a `train()` call is about to do, in terms that can be compared between attempts."""

import dataclasses
import enum
import os
import re
from collections.abc import Mapping
from typing import Any

from safelaunch.agent import tuning
from safelaunch.agent.data.samples import is_stream
from safelaunch.agent.frameworks.trainer.resume import can_replay_epoch_end
from safelaunch.protocol.debug import log_swallowed, suppress
from safelaunch.protocol.training import Fact, Trait, digest

# Arguments that cannot change the weights. Any other counts, a subclass's included.
_HARMLESS = re.compile(
    r"_.*|.*_(dir|url|host|port|timeout|key|secret|password|num_proc)"
    r"|(?!.*(model|template)).*_path"
    r"|(log|logging|hub|push_to_hub|report|trackio|wandb|mlflow|ddp|include|save|do)(_.*)?"
    r"|run_name|project|disable_tqdm|debug|local_rank|resume_from_checkpoint|skip_memory_metrics"
    r"|deepspeed|fsdp_config|use_cache|torch_empty_cache_steps|eval_accumulation_steps"
    r"|(gradient|activation)_checkpointing.*|activation_offloading|enable_jit_checkpoint"
    r"|restore_callback_states_from_checkpoint"
    r"|dataloader_(num_workers|prefetch_factor|pin_memory|multiprocessing_context)"
)
_SECRET = re.compile(r"token$|secret|password|api_?key", re.IGNORECASE)
_HOLDS_SECRET = re.compile(r"://|[?&]\w+=|\bhf_\w{8}|\bsk-\w")  # a URL can carry a password
_MOST_VALUE_CHARACTERS = 60
_ADAPTER_SETTINGS = ("r", "lora_alpha", "lora_dropout", "use_rslora", "use_dora")
_DEEPSPEED_SECTIONS = ("optimizer", "scheduler", "gradient_clipping", "bf16", "fp16")


def _stable_text(value: Any) -> str:
    """Like repr, but the same in every process."""
    if isinstance(value, enum.Enum):
        return str(value.value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        items = ((str(key), item) for key, item in value.items() if not _SECRET.search(str(key)))
        return "{" + ", ".join(sorted(f"{key}: {_stable_text(item)}" for key, item in items)) + "}"
    if isinstance(value, list | tuple | set | frozenset):
        texts = list(map(_stable_text, value))
        return "[" + ", ".join(texts if isinstance(value, list | tuple) else sorted(texts)) + "]"
    is_plain = value is None or isinstance(value, str | int | float)
    return str(value) if is_plain or type(value).__name__ == "dtype" else type(value).__name__


def _short_text(value: Any) -> str:
    text = _stable_text(value)
    is_shown = len(text) <= _MOST_VALUE_CHARACTERS and not _HOLDS_SECRET.search(text)
    return text if is_shown else digest(text)


def _model_facts(model: Any) -> dict[str, Any]:
    trained = [
        (tuple(getattr(weight, "ds_shape", weight.shape)), weight.dtype)
        for weight in model.parameters()
        if weight.requires_grad
    ]
    facts: dict[str, Any] = {Fact.TRAINABLE_WEIGHTS: trained}
    source = os.path.basename(str(getattr(model, "name_or_path", "")).rstrip("/"))
    # A script may load its own last checkpoint, or a copy in a temporary folder.
    if source and not re.search(r"checkpoint|^tmp|\d{6}", source):
        facts[Fact.BASE_MODEL] = source
    for name, value in getattr(getattr(model, "config", None), "__dict__", {}).items():
        if "drop" in name:
            facts[f"the model's {name}"] = value
    for adapter, config in getattr(model, "peft_config", {}).items():
        for name in _ADAPTER_SETTINGS:
            facts[f"adapter {adapter}'s {name}"] = getattr(config, name, None)
    return facts


def _deepspeed_config(trainer: Any) -> Mapping[str, Any]:
    if not trainer.is_deepspeed_enabled:
        return {}
    return dict(trainer.accelerator.state.deepspeed_plugin.deepspeed_config)


def describe(trainer: Any) -> tuple[dict[str, str], list[str]]:
    """The settings that decide the weights, and the job's traits."""
    arguments = trainer.args
    names = (field.name for field in dataclasses.fields(arguments))
    facts = {
        name: getattr(arguments, name, None) for name in names if not _HARMLESS.fullmatch(name)
    }
    facts |= tuning.batch_as_written(arguments)
    for name, value in facts.items():
        if _SECRET.search(name):
            facts[name] = digest(_stable_text(value))
        elif name.endswith("_path"):  # a job may copy its inputs to a new scratch folder
            facts[name] = os.path.basename(str(value).rstrip("/"))
    if trainer.optimizer is not None and not hasattr(trainer.optimizer, "optimizer"):
        defaults = getattr(trainer.optimizer, "defaults", {})  # of one that the script passed in
        facts |= {f"the optimizer's {name}": value for name, value in defaults.items()}
    strategy = facts.get("eval_strategy") or facts.get("evaluation_strategy")
    if _stable_text(strategy) != "steps":  # otherwise it only mirrors logging_steps
        facts.pop("eval_steps", None)
    facts[Fact.WORLD_SIZE] = arguments.world_size
    facts[Fact.ENGINE] = trainer.accelerator.distributed_type
    facts |= _model_facts(trainer.model)
    deepspeed = _deepspeed_config(trainer)
    zero = deepspeed.get("zero_optimization", {})
    if deepspeed:
        facts[Fact.ZERO_STAGE] = zero.get("stage", 0)
        facts |= {f"DeepSpeed's {name}": deepspeed.get(name) for name in _DEEPSPEED_SECTIONS}

    if is_streaming := is_stream(trainer.train_dataset):
        facts["dataloader_num_workers"] = arguments.dataloader_num_workers
    description = {name: _short_text(value) for name, value in facts.items()}
    with suppress(TypeError):
        description[Fact.EVAL_LENGTH] = str(len(trainer.eval_dataset))

    fsdp = getattr(trainer.accelerator.state, "fsdp_plugin", None)
    traits = {
        Trait.STREAMING: is_streaming,
        Trait.NO_EPOCH_END_REPLAY: not can_replay_epoch_end(trainer),
        Trait.PERSISTENT_WORKERS: getattr(arguments, "dataloader_persistent_workers", False),
        Trait.UNORDERED_LOADER: not getattr(arguments, "dataloader_in_order", True),
        Trait.NO_DATA_SKIP: arguments.ignore_data_skip,
        Trait.SYNCED_REFERENCE: getattr(arguments, "sync_ref_model", False),
        Trait.CPU_ADAM: (zero.get("offload_optimizer") or {}).get("device", "none") != "none",
        Trait.FSDP1: trainer.is_fsdp_enabled and getattr(fsdp, "fsdp_version", 1) == 1,
    }
    return description, [trait for trait, holds in traits.items() if holds]


def why_not_resumable(arguments: Any) -> str | None:
    if _stable_text(arguments.save_strategy) == "no":
        return "save_strategy is no"
    if getattr(arguments, "save_only_model", False):
        return "save_only_model leaves out the optimizer's state"
    return None


def doubt_inside_an_epoch(arguments: Any, has_census: bool) -> str | None:
    """Why a checkpoint from there would resume less exactly than the script's own."""
    if _stable_text(arguments.save_strategy) == "steps":
        return None
    if arguments.ignore_data_skip or not has_census:
        return "the script saves at an epoch's end, and its data cannot go on from inside one"
    return None


def is_mid_epoch(state: Any) -> bool:
    return bool(state.epoch) and abs(state.epoch - round(state.epoch)) > 1e-9


def is_mid_generation(trainer: Any) -> bool:
    """GRPO and RLOO generate for several steps at once, and save none of it."""
    arguments = trainer.args
    generation = getattr(arguments, "steps_per_generation", None) or 1
    generation *= getattr(arguments, "num_iterations", None) or 1
    batches = trainer.state.global_step * arguments.gradient_accumulation_steps
    return bool(getattr(trainer, "_step", batches) % generation)


def would_resume_differently(trainer: Any) -> bool:
    control = trainer.control
    ends_epoch_early = control.should_epoch_stop and not control.should_training_stop
    return bool(ends_epoch_early or is_mid_generation(trainer))


def _has_lost_patience(callback: Any) -> bool:
    patience = getattr(callback, "early_stopping_patience", None)
    return (
        patience is not None and getattr(callback, "early_stopping_patience_counter", 0) >= patience
    )


def traits_of_this_step(trainer: Any, is_inside_epoch: bool) -> list[str]:
    """What makes a checkpoint taken now inexact."""
    import transformers

    arguments = trainer.args
    accumulation = arguments.gradient_accumulation_steps
    try:
        leftover_batches = len(trainer.callback_handler.train_dataloader) % accumulation
    except TypeError:
        log_swallowed()
        leftover_batches = (accumulation - 1) * (
            trainer.state.epoch > 1
        )  # a stream may have had some
    # Before 4.53 the Trainer miscounts an epoch that ends inside an accumulation.
    version = tuple(map(int, re.findall(r"\d+", transformers.__version__)[:2]))
    traits = {
        Trait.MID_EPOCH: is_inside_epoch,
        Trait.SHORT_OF_END: trainer.state.global_step < trainer.state.max_steps
        and not any(map(_has_lost_patience, trainer.callback_handler.callbacks)),
        Trait.MID_GENERATION: is_mid_generation(trainer),
        Trait.OWN_LOADER: type(trainer)._load_from_checkpoint
        is not transformers.Trainer._load_from_checkpoint,
        Trait.SPANS_EPOCHS: leftover_batches and version < (4, 53),
    }
    return [trait for trait, holds in traits.items() if holds]
