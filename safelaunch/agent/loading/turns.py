"""Holding a turn at loading, and giving it up in time."""

import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

from safelaunch.agent.hooks import wrap
from safelaunch.agent.link import link
from safelaunch.protocol.loading import TurnOver

# Buffers and tables often stay behind when the weights move.
_SHARE_THAT_MAY_STAY = 0.1
_DEEPEST_CONTAINER = 6

# Every collective that is started from Python ends in one of these methods of ProcessGroup,
# under whatever name the script imported it.
_COLLECTIVE_PREFIXES = (
    "allgather",
    "all_gather",
    "allreduce",
    "all_reduce",
    "alltoall",
    "all_to_all",
    "barrier",
    "broadcast",
    "gather",
    "monitored_barrier",
    "recv",
    "reduce",
    "scatter",
    "send",
)
_OTHER_WAITS = {
    "torch.distributed": ("_broadcast_coalesced", "_verify_params_across_processes"),
    "torch.distributed.distributed_c10d": ("rendezvous", "_new_process_group_helper"),
}


def ways_to_wait() -> Iterator[tuple[Any, str]]:
    for module_name, names in _OTHER_WAITS.items():
        module = sys.modules.get(module_name)
        yield from ((module, name) for name in names if hasattr(module, name))
    if group := getattr(sys.modules.get("torch.distributed"), "ProcessGroup", None):
        names_in_group = (
            name for name in vars(group) if name.lstrip("_").startswith(_COLLECTIVE_PREFIXES)
        )
        yield from ((group, name) for name in list(names_in_group))


def _tensors_in(value: Any, depth: int = 0) -> Iterator[Any]:
    import torch

    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, torch.nn.Module):
        yield from value.parameters()
    elif isinstance(value, Mapping | list | tuple) and depth < _DEEPEST_CONTAINER:
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors_in(item, depth + 1)


def _host_storages(tensors: Iterable[Any]) -> Iterator[Any]:
    for tensor in tensors:
        try:
            storage = tensor.untyped_storage()
        except (RuntimeError, NotImplementedError):  # sparse, or a wrapper without storage
            continue
        if storage.device.type == "cpu":
            yield storage


class HeldTurn:
    """At most one a process: a further load while it is held prolongs it."""

    def __init__(self) -> None:
        self._is_held = False
        self._loads_in_progress = 0
        self._watched_bytes = 0
        self._watches: dict[int, tuple[weakref.ref[Any], int]] = {}
        self._resident_bytes = 0
        self._originals: list[tuple[Any, str, Any]] = []

    def begin_load(self, outlasts_load: bool) -> None:
        self._is_held = True
        self._loads_in_progress += 1
        if outlasts_load and not self._originals:
            for owner, name in ways_to_wait():
                self._originals.append((owner, name, vars(owner)[name]))
                wrap(owner, name, self._give_up_first)

    def end_load(self, result: Any) -> None:
        self._loads_in_progress -= 1
        try:
            if self._originals:
                self._watch(result)
        finally:
            self._give_up_if_gone()

    def give_up(self) -> None:
        was_held, self._is_held = self._is_held, False
        originals, self._originals = self._originals, []
        self._watches = {}
        self._watched_bytes = self._resident_bytes = 0
        for owner, name, original in originals:
            setattr(owner, name, original)
        if was_held:
            link.tell(TurnOver())

    def _give_up_first(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.give_up()
        return original(*args, **kwargs)

    def _watch(self, result: Any) -> None:
        # torch keeps a storage's Python object alive for as long as its memory.
        for storage in _host_storages(_tensors_in(result)):
            if (key := id(storage)) not in self._watches:
                size_bytes = storage.nbytes()
                self._watches[key] = (weakref.ref(storage, partial(self._freed, key)), size_bytes)
                self._watched_bytes += size_bytes
                self._resident_bytes += size_bytes

    def _freed(self, key: int, _: object) -> None:
        if watch := self._watches.pop(key, None):
            self._resident_bytes -= watch[1]
            self._give_up_if_gone()

    def _give_up_if_gone(self) -> None:
        is_gone = self._resident_bytes <= self._watched_bytes * _SHARE_THAT_MAY_STAY
        if is_gone and not self._loads_in_progress:
            self.give_up()


turn = HeldTurn()
