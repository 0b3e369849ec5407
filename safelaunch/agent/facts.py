"""Tells the supervisor which model the script really trains, and with which settings."""

import json
import math
import re
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from safelaunch.agent.hooks import on_import, stepping_aside, wrap
from safelaunch.agent.link import link
from safelaunch.protocol.facts import AboutToTrain, LatePlan

_FEATURE = "a plan for the real model"
_TRAINER_SETTINGS = (
    "bf16",
    "dataloader_num_workers",
    "dataloader_prefetch_factor",
    "fp16",
    "gradient_accumulation_steps",
    "max_length",
    "optim",
    "per_device_train_batch_size",
    "save_only_model",
    "save_strategy",
    "save_total_limit",
)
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


def _report(models: Sequence[Any], accelerator: Any, settings: dict[str, Any]) -> None:
    _reported_accelerators.add(accelerator)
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
        return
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
    link.claim_rank()
    plan = link.ask(AboutToTrain(str(name), list(groups.values()), trainable, settings), LatePlan)
    for remedy, value in plan.adjustments.items() if plan else ():
        link.adjustments[remedy] = min(value, link.adjustments.get(remedy, value))


def _train(original: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    with stepping_aside(_FEATURE):
        settings = {name: getattr(trainer.args, name, None) for name in _TRAINER_SETTINGS}
        resumes = args[0] if args else kwargs.get("resume_from_checkpoint")
        settings["resume_from_checkpoint"] = bool(resumes)
        if trainer.model is not None:
            _report([trainer.model], trainer.accelerator, settings)
    return original(trainer, *args, **kwargs)


def _prepare(original: Callable[..., Any], accelerator: Any, *args: Any, **kwargs: Any) -> Any:
    with stepping_aside(_FEATURE):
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
            _report(models, accelerator, settings)
    return original(accelerator, *args, **kwargs)


def install() -> None:
    on_import("transformers.trainer", lambda module: wrap(module.Trainer, "train", _train))
    on_import(
        "accelerate.accelerator", lambda module: wrap(module.Accelerator, "prepare", _prepare)
    )
