"""DeepSpeed's files, in a folder that is named by its tag."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safelaunch.checkpoints import zero_parts
from safelaunch.checkpoints.files import Piece, file_problem
from safelaunch.checkpoints.needs import IncompleteError, Indexed, Needed, Ranks
from safelaunch.checkpoints.outline import entry, read_outline

_TAG = re.compile(r"global_step\d+|pytorch_model(_\d+)?")
_MODEL_STATES = re.compile(r"(zero_pp_rank_\d+_)?mp_rank_\d+_model_states\.pt")


@dataclass(frozen=True)
class Shards:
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
    sizes_bytes = zero_parts.swapped_sizes_bytes(states, read_outline(shard)) if shard else {}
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
    files = [file for name in states for file in zero_parts.expert_files(states[name], name)]
    return files + zero_parts.pipeline_files(states.values(), _states_in(shard_folder))


def world_size(folder: Path, tag: str) -> int:
    """1 if the files do not say."""
    try:
        _, states = _model_states(folder, tag)
    except IncompleteError:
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
