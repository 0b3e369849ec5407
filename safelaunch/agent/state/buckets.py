"""DDP's buckets. It regroups them after its first step, and so sums in another order from then on.

With two ranks the order does not matter. With more, a resume must begin with the regrouped ones.
"""

from collections.abc import Callable
from typing import Any

from torch.nn.parallel import DistributedDataParallel

Buckets = list[list[int]]  # the weights' numbers
DOUBT = "DDP sums its first step in another order, and shows its usual one only from step 3"


def does_order_matter(model: Any) -> bool:
    if not issubclass(type(model), DistributedDataParallel) or model.process_group.size() < 3:
        return False
    return bool(model.static_graph or not model.find_unused_parameters)


def regrouped(model: Any) -> Buckets | None:
    """DDP shows them from its third step on."""
    shown = model._get_ddp_logging_data().get("rebuilt_per_bucket_param_indices")
    return [list(map(int, each.split())) for each in shown.split(",")] if shown else None


class Assigner:
    """Stands in for DDP's first grouping."""

    def __init__(self, buckets: Buckets) -> None:
        self._buckets = buckets
        self.has_assigned = False

    def __call__(
        self, original: Callable[..., Any], weights: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        groups, limits = original(weights, *args, **kwargs)
        if sorted(x for each in self._buckets for x in each) != list(range(len(weights))):
            return groups, limits
        self.has_assigned = True
        return self._buckets[::-1], [max(limits)] * len(self._buckets)  # DDP reverses both
