"""Setting ZeRO up: its settings as the remedies have them, `zero.Init`, and turns at flattening."""

import json
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from safelaunch.agent import heap, patches
from safelaunch.agent.features import (
    Feature,
    all_or_none,
    best_effort,
    is_off,
)
from safelaunch.agent.hooks import patched
from safelaunch.agent.link import link
from safelaunch.agent.loading.contents import size_bytes_of
from safelaunch.agent.loading.turns import before_any_wait
from safelaunch.agent.loading.turns import turn as loading_turn
from safelaunch.protocol import Proceed
from safelaunch.protocol.engines import (
    Flattened,
    LoadsWhole,
    ReadsZeroSettings,
    ShardAtLoad,
    WantToFlatten,
    WhichEngine,
    Zero3ToCome,
    ZeroSettings,
)

_SECTION = "zero_optimization"
_configs: list[Any] = []  # transformers holds the one in force only weakly
# DeepSpeed logs this just before it takes a group off a device that has no room to flatten it.
_LEAVES_THE_DEVICE = "Before moving param group"


def _question(config: dict[str, Any]) -> ReadsZeroSettings:
    section = json.loads(json.dumps(config[_SECTION], default=str, skipkeys=True))
    with best_effort("choosing remedies for DeepSpeed's settings"):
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


def parse_config(original: Callable[..., Any], config: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A file, a dict in the script and accelerate's flags all arrive here. None is changed."""
    changes = _changes(config)
    changed = {**config, _SECTION: config[_SECTION] | changes} if changes else config
    return original(changed, *args, **kwargs)


def prepare_deepspeed(
    original: Callable[..., Any], accelerator: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """accelerate swaps in the CPU's Adam if its own copy of the config says to offload."""
    config = accelerator.state.deepspeed_plugin.deepspeed_config
    if _changes(config).get("offload_optimizer", {}).get("device") == "none":
        config["zero_force_ds_cpu_optimizer"] = False
    return original(accelerator, *args, **kwargs)


def _early_config(device_map: Any) -> dict[str, Any] | None:
    from transformers.integrations.deepspeed import deepspeed_config

    # With a config in force, the order of calls is right. And zero.Init excludes a device map.
    if deepspeed_config() is not None or device_map or is_off(Feature.ZERO_INIT):
        return None
    engine = link.ask(WhichEngine(), Zero3ToCome)
    return engine.init_config if engine and link.ask(LoadsWhole(), ShardAtLoad) else None


def from_pretrained(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """`zero.Init` for a script that loads its model before it names its DeepSpeed config."""
    config = None
    with best_effort(Feature.ZERO_INIT):
        config = _early_config(kwargs.get("device_map"))
    if config is None:
        return original(*args, **kwargs)
    with all_or_none(Feature.ZERO_INIT):
        from transformers.integrations.deepspeed import HfDeepSpeedConfig

        _configs.append(HfDeepSpeedConfig(config))
        return original(*args, **kwargs)


def notice_whole_model(
    original: Callable[..., Any], engine: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """For a job whose engine could not be read from its command line or its script."""
    with best_effort("noticing that zero.Init was not used"):
        is_sharded = any(hasattr(each, "ds_id") for each in args[0].parameters())
        if engine.zero_optimization_stage() == 3 and not is_sharded:
            link.ask(LoadsWhole(), Proceed)
    return original(engine, *args, **kwargs)


class _Turn:
    """At ZeRO-1/2's flattening, which passes each group of weights through host RAM."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer
        self._held: ExitStack | None = None

    def _take(self, copies: int) -> None:
        if self._held is not None:
            return
        with best_effort(Feature.FLATTENING_TURNS):
            size_bytes = copies * sum(map(size_bytes_of, self._optimizer.bit16_groups[-1]))
            loading_turn.give_up()  # a rank that waits must keep nobody else waiting
            self._held = ExitStack()
            self._held.callback(link.tell, Flattened())
            self._held.callback(heap.trim)
            self._held.enter_context(before_any_wait(self.give_up))
            link.ask(WantToFlatten(size_bytes), Proceed)

    def give_up(self) -> None:
        held, self._held = self._held, None
        if held is not None:
            held.close()

    def log(self, original: Callable[..., Any], text: str, /, *args: Any, **kwargs: Any) -> Any:
        if text.startswith(_LEAVES_THE_DEVICE):
            self._take(copies=2)
        return original(text, *args, **kwargs)

    def flatten(
        self, original: Callable[..., Any], weights: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        if all(each.is_cpu for each in weights):  # the host is the device
            self._take(copies=1)
        return original(weights, *args, **kwargs)

    def adopt_flat(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        self.give_up()
        return result


def flatten_in_turns(
    original: Callable[..., None], optimizer: Any, /, *args: Any, **kwargs: Any
) -> None:
    if link.claim_rank().local_world_size == 1:
        return original(optimizer, *args, **kwargs)
    turn = _Turn(optimizer)
    with ExitStack() as stack:
        stack.callback(turn.give_up)
        with best_effort(Feature.FLATTENING_TURNS):
            stack.enter_context(patched(patches.ADOPT_FLAT, turn.adopt_flat, on=optimizer))
            stack.enter_context(patched(patches.FLATTEN, turn.flatten, on=optimizer))
            stack.enter_context(patched(patches.LOG_MEMORY, turn.log))
        return original(optimizer, *args, **kwargs)
