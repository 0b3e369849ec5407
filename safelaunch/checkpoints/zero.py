"""DeepSpeed's files, in a folder that is named by its tag."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safelaunch.checkpoints.files import file_problem
from safelaunch.checkpoints.needs import IncompleteError, Needed, Ranks
from safelaunch.checkpoints.outline import read_outline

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


def _swapped_files(folder: Path, tag: str, states: dict[str, Any], ranks: Ranks) -> list[str]:
    """An optimizer on NVMe is saved as a copy of each rank's swap folder."""
    config = states.get("ds_config")  # or the path of one
    zero = config.get("zero_optimization") if isinstance(config, dict) else None
    offload = zero.get("offload_optimizer") if isinstance(zero, dict) else None
    top = folder / tag / "offloaded_tensors"
    if not top.is_dir() and not (isinstance(offload, dict) and offload.get("device") == "nvme"):
        return []
    files = [path.relative_to(folder / tag) for path in top.rglob("*") if path.is_file()]
    if (savers := len({path.parts[1] for path in files})) < len(ranks.resuming):
        raise IncompleteError(f"{tag} has NVMe files from {savers} of {len(ranks.resuming)} ranks")
    return sorted(map(str, files))


def world_size(folder: Path, tag: str) -> int:
    """1 if the files do not say."""
    try:
        _, states = _model_states(folder, tag)
    except IncompleteError:
        return 1
    return int(states["dp_world_size"])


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
    shard_names = [f"mp_rank_{number:02}" for number in range(slices)]
    prefixes = [f"zero_pp_rank_{rank}_" for rank in holders] if is_stage_3 else [""]
    files = [f"{prefix}{shard}_model_states.pt" for prefix in prefixes for shard in shard_names]
    if has_optimizer_shards:
        # Each rank reads one, but DeepSpeed refuses to load unless it sees them all.
        width = "bf16_" * any(each.startswith("bf16_") for each in present)
        files += [
            f"{width}zero_pp_rank_{rank}_{shard}_optim_states.pt"
            for rank in range(copies)
            for shard in shard_names
        ]
    # Experts and pipeline layers have files of their own.
    files += [each for each in present if each.startswith(("layer_", "expp_rank_"))]
    files += _swapped_files(folder, tag, states, ranks)
    return Shards([f"{tag}/{file}" for file in files], states.get("lr_scheduler") is not None)
