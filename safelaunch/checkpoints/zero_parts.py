"""DeepSpeed's files for experts, pipeline layers and NVMe, as its other files imply them.

Each function takes outlines of the states. What it cannot make sense of implies nothing.
"""

import math
import re
from collections.abc import Collection, Iterator
from typing import Any

from safelaunch.checkpoints.needs import numbers_in
from safelaunch.checkpoints.outline import Inert, entry

_PIPELINE_LAYER = re.compile(r"layer_(\d+)(-.*model_states\.pt)")
_NVME_ALIGNMENT_BYTES = 1024  # or a multiple of it, with several threads for each request
_NARROW_MASTERS = (
    ("bf16", "bf16_master_weights_and_grads"),
    ("fp16", "fp16_master_weights_and_grads"),
)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def expert_files(states: dict[str, Any], slice_name: str) -> list[str]:
    """`slice_name` is that of the model states, such as `mp_rank_00`."""
    counts = states.get("num_experts")
    if isinstance(counts, int):  # before each layer had files of its own
        stems = [f"expert_{expert}" for expert in range(counts)]
    else:
        stems = [
            f"layer_{layer}_expert_{expert}"
            for layer, count in enumerate(_listed(counts))
            if isinstance(count, int)
            for expert in range(count)
        ]
    files = [f"{stem}_{slice_name}_model_states.pt" for stem in stems]
    if stems and states.get("optimizer") is not None:  # without ZeRO
        optimizer = entry(states, "optimizer", "optimizer_state_dict") or states["optimizer"]
        groups = [str(entry(group, "name")) for group in _listed(entry(optimizer, "param_groups"))]
        holders = max(numbers_in(groups, r"ep_size_(\d+)"), default=1)
        files += [f"expp_rank_{rank}_{slice_name}_optim_states.pt" for rank in range(holders)]
    return files


def pipeline_files(all_states: Collection[dict[str, Any]], present: Collection[str]) -> list[str]:
    """Only ZeRO records the weights' names, and so which layers have any."""
    found = [match for match in map(_PIPELINE_LAYER.fullmatch, present) if match]
    layers = {int(match[1]) for match in found}
    for states in all_states:
        if states.get("module", "") is None:  # the layers are in files of their own
            groups = [*_listed(states.get("param_shapes")), states.get("buffer_names")]
            names = [str(name) for each in groups if isinstance(each, dict | list) for name in each]
            layers.update(numbers_in(names, r"(\d+)\..+"))
    endings = sorted({match[2] for match in found}) or ["-model_states.pt"]  # by tensor slice
    return [f"layer_{layer:02}{ending}" for layer in sorted(layers) for ending in endings]


def _swapped_name(tensor: Any) -> str | None:
    """A tensor that is on NVMe is saved empty, with the name of its file as an attribute."""
    match tensor:
        case Inert(arguments=(_, _, (_, _, (0,), *_), {"ds_id": str(name)})):
            return f"{name}.tensor.swp"
    return None


def _partition_sizes(states: dict[str, Any]) -> Iterator[int]:
    """The elements that one rank holds of each of ZeRO-3's sub-groups."""
    for group in _listed(states.get("param_shapes")):
        shapes = group.values() if isinstance(group, dict) else ()
        sizes = (each.arguments[0] for each in shapes if isinstance(each, Inert) and each.arguments)
        yield sum(math.ceil(math.prod(size) / states["dp_world_size"]) for size in sizes)


def swapped_sizes_bytes(states: dict[str, Any], shard: Any) -> dict[str, int]:
    """The least size of each NVMe file of a rank. `shard` is the outline of its optimizer's."""
    config = states.get("ds_config")  # or the path of one
    is_wide = isinstance(config, dict) and not any(entry(config, *keys) for keys in _NARROW_MASTERS)
    masters = _listed(entry(shard, "optimizer_state_dict", "fp32_flat_groups"))
    sizes_bytes = {}
    for master, elements in zip(masters, _partition_sizes(states), strict=False):
        if name := _swapped_name(master):
            blocks = math.ceil(elements * (4 if is_wide else 2) / _NVME_ALIGNMENT_BYTES)
            sizes_bytes[name] = blocks * _NVME_ALIGNMENT_BYTES
    moments = entry(shard, "optimizer_state_dict", "optimizer_state_dict", "state")
    for state in moments.values() if isinstance(moments, dict) else ():
        for name in filter(None, map(_swapped_name, state.values())):
            sizes_bytes[name] = sizes_bytes.get(name.rpartition("-")[2], 0)
    return sizes_bytes
