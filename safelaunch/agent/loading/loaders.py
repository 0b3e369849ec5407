"""The calls that load weights: each asks the supervisor how, and waits for the answer."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from safelaunch.agent import patches
from safelaunch.agent.features import (
    Feature,
    best_effort,
    is_off,
)
from safelaunch.agent.hooks import patched
from safelaunch.agent.link import link
from safelaunch.agent.loading import contents
from safelaunch.agent.loading.turns import turn
from safelaunch.protocol import Message, Phase
from safelaunch.protocol.debug import log_swallowed
from safelaunch.protocol.loading import Loaded, Share, Turn, WantToLoad
from safelaunch.protocol.process import Uses

# Smaller files are random states, schedulers and samples, and not worth a question.
SMALLEST_TORCH_LOAD_BYTES = 32 << 20
_BEFORE_TRAINING = frozenset({Phase.DATA, Phase.LOAD, Phase.SETUP, Phase.RESUME})


@dataclass
class _Call:
    """A `from_pretrained` in progress."""

    name: str
    may_share: bool
    hooks: ExitStack
    has_asked: bool = False
    has_turn: bool = False
    has_mapped_checkpoint: bool = False


_calls: list[_Call] = []  # more than one when a model's constructor loads its parts


def _on_main_thread() -> bool:
    # A thread that waited for a turn would keep the main thread from asking anything.
    return threading.current_thread() is threading.main_thread()


def _stays_on_host(device_map: Any) -> bool:
    devices = device_map.values() if isinstance(device_map, dict) else [device_map]
    return all(device is None or str(device) == "cpu" for device in devices)


def _is_quantised(model: Any) -> bool:
    config = getattr(model, "config", None)
    return bool(getattr(model, "is_quantized", False)) or (
        getattr(config, "quantization_config", None) is not None
    )


def _is_sharded_already(model: Any) -> bool:
    """ZeRO-3 and tensor parallelism load collectively, and no rank holds a whole copy."""
    return any(
        hasattr(each, "ds_id") or hasattr(each, "device_mesh") for each in model.parameters()
    )


@contextmanager
def _holding(granted: Turn, loaded: Callable[[], Any]) -> Iterator[None]:
    with best_effort("watching for collectives during a turn"):
        turn.begin_load(granted.outlasts_load)
    try:
        yield
    finally:
        link.tell(Loaded())
        with best_effort("keeping a turn until the weights move"):
            turn.end_load(loaded())


def _from_pretrained(
    library_can_share: bool, original: Callable[..., Any], cls: type, /, *args: Any, **kwargs: Any
) -> Any:
    if not _on_main_thread():
        return original(cls, *args, **kwargs)
    link.claim_rank()
    source = args[0] if args else kwargs.get("pretrained_model_name_or_path")
    # Weights that the script passes in stay its own: the model may alias them.
    may_share = (
        library_can_share
        and not is_off(Feature.SHARING)
        and kwargs.get("state_dict") is None
        and _stays_on_host(kwargs.get("device_map"))
    )
    with link.during(Phase.LOAD), ExitStack() as hooks:
        call = _Call(str(source or cls.__name__), may_share, hooks)
        _calls.append(call)
        hooks.callback(_calls.pop)
        if may_share:
            with best_effort("knowing where weights come from"):
                noting = partial(_map_checkpoint, call)
                hooks.enter_context(patched(patches.MAP_CHECKPOINT, noting))
        return original(cls, *args, **kwargs)


def _map_checkpoint(call: _Call, /, *args: Any, **kwargs: Any) -> Any:
    call.has_mapped_checkpoint = True
    return contents.map_checkpoint(*args, **kwargs)


def load_weights(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """By now the files are downloaded, and the model is built, empty, in its final dtypes."""
    import torch

    with ExitStack() as sharing:
        if _on_main_thread() and _calls and not _calls[-1].has_asked:
            with best_effort(Feature.MODEL_LOADING):
                arguments = (*args, *kwargs.values())
                model = next(each for each in arguments if isinstance(each, torch.nn.Module))
                _ask_how_to_load(_calls[-1], model, sharing)
        return original(*args, **kwargs)


def _ask_how_to_load(call: _Call, model: Any, sharing: ExitStack) -> None:
    call.has_asked = True
    if _is_sharded_already(model):
        return
    copy_bytes = sum(map(contents.size_bytes_of, _distinct_weights(model)))
    if str(getattr(model, "dtype", "")) == "torch.float32":
        link.tell(Uses({"loads_float32": 1}))
    request = WantToLoad(call.name, copy_bytes, call.may_share and not _is_quantised(model))
    match link.ask(request, Message):
        case Turn() as granted:
            call.has_turn = True
            call.hooks.enter_context(_holding(granted, lambda: model))
        case Share() as share:
            call.hooks.callback(link.tell, Loaded())
            from safelaunch.agent.loading.sharing import sharing_the_load

            sharing.enter_context(
                sharing_the_load(model, share, lambda: call.has_mapped_checkpoint)
            )


def _distinct_weights(model: Any) -> list[Any]:
    # transformers 5 ties weights only after it has loaded them.
    tied_names = getattr(model, "all_tied_weights_keys", None) or ()
    return [weight for name, weight in model.named_parameters() if name not in tied_names]


transformers_from_pretrained = partial(_from_pretrained, True)
diffusers_from_pretrained = partial(_from_pretrained, False)


def _request_for_file(args: tuple[Any, ...], kwargs: dict[str, Any]) -> WantToLoad | None:
    """None if this `torch.load` is no reason to wait."""
    has_peers = link.rank_info is not None and link.rank_info.local_world_size > 1
    if not has_peers or link.phase not in _BEFORE_TRAINING or not _on_main_thread():
        return None
    map_location = args[1] if len(args) > 1 else kwargs.get("map_location")
    if kwargs.get("mmap") or str(map_location) == "meta" or any(call.has_turn for call in _calls):
        return None
    file = args[0] if args else kwargs.get("f")
    try:
        path = os.fsdecode(file if isinstance(file, str | os.PathLike) else file.name)  # type: ignore[union-attr]
        size_bytes = os.path.getsize(path)
    except (AttributeError, OSError, TypeError):  # a buffer, or torch's own error to raise
        log_swallowed()
        return None
    return WantToLoad(path, size_bytes, False) if size_bytes >= SMALLEST_TORCH_LOAD_BYTES else None


def torch_load(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if (request := _request_for_file(args, kwargs)) is None:
        return original(*args, **kwargs)
    result = None
    with ExitStack() as hooks:
        if link.phase != Phase.RESUME:
            hooks.enter_context(link.during(Phase.LOAD))
        if granted := link.ask(request, Turn):
            hooks.enter_context(_holding(granted, lambda: result))
        result = original(*args, **kwargs)
    return result
