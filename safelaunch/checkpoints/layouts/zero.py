"""DeepSpeed's files, in a folder that is named by its tag.

Each function takes outlines of the states. What it cannot make sense of implies nothing.
"""

import math
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from msgspec import Struct

from safelaunch.checkpoints.layouts.files import Piece, file_problem
from safelaunch.checkpoints.layouts.needs import IncompleteError, Indexed, Needed, Ranks, numbers_in
from safelaunch.checkpoints.layouts.outline import Inert, entry, read_outline
from safelaunch.protocol.debug import log_swallowed

_PIPELINE_LAYER = re.compile(r"layer_(\d+)(-.*model_states\.pt)")
_NVME_ALIGNMENT_BYTES = 1024  # or a multiple of it, with several threads for each request
_NARROW_MASTERS = (
    ("bf16", "bf16_master_weights_and_grads"),
    ("fp16", "fp16_master_weights_and_grads"),
)

_TAG = re.compile(r"global_step\d+|pytorch_model(_\d+)?")
_MODEL_STATES = re.compile(r"(zero_pp_rank_\d+_)?mp_rank_\d+_model_states\.pt")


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


class Shards(Struct, frozen=True):
    files: Needed
    has_scheduler: bool


def tags_in(names: Collection[str]) -> list[str]:
    return sorted(filter(_TAG.fullmatch, names))


def latest_tag(folder: Path) -> str:
    try:
        tag = (folder / "latest").read_text(errors="replace").strip()
    except OSError as error:
        raise IncompleteError("latest is missing") from error
    if not tag or "\0" in tag or not (folder / tag).is_dir():
        raise IncompleteError("latest names no folder of shards")
    return tag


def _states_in(shard_folder: Path) -> list[str]:
    return sorted(path.name for path in shard_folder.glob("*_states.pt"))


def _model_states(folder: Path, tag: str) -> tuple[str, dict[str, Any]]:
    """Any one of them says how the job was divided."""
    name = next(filter(_MODEL_STATES.fullmatch, _states_in(folder / tag)), None)
    if name is None:
        raise IncompleteError(f"{tag} has no model states")
    states = read_outline(folder / tag / name)
    if not isinstance(states, dict) or not isinstance(states.get("dp_world_size"), int):
        problem = file_problem(folder / tag / name) or "is not DeepSpeed's"
        raise IncompleteError(f"{tag}/{name} {problem}")
    return name, states


def _nvme_files(
    folder: Path, tag: str, states: dict[str, Any], ranks: Ranks, shard: Path | None
) -> Needed:
    """An optimizer on NVMe is saved as a copy of each rank's swap folder.

    `shard` is one rank's optimizer file, if all ranks have files of the same names and sizes.
    """
    top = folder / tag / "offloaded_tensors"
    device = entry(states, "ds_config", "zero_optimization", "offload_optimizer", "device")
    if not top.is_dir() and device != "nvme":
        return []
    homes = sorted(top.glob("rank*"))
    if not homes and any(top.glob("*")):  # before each rank had a folder of its own
        homes = [top]
    elif len(homes) < len(ranks.resuming):
        raise IncompleteError(
            f"{tag} has NVMe files from {len(homes)} of {len(ranks.resuming)} ranks"
        )
    sizes_bytes = swapped_sizes_bytes(states, read_outline(shard)) if shard else {}
    if not sizes_bytes:
        return [str(path.relative_to(folder)) for path in sorted(top.rglob("*.swp"))]
    return [
        Indexed(str((home / name).relative_to(folder)), (Piece(0, size_bytes, is_zip=False),))
        for home in homes
        for name, size_bytes in sizes_bytes.items()
    ]


def _experts_and_layers(shard_folder: Path, slice_names: list[str]) -> list[str]:
    """They have files of their own, except under ZeRO-3."""
    outlines = {
        name: read_outline(shard_folder / f"{name}_model_states.pt") for name in slice_names
    }
    states = {name: each for name, each in outlines.items() if isinstance(each, dict)}
    files = [file for name in states for file in expert_files(states[name], name)]
    return files + pipeline_files(states.values(), _states_in(shard_folder))


def world_size(folder: Path, tag: str) -> int:
    """1 if the files do not say."""
    try:
        _, states = _model_states(folder, tag)
    except IncompleteError:
        log_swallowed()
        return 1
    return int(states["dp_world_size"] * (states.get("mp_world_size") or 1))


def shards_of(folder: Path, tag: str, ranks: Ranks) -> Shards:
    present = _states_in(folder / tag)
    name, states = _model_states(folder, tag)
    copies, slices = states["dp_world_size"], states.get("mp_world_size") or 1
    is_stage_3 = name.startswith("zero_pp_rank")
    has_optimizer_shards = states.get("param_shapes") is not None
    # Only in plain data parallelism is a rank's number also that of its shard.
    if slices == 1 and ranks.only is not None and is_stage_3:
        holders = [rank for rank in range(copies) if rank in ranks.only]
    else:
        holders = list(range(copies))
    slice_names = [f"mp_rank_{number:02}" for number in range(slices)]
    prefixes = [f"zero_pp_rank_{rank}_" for rank in holders] if is_stage_3 else [""]
    files = [f"{prefix}{each}_model_states.pt" for prefix in prefixes for each in slice_names]
    shard = None
    if has_optimizer_shards:
        # Each rank reads one, but DeepSpeed refuses to load unless it sees them all.
        width = "bf16_" * any(each.startswith("bf16_") for each in present)
        files += [
            f"{width}zero_pp_rank_{rank}_{each}_optim_states.pt"
            for rank in range(copies)
            for each in slice_names
        ]
        shard = folder / tag / files[-1] if slices == 1 else None
    files += [each for each in present if each.startswith(("layer_", "expp_rank_"))]
    files += _experts_and_layers(folder / tag, slice_names)
    needed: Needed = [f"{tag}/{file}" for file in files]
    needed += _nvme_files(folder, tag, states, ranks, shard)
    return Shards(needed, states.get("lr_scheduler") is not None)
