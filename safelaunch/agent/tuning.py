"""Settings in the script's own calls that a remedy can change: reporting and changing them."""

import inspect
import re
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from safelaunch.agent.features import (
    Feature,
    best_effort,
)
from safelaunch.agent.link import link
from safelaunch.agent.process import collectives
from safelaunch.protocol import Phase
from safelaunch.protocol.debug import suppress
from safelaunch.protocol.process import Uses

_MIB = 1 << 20
_DIVISOR_MARK = "_safelaunch_batch_divisor"
_timeouts: set[timedelta] = set()  # of the process groups


def _tuned(feature: Feature, tune: Callable[[dict[str, Any]], None]) -> Callable[..., Any]:
    """A wrapper in which `tune` may change the call's arguments, defaults included."""

    def wrapper(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with best_effort(feature), suppress(TypeError):  # the library reports a wrong call
            signature = inspect.signature(original)
            bound = signature.bind(*args, **kwargs)
            values = {name: each.default for name, each in signature.parameters.items()}
            values |= bound.arguments
            before = dict(values)
            tune(values)
            if changed := {name: x for name, x in values.items() if x is not before[name]}:
                bound.arguments.update(changed)
                args, kwargs = bound.args, bound.kwargs
        return original(*args, **kwargs)

    return wrapper


def _tune_shards(values: dict[str, Any]) -> None:
    size = values["max_shard_size"]
    if match := re.fullmatch(r"([\d.]+) ?([KMGT])(i?)B", str(size), re.IGNORECASE):
        size = float(match[1]) * (1024 if match[3] else 1000) ** (
            "KMGT".index(match[2].upper()) + 1
        )
    weights = (values.get("state_dict") or dict(values["self"].named_parameters())).values()
    shard_bytes = int(min(size, sum(each.numel() * each.element_size() for each in weights)))
    mib = link.adjustments.get("save_shards" if link.phase == Phase.SAVE else "final_shards")
    if mib and mib * _MIB < shard_bytes:
        values["max_shard_size"] = shard_bytes = mib * _MIB
    link.tell(Uses({"shard_bytes": shard_bytes}))


def _timeout_to_use(timeout: timedelta) -> timedelta:
    timeout = max(timeout, timedelta(seconds=link.adjustments.get("collective_timeout", 0)))
    _timeouts.add(timeout)
    link.tell(Uses({"collective_timeout_s": int(min(_timeouts).total_seconds())}))
    return timeout


def _tune_timeout(values: dict[str, Any]) -> None:
    if "init_method" in values:  # a new default group
        _timeouts.clear()
    if values["timeout"] is not None:
        values["timeout"] = _timeout_to_use(values["timeout"])


def default_timeout(original: Callable[..., timedelta], /, *args: Any, **kwargs: Any) -> timedelta:
    """It depends on how the backend was named or found, so torch is left to say."""
    timeout = original(*args, **kwargs)
    with best_effort(Feature.COLLECTIVE_TIMEOUT):
        return _timeout_to_use(timeout)
    return timeout


def batch_as_written(arguments: Any) -> dict[str, int]:
    divisor = getattr(arguments, _DIVISOR_MARK, 1)
    return {
        "per_device_train_batch_size": arguments.per_device_train_batch_size * divisor,
        "gradient_accumulation_steps": arguments.gradient_accumulation_steps // divisor,
    }


def make_trainer(original: Callable[..., None], trainer: Any, /, *args: Any, **kwargs: Any) -> None:
    arguments: Any = args[1] if len(args) > 1 else kwargs.get("args")
    with best_effort(Feature.GPU_REMEDIES):
        # DeepSpeed's config and GRPO's generation batches have been worked out from the batch.
        is_free = arguments and not (
            getattr(arguments, "deepspeed_plugin", None)
            or hasattr(arguments, "num_generations")
            or arguments.auto_find_batch_size
        )
        if is_free:
            batch = batch_as_written(arguments)["per_device_train_batch_size"]
            divisor = link.adjustments.get("micro_batch", 1)
            if divisor > 1 and batch % divisor == 0 and not hasattr(arguments, _DIVISOR_MARK):
                arguments.per_device_train_batch_size //= divisor
                arguments.gradient_accumulation_steps *= divisor
                setattr(arguments, _DIVISOR_MARK, divisor)
            link.tell(Uses({"micro_batch": batch, "micro_batch_divisor": divisor}))
        if arguments and "eval_accumulation" in link.adjustments:
            arguments.eval_accumulation_steps = 1
        if arguments:
            link.tell(Uses({"gathers_predictions": arguments.eval_accumulation_steps != 1}))
    original(trainer, *args, **kwargs)


def training_loop(original: Callable[..., Any], trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    if hasattr(trainer.args, _DIVISOR_MARK) and "batch_size" in kwargs:
        # A resume may have taken the size from the checkpoint.
        kwargs["batch_size"] = trainer._train_batch_size = trainer.args.train_batch_size
    return original(trainer, *args, **kwargs)


def save_checkpoint(
    original: Callable[..., Any], trainer: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """A resume without us takes the batch size from here, and the accumulation from the script."""
    if divisor := getattr(trainer.args, _DIVISOR_MARK, None):
        trainer.state.train_batch_size = trainer.args.train_batch_size * divisor
    return original(trainer, *args, **kwargs)


save_pretrained = _tuned(Feature.SHARD_SIZE, _tune_shards)
_with_tuned_timeout = _tuned(Feature.COLLECTIVE_TIMEOUT, _tune_timeout)


def make_group(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    group = _with_tuned_timeout(original, *args, **kwargs)
    with best_effort("knowing why NCCL ends a rank"):
        collectives.watch_for_errors()
    return group
