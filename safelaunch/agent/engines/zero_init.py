"""`zero.Init` for a script that loads its model before it names its DeepSpeed config."""

from collections.abc import Callable
from typing import Any

from safelaunch.agent.hooks import all_or_none, stepping_aside, wrap
from safelaunch.agent.link import link
from safelaunch.protocol import Proceed
from safelaunch.protocol.engines import LoadsWhole, ShardAtLoad, WhichEngine, Zero3ToCome

_FEATURE = "an early zero.Init"
_configs: list[Any] = []  # transformers holds the one in force only weakly


def _early_config(device_map: Any) -> dict[str, Any] | None:
    from transformers.integrations.deepspeed import deepspeed_config

    # With a config in force, the order of calls is right. And zero.Init excludes a device map.
    if deepspeed_config() is not None or device_map or link.is_off(_FEATURE):
        return None
    engine = link.ask(WhichEngine(), Zero3ToCome)
    return engine.init_config if engine and link.ask(LoadsWhole(), ShardAtLoad) else None


def _from_pretrained(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    config = None
    with stepping_aside(_FEATURE):
        config = _early_config(kwargs.get("device_map"))
    if config is None:
        return original(*args, **kwargs)
    with all_or_none(_FEATURE):
        from transformers.integrations.deepspeed import HfDeepSpeedConfig

        _configs.append(HfDeepSpeedConfig(config))
        return original(*args, **kwargs)


def _set_up(original: Callable[..., Any], engine: Any, /, *args: Any, **kwargs: Any) -> Any:
    """For a job whose engine could not be read from its command line or its script."""
    with stepping_aside("noticing that zero.Init was not used"):
        is_sharded = any(hasattr(each, "ds_id") for each in args[0].parameters())
        if engine.zero_optimization_stage() == 3 and not is_sharded:
            link.ask(LoadsWhole(), Proceed)
    return original(engine, *args, **kwargs)


def hook_transformers(modeling_utils: Any) -> None:
    wrap(modeling_utils.PreTrainedModel, "from_pretrained", _from_pretrained)


def hook_engine(engine_module: Any) -> None:
    wrap(engine_module.DeepSpeedEngine, "_configure_distributed_model", _set_up)
