"""A batch's outputs, which transformers nests in tuples, lists and mappings."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any


def leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from leaves(item)
    else:
        yield value


def mapped(change: Callable[[Any], Any], value: Any) -> Any:
    """Makes each container anew as transformers does, and visits the leaves in their order."""
    kind: Any = type(value)
    if isinstance(value, list | tuple):
        return kind(mapped(change, item) for item in value)
    if isinstance(value, Mapping):
        return kind({key: mapped(change, item) for key, item in value.items()})
    return change(value)


def outline(value: Any) -> Any:
    """Equal for two batches whose tensors can be joined with padding alone."""
    if isinstance(value, list | tuple):
        return type(value), [outline(item) for item in value]
    if isinstance(value, Mapping):
        return type(value), [(key, outline(item)) for key, item in value.items()]
    return value.dtype, value.device, max(value.ndim, 1), value.shape[2:]
