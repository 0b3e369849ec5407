"""Leaving out of the first broadcast the weights that are provably equal on every rank.

Receiving them would write to every shared page. The supervisor gives all members of the group
the same list to skip, and an empty one unless all of them have asked.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from safelaunch.agent import patches
from safelaunch.agent.features import (
    Feature,
    best_effort,
)
from safelaunch.agent.hooks import patched
from safelaunch.agent.link import link
from safelaunch.agent.loading import contents
from safelaunch.agent.loading.turns import turn
from safelaunch.protocol.loading import AboutToBroadcast, SkipInBroadcast

_broadcasts_so_far: Counter[tuple[int, ...]] = Counter()


def _positions_to_skip(tensors: Sequence[Any], group: Any) -> set[int]:
    import torch.distributed as dist

    rank = link.rank_info
    if rank is None or rank.world_size != rank.local_world_size or not dist.is_initialized():
        return set()
    answer = None
    with best_effort(Feature.BROADCASTS):
        group_ranks = tuple(dist.get_process_group_ranks(group or dist.group.WORLD))
        ordinal = _broadcasts_so_far[group_ranks]
        _broadcasts_so_far[group_ranks] += 1
        names = [contents.name_if_mapped(tensor) or "" for tensor in tensors]
        request = AboutToBroadcast(list(group_ranks), ordinal, names if any(names) else [])
        turn.give_up()  # the answer waits for the other members
        answer = link.ask(request, SkipInBroadcast)
    return set(answer.positions) if answer else set()


def sync_ddp(
    original: Callable[..., Any],
    /,
    process_group: Any,
    module_states: Sequence[Any],
    *args: Any,
    **kwargs: Any,
) -> Any:
    skipped = _positions_to_skip(module_states, process_group)
    remaining = [each for position, each in enumerate(module_states) if position not in skipped]
    return original(process_group, remaining, *args, **kwargs)


def broadcast_model(original: Callable[..., Any], engine: Any) -> Any:
    weights = list(engine.module.parameters())
    # Equal across the whole world is equal within whichever group a weight is sent to.
    addresses = {weights[position].data_ptr() for position in _positions_to_skip(weights, None)}
    if not addresses:
        return original(engine)

    def broadcast(send: Callable[..., Any], tensor: Any, *args: Any, **kwargs: Any) -> Any:
        return None if tensor.data_ptr() in addresses else send(tensor, *args, **kwargs)

    with patched(patches.DEEPSPEED_BROADCAST, broadcast):
        return original(engine)
