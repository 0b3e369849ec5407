"""Turns at ZeRO-1/2's flattening, which passes each group of weights through host RAM."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from safelaunch.agent import heap
from safelaunch.agent.hooks import stepping_aside, wrap, wrapped_for_now
from safelaunch.agent.link import link
from safelaunch.agent.loading.contents import size_bytes_of
from safelaunch.agent.loading.turns import turn as loading_turn
from safelaunch.agent.loading.turns import ways_to_wait
from safelaunch.protocol import Proceed
from safelaunch.protocol.engines import Flattened, WantToFlatten

_FEATURE = "turns at ZeRO's set-up"
# DeepSpeed logs this just before it takes a group off a device that has no room to flatten it.
_LEAVES_THE_DEVICE = "Before moving param group"


class _Turn:
    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer
        self._held: ExitStack | None = None

    def _take(self, copies: int) -> None:
        if self._held is not None:
            return
        with stepping_aside(_FEATURE):
            size_bytes = copies * sum(map(size_bytes_of, self._optimizer.bit16_groups[-1]))
            loading_turn.give_up()  # a rank that waits must keep nobody else waiting
            self._held = ExitStack()
            self._held.callback(link.tell, Flattened())
            self._held.callback(heap.trim)
            for owner, name in ways_to_wait():
                self._held.enter_context(wrapped_for_now(owner, name, self.give_up_first))
            link.ask(WantToFlatten(size_bytes), Proceed)

    def give_up(self) -> None:
        held, self._held = self._held, None
        if held is not None:
            held.close()

    def give_up_first(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.give_up()
        return original(*args, **kwargs)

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


def _set_up(
    module: Any, original: Callable[..., None], optimizer: Any, /, *args: Any, **kwargs: Any
) -> None:
    if link.claim_rank().local_world_size == 1:
        return original(optimizer, *args, **kwargs)
    turn = _Turn(optimizer)
    with ExitStack() as stack:
        stack.callback(turn.give_up)
        with stepping_aside(_FEATURE):
            # What ends a turn comes first, so that an unknown version never begins one.
            for owner, name, wrapper in (
                (optimizer, "_update_model_bit16_weights", turn.adopt_flat),
                (optimizer, "flatten_dense_tensors_aligned", turn.flatten),
                (module, "see_memory_usage", turn.log),
            ):
                stack.enter_context(wrapped_for_now(owner, name, wrapper))
        return original(optimizer, *args, **kwargs)


def hook_optimizer(module: Any) -> None:
    wrap(module.DeepSpeedZeroOptimizer, "__init__", partial(_set_up, module))
