"""How much host RAM one value takes, apart from the Python objects that it refers to.

No code of the script's runs for this, and no tensor's contents are read.
"""

import collections
import ctypes
import sys
import types
from collections.abc import Callable, Iterator
from itertools import compress
from typing import Any

import numpy
import torch

from safelaunch.agent.leaks.bounds import Bounds
from safelaunch.agent.state import contents, kinds
from safelaunch.agent.state.kinds import is_a
from safelaunch.protocol.debug import log_swallowed

_MOST_GRAPH_NODES = 10_000
_COUNTED_ONCE_FROM_BYTES = 4096  # to remember each smaller scalar would take more than it does
_SHARED_FROM_REFERENCES = 12  # as small integers are; our own calls account for half of these
# What `__sizeof__` and a storage's size leave out, as seen with torch 2.13 on x86-64.
_OBJECT_BYTES = 16
_TENSOR_BYTES = 288
_VIEW_BYTES = 304
_STORAGE_BYTES = 224
_HEAP_TYPE_FLAG = 1 << 9  # Py_TPFLAGS_HEAPTYPE
_SAVED_PREFIX = "_raw_saved_"  # `_saved_` would run the hooks, and so redo a checkpointed block
_STORED = (torch.Tensor, torch.UntypedStorage)
_SIZED = (*_STORED, numpy.ndarray, numpy.generic, ctypes.Array, tuple, type)
SHOWS_SAVED_TENSORS = hasattr(torch._C._autograd.SavedTensor, "data")
_WRAPS_MEMORY = ("_ctypes", "mmap")


@kinds.per_type
def _size_reader(kind: type) -> Callable[[Any], int]:
    """The nearest `__sizeof__` that is written in C."""
    if issubclass(kind, ctypes.Array):
        return ctypes.sizeof
    methods = (vars(base).get("__sizeof__") for base in kind.__mro__)
    return next(each for each in methods if type(each) is types.MethodDescriptorType)


@kinds.per_type
def is_unsized(kind: type) -> bool:
    """Whether an extension's code may hold any amount behind each instance."""
    if issubclass(kind, _SIZED):
        return False
    for base in kind.__mro__:
        top = str(base.__module__).partition(".")[0]
        is_in_c = not base.__flags__ & _HEAP_TYPE_FLAG or (
            type(vars(base).get("__new__")) is types.BuiltinFunctionType
        )
        if is_in_c and (top not in sys.stdlib_module_names or top in _WRAPS_MEMORY):
            return True
    return kind.__name__ == "PyCapsule"


@kinds.per_type
def _saved_names(kind: type) -> tuple[str, ...]:
    return tuple(name for name in dir(kind) if name.startswith(_SAVED_PREFIX))


def graph_of(tensor: Any) -> Any:
    """To ask a view, even whether it is a leaf, may give it a new node, out of its turn."""
    return (tensor if tensor._base is None else tensor._base).grad_fn


def _saved_by(node: Any) -> Iterator[Any]:
    for name in _saved_names(type(node)):
        try:
            saved = getattr(node, name)
        except RuntimeError:  # the backward pass has freed it
            log_swallowed()
            continue
        for each in saved if type(saved) is tuple else (saved,):
            yield getattr(each, "data", None)


class Sizer:
    """It counts a storage, a large scalar or a graph's node for the first that holds it."""

    def __init__(self) -> None:
        self._counted: set[int] = set()
        self._nodes: set[Any] = set()  # held, or their Python objects would be made anew

    def _is_new(self, address: int) -> bool:
        is_new = address not in self._counted
        self._counted.add(address)
        return is_new

    def bytes_of(self, value: Any) -> int:
        kind = type(value)
        if issubclass(kind, _STORED):
            return self._storage_bytes(value)
        size_bytes = _size_reader(kind)(value)
        is_counted = size_bytes < _COUNTED_ONCE_FROM_BYTES or self._is_new(id(value))
        return size_bytes + _OBJECT_BYTES if is_counted else 0

    def scalar_bytes(self, value: Any) -> int:
        return self.bytes_of(value) if sys.getrefcount(value) < _SHARED_FROM_REFERENCES else 0

    def bytes_of_all(self, values: list[Any]) -> int:
        """Of one type."""
        if issubclass(kind := type(values[0]), _STORED):
            return sum(map(self._storage_bytes, values))
        found = list(map(_size_reader(kind), values))
        large = list(compress(values, map(_COUNTED_ONCE_FROM_BYTES.__le__, found)))
        small = list(filter(_COUNTED_ONCE_FROM_BYTES.__gt__, found))
        return sum(small) + len(small) * _OBJECT_BYTES + sum(map(self.bytes_of, large))

    def _storage_bytes(self, value: Any) -> int:
        if is_a(value, torch.Tensor):
            local = contents.local_part(value)
            is_on_host = local.is_cpu and contents.has_bytes(local)
            storage = torch.Tensor.untyped_storage(local) if is_on_host else None
            own_bytes = _TENSOR_BYTES + _VIEW_BYTES * bool(torch.Tensor._is_view(value))
            return own_bytes + (0 if storage is None else self._storage_bytes(storage))
        is_counted = value.device.type == "cpu" and self._is_new(value._cdata)
        return _STORAGE_BYTES + int(value.nbytes()) if is_counted else 0

    def of_graph(self, tensor: Any, bounds: Bounds) -> tuple[int, int, bool]:
        """Its saved tensors' bytes, the number of its nodes, and whether those were all."""
        size_bytes = count = 0
        waiting = collections.deque([graph_of(tensor)])
        while waiting and count < _MOST_GRAPH_NODES and bounds.allows():
            if (node := waiting.popleft()) is None or node in self._nodes:
                continue
            self._nodes.add(node)
            count += 1
            saved = [*_saved_by(node), *getattr(node, "__dict__", {}).values()]
            size_bytes += sum(self._storage_bytes(x) for x in saved if is_a(x, torch.Tensor))
            waiting += (earlier for earlier, _ in node.next_functions)
        return size_bytes, count, count < _MOST_GRAPH_NODES


def is_unsized_tensor(tensor: Any) -> bool:
    """A sparse one, say. What lies on a device takes no host RAM to speak of."""
    return bool(tensor.is_cpu and not contents.has_bytes(tensor))
