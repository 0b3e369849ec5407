"""Holding a turn at loading, and giving it up in time."""

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

from safelaunch.agent import patches
from safelaunch.agent.hooks import patched
from safelaunch.agent.link import link
from safelaunch.protocol import Proceed
from safelaunch.protocol.debug import log_swallowed
from safelaunch.protocol.loading import AboutToWait, TurnOver

# Buffers and tables often stay behind when the weights move.
_SHARE_THAT_MAY_STAY = 0.1
_DEEPEST_CONTAINER = 6


def before_any_wait(give_up: Callable[[], None]) -> ExitStack:
    """Until the result is closed, whatever waits for another rank calls `give_up` first."""

    def wait(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        give_up()
        return original(*args, **kwargs)

    with ExitStack() as stack:
        for patch in patches.WAYS_TO_WAIT:
            stack.enter_context(patched(patch, wait))
        return stack.pop_all()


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
            log_swallowed()
            continue
        if storage.device.type == "cpu":
            yield storage


class HeldTurn:
    """At most one a process: a further load while it is held prolongs it."""

    def __init__(self) -> None:
        self._is_held = False
        self._outlasts_load = False
        self._loads_in_progress = 0
        self._watched_bytes = 0
        self._watches: dict[int, tuple[weakref.ref[Any], int]] = {}
        self._resident_bytes = 0
        self._wait_patches: ExitStack | None = None

    def begin_load(self, outlasts_load: bool) -> None:
        self._is_held = True
        self._loads_in_progress += 1
        self._outlasts_load |= outlasts_load
        if outlasts_load and not self._wait_patches:
            self._wait_patches = before_any_wait(self._before_waiting)

    def end_load(self, result: Any) -> None:
        self._loads_in_progress -= 1
        try:
            if self._outlasts_load:
                self._watch(result)
        finally:
            self._give_up_if_gone()

    def give_up(self) -> None:
        was_held, self._is_held = self._is_held, False
        self._outlasts_load = False
        self._watches = {}
        self._watched_bytes = self._resident_bytes = 0
        if was_held:
            link.tell(TurnOver())

    def _before_waiting(self) -> None:
        self.give_up()
        wait_patches, self._wait_patches = self._wait_patches, None
        if wait_patches:
            wait_patches.close()
            link.ask(AboutToWait(), Proceed)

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
