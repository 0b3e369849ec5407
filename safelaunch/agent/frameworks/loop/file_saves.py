"""Tells a checkpoint that a script writes with `torch.save` from its other files."""

from collections import Counter
from itertools import islice
from typing import Any

from safelaunch.protocol.files import Holds, parts_of, state_in

_MOST_PARTS = 100_000


def _weights_among(parts: list[Any], optimizer: Any) -> set[str]:
    """The very tensors, or copies: one of each trained shape."""
    trained = [weight for group in optimizer.param_groups for weight in group["params"]]
    tensors = [part for part in parts if type(part).__name__ in ("Tensor", "Parameter")]
    addresses = {weight.data_ptr() for weight in trained if type(weight).__name__ == "Parameter"}
    if any(tensor.data_ptr() in addresses for tensor in tensors if not tensor.is_sparse):
        return {Holds.WEIGHTS, Holds.TRAINED}
    lacking = Counter(tuple(x.shape) for x in trained) - Counter(tuple(x.shape) for x in tensors)
    return set() if lacking else {Holds.WEIGHTS}


def state_held_by(value: Any, optimizer: Any) -> list[str]:
    """Nothing for cached features, predictions and the like."""
    found = state_in(value)
    parts = list(islice(parts_of(value), _MOST_PARTS))
    if any(callable(getattr(type(part), "named_parameters", None)) for part in parts):
        found.add(Holds.WEIGHTS)
    if hasattr(optimizer, "param_groups"):
        found |= _weights_among(parts, optimizer)
    return sorted(found)
