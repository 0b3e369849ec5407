"""ZeRO's settings as the remedies have changed them, put in where DeepSpeed parses its config.

A file, a dict in the script and accelerate's flags all arrive there. None of them is changed.
"""

import json
from collections.abc import Callable
from typing import Any

from safelaunch.agent.hooks import on_import, stepping_aside, wrap
from safelaunch.agent.link import link
from safelaunch.protocol.engines import ReadsZeroSettings, ZeroSettings

_SECTION = "zero_optimization"


def _question(config: dict[str, Any]) -> ReadsZeroSettings:
    section = json.loads(json.dumps(config[_SECTION], default=str, skipkeys=True))
    with stepping_aside("choosing remedies for DeepSpeed's settings"):
        from deepspeed.accelerator import get_accelerator
        from deepspeed.runtime.zero.offload_config import DeepSpeedZeroOffloadOptimizerConfig

        is_universal = config.get("checkpoint", {}).get("load_universal")
        return ReadsZeroSettings(
            section,
            trains_on_host=get_accelerator().device_name() == "cpu",
            pins_by_default=DeepSpeedZeroOffloadOptimizerConfig().pin_memory,
            loads_own_shard=not (is_universal or config.get("tensor_parallel")),
        )
    return ReadsZeroSettings(section, True, pins_by_default=False, loads_own_shard=False)


def _changes(config: Any) -> dict[str, Any]:
    """Every rank applies them: with different settings ranks would hang, or save unlike shards."""
    if not (isinstance(config, dict) and isinstance(config.get(_SECTION), dict)):
        return {}
    link.claim_rank()
    request = _question(config)
    section = request.section
    answer = link.ask(request, ZeroSettings)
    changed = answer.section if answer else section
    return {key: value for key, value in changed.items() if value != section.get(key)}


def _parse(original: Callable[..., Any], config: Any, /, *args: Any, **kwargs: Any) -> Any:
    changes = _changes(config)
    changed = {**config, _SECTION: config[_SECTION] | changes} if changes else config
    return original(changed, *args, **kwargs)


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
