"""Tells the supervisor which model the script really trains, and with which settings."""

import json
import math
import re
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from safelaunch.agent.features import (
    Feature,
    best_effort,
)
from safelaunch.agent.link import link
from safelaunch.protocol.facts import AboutToTrain, LatePlan

_TRAINER_SETTINGS = (
    "activation_checkpointing",
    "batch_eval_metrics",
    "bf16",
    "dataloader_num_workers",
    "dataloader_prefetch_factor",
    "do_eval",
    "eval_do_concat_batches",
    "fp16",
    "gradient_accumulation_steps",
    "gradient_checkpointing",
    "max_length",
    "optim",
    "per_device_eval_batch_size",
    "per_device_train_batch_size",
    "predict_with_generate",
    "prediction_loss_only",
    "save_only_model",
    "save_strategy",
    "save_total_limit",
    "torch_compile",
)
_SAMPLED_ROWS = 256
_INDEX = re.compile(r"\.\d+(?=\.)")

# The Trainer goes on to call its accelerator's `prepare`, which knows less.
_reported_accelerators: "weakref.WeakSet[Any]" = weakref.WeakSet()


def _shape(parameter: Any) -> tuple[int, ...]:
    """As the layer has it, whether ZeRO-3 has sharded it or bitsandbytes has packed it."""
    packed = getattr(getattr(parameter, "quant_state", None), "shape", None)
    return tuple(getattr(parameter, "ds_shape", None) or packed or parameter.shape)


def _engine_settings(accelerator: Any) -> dict[str, Any]:
    state = accelerator.state
    settings = {
        "use_cpu": accelerator.device.type == "cpu",
        "mixed_precision": state.mixed_precision,
    }
    if deepspeed := getattr(state, "deepspeed_plugin", None):
        settings["deepspeed"] = deepspeed.deepspeed_config
    elif fsdp := getattr(state, "fsdp_plugin", None):
        offload = fsdp.cpu_offload
        settings["fsdp"] = True
        settings["fsdp_config"] = {
            "version": getattr(fsdp, "fsdp_version", 1),
            "offload_params": getattr(offload, "offload_params", "CPU" in type(offload).__name__),
            "state_dict_type": getattr(fsdp.state_dict_type, "name", None),
        }
    return settings


def _is_arrow(dataset: Any) -> bool:
    return type(dataset).__module__ == "datasets.arrow_dataset"


def _row_count(dataset: Any) -> int | None:
    return len(dataset) if _is_arrow(dataset) or type(dataset) in (list, tuple) else None


def longest_row(dataset: Any) -> int | None:
    """In tokens, of a sample. A class of the user's is left alone: reading it may change it."""
    if not (count := _row_count(dataset)):
        return None
    places = range(0, count, math.ceil(count / _SAMPLED_ROWS))
    if not _is_arrow(dataset):
        rows = (dataset[at] for at in places if type(dataset[at]) is dict)
        return max((_length(row.get("input_ids")) for row in rows), default=0) or None
    if "input_ids" not in dataset.column_names or dataset.format["type"] == "custom":
        return None
    column, selected = dataset.data.column("input_ids"), getattr(dataset, "_indices", None)
    stored = places if selected is None else [selected.column(0)[at].as_py() for at in places]
    return max(len(getattr(column[at], "values", None) or ()) for at in stored) or None


def _length(tokens: Any) -> int:
    if type(tokens).__module__ in ("torch", "numpy"):
        return int(tokens.shape[-1]) if tokens.shape else 0
    return len(tokens) if type(tokens) is list else 0


def _trainer_settings(trainer: Any) -> dict[str, Any]:
    arguments, model = trainer.args, trainer.model
    settings = {name: getattr(arguments, name, None) for name in _TRAINER_SETTINGS}
    strategy = getattr(arguments, "eval_strategy", None)
    settings["eval_strategy"] = strategy or getattr(arguments, "evaluation_strategy", None)
    evaluated = trainer.eval_dataset
    sets = list(evaluated.values()) if isinstance(evaluated, dict) else [evaluated]
    largest = max(sets, key=lambda each: _row_count(each) or 0, default=None)
    inner = model.get_base_model() if hasattr(model, "get_base_model") else model
    return settings | {
        "trainer_class": [each.__name__ for each in type(trainer).__mro__],
        "model_class": type(inner).__name__,
        "compute_metrics": trainer.compute_metrics is not None,
        "preprocess_logits_for_metrics": trainer.preprocess_logits_for_metrics is not None,
        "longest_row": longest_row(trainer.train_dataset),
        "has_eval_dataset": largest is not None,
        "eval_rows": _row_count(largest),
        "longest_eval_row": longest_row(largest),
    }


def _describe(
    models: Sequence[Any], accelerator: Any, settings: dict[str, Any]
) -> AboutToTrain | None:
    groups: dict[tuple[str, tuple[int, ...]], list[Any]] = {}
    by_dtype: Counter[str] = Counter()
    devices: set[str] = set()
    trainable = 0
    for model in models:
        for name, parameter in model.named_parameters():
            if "Uninitialized" in type(parameter).__name__:  # a lazy module has no shape yet
                continue
            shape = _shape(parameter)
            group = groups.setdefault((_INDEX.sub("", name), shape), [name, list(shape), 0, 0])
            devices.add(parameter.device.type)
            group[2] += 1
            group[3] += math.prod(shape)
            trainable += math.prod(shape) * parameter.requires_grad
            by_dtype[str(parameter.dtype)] += math.prod(shape) * parameter.is_floating_point()
    if not groups:
        return None
    settings = {
        **_engine_settings(accelerator),
        **settings,
        "dtype": by_dtype.most_common(1)[0][0],
        "device_map": "gpu" if devices - {"cpu", "meta"} else "cpu",
        "use_peft": hasattr(models[0], "peft_config"),
        "load_in_4bit": getattr(models[0], "is_loaded_in_4bit", False),
        "load_in_8bit": getattr(models[0], "is_loaded_in_8bit", False),
    }
    name = getattr(models[0], "name_or_path", "") or type(models[0]).__name__
    settings = json.loads(json.dumps(settings, default=str))
    return AboutToTrain(str(name), list(groups.values()), trainable, settings)


def describe_trainer(trainer: Any, *, resumes: bool) -> AboutToTrain | None:
    settings = _trainer_settings(trainer) | {"resume_from_checkpoint": resumes}
    return _describe([trainer.model], trainer.accelerator, settings)


def _report(facts: AboutToTrain | None, accelerator: Any) -> None:
    _reported_accelerators.add(accelerator)
    if facts is None:
        return
    link.claim_rank()
    plan = link.ask(facts, LatePlan)
    for remedy, value in plan.adjustments.items() if plan else ():
        link.adjustments[remedy] = min(value, link.adjustments.get(remedy, value))


def train(original: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    with best_effort(Feature.LATE_PLAN):
        resumes = args[0] if args else kwargs.get("resume_from_checkpoint")
        if trainer.model is not None:
            _report(describe_trainer(trainer, resumes=bool(resumes)), trainer.accelerator)
    return original(trainer, *args, **kwargs)


def prepare(original: Callable[..., Any], accelerator: Any, *args: Any, **kwargs: Any) -> Any:
    with best_effort(Feature.LATE_PLAN):
        models = [item for item in args if hasattr(item, "named_parameters")]
        optimizers = [item for item in args if hasattr(item, "param_groups")]
        # Without an optimizer, the model may be prepared only to be evaluated.
        if models and optimizers and accelerator not in _reported_accelerators:
            loader = next((item for item in args if hasattr(item, "num_workers")), None)
            settings = {
                "optim": type(optimizers[0]).__name__,
                "dataloader_num_workers": getattr(loader, "num_workers", None),
                "dataloader_prefetch_factor": getattr(loader, "prefetch_factor", None),
                "per_device_train_batch_size": getattr(loader, "batch_size", None),
            }
            _report(_describe(models, accelerator, settings), accelerator)
    return original(accelerator, *args, **kwargs)
