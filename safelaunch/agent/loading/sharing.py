"""Where torch would make a private copy of weights, handing out a shared one instead.

That is while a model loads, and in the calls that would copy it afterwards. The libraries' own code
still decides every dtype, tie and initial value, so the script gets the model that it would have
got without us. Only the place of the bytes differs.
"""

import mmap
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from safelaunch.agent import patches
from safelaunch.agent.features import (
    best_effort,
)
from safelaunch.agent.hooks import apply, patched
from safelaunch.agent.link import link
from safelaunch.agent.loading import contents
from safelaunch.agent.loading.store import CannotShareError, Store
from safelaunch.protocol.debug import log_swallowed
from safelaunch.protocol.loading import Share

# Below this a file and a mapping cost more than they save.
SMALLEST_SHARED_BYTES = 32 << 10

_Tensor = torch.Tensor
_COPIERS = frozenset(
    {_Tensor.to, _Tensor.float, _Tensor.half, _Tensor.bfloat16, _Tensor.double, _Tensor.clone}
)
_LEAST_LAZY_BYTES = 1 << 20
_store: Store | None = None


def _is_worth_sharing(tensor: Any) -> bool:
    return (
        contents.is_dense_on_host(tensor)
        and contents.size_bytes_of(tensor) >= SMALLEST_SHARED_BYTES
    )


def _fills_its_storage(tensor: Any) -> bool:
    return bool(contents.size_bytes_of(tensor) == tensor.untyped_storage().nbytes())


def _is_recorded_by_autograd(*tensors: Any) -> bool:
    return bool(torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors))


def _have_same_bytes(first: Any, second: Any) -> bool:
    if first.dtype != second.dtype:
        return False
    # As integers: 0.0 equals -0.0, and NaN does not equal itself.
    flat = (each.detach().as_strided((each.numel(),), (1,)) for each in (first, second))
    return bool(torch.equal(*(each.view(torch.uint8) for each in flat)))


def unaliased_weights(model: Any) -> list[Any]:
    """Those whose memory can be exchanged without parting them from another tensor."""
    by_address = defaultdict(list)
    for tensor in (*model.parameters(), *model.buffers()):
        if type(tensor) in (_Tensor, torch.nn.Parameter) and tensor.layout == torch.strided:
            by_address[tensor.untyped_storage().data_ptr()].append(tensor)
    alone = (tensors[0] for tensors in by_address.values() if len(tensors) == 1)
    return [tensor for tensor in alone if _is_worth_sharing(tensor) and _fills_its_storage(tensor)]


def _shared_copy(store: Store, source: Any, dtype: Any, hash_if_private: bool) -> Any:
    """None if it cannot be had."""
    name = contents.name_if_mapped(source)
    if name is None and hash_if_private:
        name = contents.name_by_hash(source)
    try:
        return store.copy_of(source, name, dtype) if name else None
    except CannotShareError as reason:
        log_swallowed()
        link.notice(f"some weights are not shared, so each rank holds its own: {reason}")
        return None


def share_in_place(store: Store, tensors: Iterable[Any]) -> None:
    """For weights that were read or computed in private memory, and that nothing else aliases."""
    for tensor in tensors:
        is_private = _is_worth_sharing(tensor) and not contents.region_of(tensor)
        if is_private and _fills_its_storage(tensor):
            shared = _shared_copy(store, tensor, tensor.dtype, hash_if_private=True)
            if shared is not None:
                tensor.data = shared


class SharedCopies(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Acts on the thread that enters it.

    A `copy_` into a tensor of `exchangeable_ids` exchanges that tensor's memory. Private tensors
    are copied as usual, unless `is_mapped` says that the checkpoint itself is in private memory.
    """

    def __init__(
        self,
        store: Store,
        *,
        exchangeable_ids: Collection[int] = (),
        is_mapped: Callable[[], bool] = lambda: True,
    ) -> None:
        super().__init__()
        self._store = store
        self._exchangeable_ids = exchangeable_ids
        self._is_mapped = is_mapped

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        result = None
        if function in _COPIERS:
            with best_effort("sharing some of the weights"):
                result = self._copy(function, args[0], args[1:], kwargs)
        elif function is _Tensor.copy_ and len(args) > 1:
            with best_effort("sharing some of the weights"):
                result = self._copy_into(args[0], args[1])
        return function(*args, **kwargs) if result is None else result

    def _copy(
        self, copier: Callable[..., Any], source: Any, args: Any, kwargs: dict[str, Any]
    ) -> Any:
        if not _is_worth_sharing(source) or _is_recorded_by_autograd(source):
            return None
        if kwargs.get("memory_format", torch.preserve_format) != torch.preserve_format:
            return None
        # An empty stand-in shows what these arguments mean, whichever overload they are.
        probe = torch.empty(0, dtype=source.dtype, device="cpu")
        try:
            outcome = copier(probe, *args, **kwargs)
        except Exception:
            log_swallowed()
            return None  # the real call raises it for the script
        if outcome is probe or not outcome.is_cpu:
            return None
        return _shared_copy(self._store, source, outcome.dtype, not self._is_mapped())

    def _copy_into(self, target: Any, source: Any) -> Any:
        if not (_is_worth_sharing(source) and _is_worth_sharing(target)):
            return None
        is_laid_out_alike = (target.shape, target.stride()) == (source.shape, source.stride())
        if not is_laid_out_alike or _is_recorded_by_autograd(source, target):
            return None
        if id(target) in self._exchangeable_ids:
            shared = _shared_copy(self._store, source, target.dtype, not self._is_mapped())
            if shared is None:
                return None
            target.data = shared
            return target
        # A resume writes the frozen weights over themselves, which would make them private.
        return target if contents.region_of(target) and _have_same_bytes(target, source) else None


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
        with best_effort("sharing fused weights"):
            values = (each[0] if isinstance(each, list) else each for each in fused.values())
            share_in_place(store, values)
        return fused

    with ExitStack() as hooks:
        # transformers 5 casts on a thread pool, and then fuses some tensors, such as experts.
        hooks.enter_context(patched(patches.CAST_ON_POOL, on_pool_thread))
        hooks.enter_context(patched(patches.FUSE_WEIGHTS, fuse))
        hooks.enter_context(mode())
        yield
    if not is_mapped():
        with best_effort("sharing weights that were read into private memory"):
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


def _untouched_zeros(original: Callable[..., Any], like: Any, /, **kwargs: Any) -> Any:
    size_bytes = like.numel() * like.element_size()
    if kwargs != {"device": "cpu"} or size_bytes < _LEAST_LAZY_BYTES or not like.is_contiguous():
        return original(like, **kwargs)
    pages = mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE)
    return torch.frombuffer(pages, dtype=like.dtype).view(like.shape)


def _fill_placeholders(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Under FSDP, some versions give all ranks but the first a whole model of zeros."""
    with patched(patches.PLACEHOLDER_ZEROS, _untouched_zeros):
        return original(*args, **kwargs)


def _hook_later_copies() -> None:
    apply(patches.FILL_PLACEHOLDERS, _fill_placeholders)
    apply(patches.CONVERT_MODULE, _apply)
    for patch in patches.LATER_COPIES:
        apply(patch, _with_shared_copies)
