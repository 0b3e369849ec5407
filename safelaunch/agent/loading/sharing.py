"""When copies are shared: while a model loads, and in the calls that would copy it afterwards."""

import mmap
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from safelaunch.agent.hooks import on_import, stepping_aside, wrap, wrapped_for_now
from safelaunch.agent.loading import contents
from safelaunch.agent.loading.copies import SharedCopies, share_in_place, unaliased_weights
from safelaunch.agent.loading.store import Store
from safelaunch.protocol.loading import Share

_LEAST_LAZY_BYTES = 1 << 20
_store: Store | None = None


@contextmanager
def sharing_the_load(model: Any, share: Share, is_mapped: Callable[[], bool]) -> Iterator[None]:
    """`is_mapped` tells whether the checkpoint is mapped. An old-format `.bin` cannot be."""
    global _store
    store = Store(share.keep_free_bytes_by_folder)
    is_first, _store = _store is None, store
    if is_first:
        contents.begin_sharing()
        _hook_later_copies()
    # transformers 4 allocates the weights without touching them, and then copies into them.
    blanks = unaliased_weights(model)
    blank_ids = frozenset(map(id, blanks))

    def mode() -> SharedCopies:
        return SharedCopies(store, exchangeable_ids=blank_ids, is_mapped=is_mapped)

    def on_pool_thread(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with mode():
            return original(*args, **kwargs)

    def fuse(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        fused = original(*args, **kwargs)
        with stepping_aside("sharing fused weights"):
            values = (each[0] if isinstance(each, list) else each for each in fused.values())
            share_in_place(store, values)
        return fused

    with ExitStack() as hooks:
        # transformers 5 casts on a thread pool, and then fuses some tensors, such as experts.
        if core := sys.modules.get("transformers.core_model_loading"):
            hooks.enter_context(wrapped_for_now(core, "_materialize_copy", on_pool_thread))
            hooks.enter_context(wrapped_for_now(core.WeightConverter, "convert", fuse))
        hooks.enter_context(mode())
        yield
    if not is_mapped():
        with stepping_aside("sharing weights that were read into private memory"):
            share_in_place(store, unaliased_weights(model))


def _with_shared_copies(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if _store is None or not contents.has_regions():
        return original(*args, **kwargs)
    with SharedCopies(_store):
        return original(*args, **kwargs)


class _SharingConverter:
    """Wraps the function that `Module.to`, `.float` and the like apply to each tensor."""

    def __init__(self, convert: Callable[[Any], Any]) -> None:
        self._convert = convert

    def __call__(self, tensor: Any) -> Any:
        return _with_shared_copies(self._convert, tensor)


def _apply(original: Callable[..., Any], module: Any, fn: Any, *args: Any, **kwargs: Any) -> Any:
    convert = fn if isinstance(fn, _SharingConverter) else _SharingConverter(fn)
    return original(module, convert, *args, **kwargs)


def _hook_accelerate(accelerator_module: Any) -> None:
    if hasattr(accelerator_module, "fsdp2_prepare_model"):  # casts to fp32 before it shards
        wrap(accelerator_module, "fsdp2_prepare_model", _with_shared_copies)


def _hook_deepspeed(engine_module: Any) -> None:
    # Casts on the host, before the move to the device.
    wrap(engine_module.DeepSpeedEngine, "_configure_distributed_model", _with_shared_copies)


def _untouched_zeros(original: Callable[..., Any], like: Any, /, **kwargs: Any) -> Any:
    size_bytes = like.numel() * like.element_size()
    if kwargs != {"device": "cpu"} or size_bytes < _LEAST_LAZY_BYTES or not like.is_contiguous():
        return original(like, **kwargs)
    pages = mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE)
    return torch.frombuffer(pages, dtype=like.dtype).view(like.shape)


def _fill_placeholders(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Under FSDP, some versions give all ranks but the first a whole model of zeros."""
    with wrapped_for_now(torch, "zeros_like", _untouched_zeros):
        return original(*args, **kwargs)


def _hook_placeholders(modeling_utils: Any) -> None:
    name = "_move_missing_keys_from_meta_to_device"
    if hasattr(modeling_utils.PreTrainedModel, name):
        wrap(modeling_utils.PreTrainedModel, name, _fill_placeholders)


def _hook_later_copies() -> None:
    on_import("transformers.modeling_utils", _hook_placeholders)
    wrap(torch.nn.Module, "_apply", _apply)
    wrap(torch.nn.Module, "load_state_dict", _with_shared_copies)
    wrap(torch.nn.Parameter, "__deepcopy__", _with_shared_copies)  # TRL's reference models
    on_import("accelerate.accelerator", _hook_accelerate)
    on_import("deepspeed.runtime.engine", _hook_deepspeed)
