"""ZeRO's settings as the remedies have changed them, put in where DeepSpeed parses its config.

A file, a dict in the script and accelerate's flags all arrive there. None of them is changed.
"""

import json
from collections.abc import Callable
from typing import Any

from safelaunch.agent.hooks import on_import, wrap
from safelaunch.agent.link import link
from safelaunch.protocol.engines import ReadsZeroSettings, ZeroSettings

_SECTION = "zero_optimization"


def _changes(config: dict[str, Any]) -> dict[str, Any]:
    """No stepping aside here: ranks with different settings would hang, or save unlike shards."""
    from deepspeed.accelerator import get_accelerator
    from deepspeed.runtime.zero.offload_config import DeepSpeedZeroOffloadOptimizerConfig

    if not isinstance(config.get(_SECTION), dict):
        return {}
    link.claim_rank()
    section = json.loads(json.dumps(config[_SECTION], default=str, skipkeys=True))
    request = ReadsZeroSettings(
        section,
        trains_on_host=get_accelerator().device_name() == "cpu",
        pins_by_default=DeepSpeedZeroOffloadOptimizerConfig().pin_memory,
    )
    answer = link.ask(request, ZeroSettings)
    changed = answer.section if answer else section
    return {key: value for key, value in changed.items() if value != section.get(key)}


def _parse(original: Callable[[Any], Any], config: dict[str, Any]) -> Any:
    changes = _changes(config)
    return original({**config, _SECTION: config[_SECTION] | changes} if changes else config)


def _prepare(original: Callable[..., Any], accelerator: Any, /, *args: Any, **kwargs: Any) -> Any:
    """accelerate swaps in the CPU's Adam if its own copy of the config says to offload."""
    config = accelerator.state.deepspeed_plugin.deepspeed_config
    if _changes(config).get("offload_optimizer", {}).get("device") == "none":
        config["zero_force_ds_cpu_optimizer"] = False
    return original(accelerator, *args, **kwargs)


def hook_config(config_module: Any) -> None:
    wrap(config_module, "get_zero_config", _parse)
    on_import(
        "accelerate.accelerator",
        lambda module: wrap(module.Accelerator, "_prepare_deepspeed", _prepare),
    )
