"""Where torch would make a private copy of weights, handing out a shared one instead.

The libraries' own code still decides every dtype, tie and initial value, so the script gets the
model that it would have got without us. Only the place of the bytes differs.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch

from safelaunch.agent.hooks import stepping_aside
from safelaunch.agent.link import link
from safelaunch.agent.loading import contents
from safelaunch.agent.loading.store import CannotShareError, Store

# Below this a file and a mapping cost more than they save.
SMALLEST_SHARED_BYTES = 32 << 10

_Tensor = torch.Tensor
_COPIERS = frozenset(
    {_Tensor.to, _Tensor.float, _Tensor.half, _Tensor.bfloat16, _Tensor.double, _Tensor.clone}
)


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
            with stepping_aside("sharing some of the weights"):
                result = self._copy(function, args[0], args[1:], kwargs)
        elif function is _Tensor.copy_ and len(args) > 1:
            with stepping_aside("sharing some of the weights"):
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
