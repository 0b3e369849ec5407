"""The layout that accelerate's `save_state` writes. It has no marker of completion."""

import re
from collections.abc import Collection
from pathlib import Path

from safelaunch.checkpoints.layouts import distributed, zero
from safelaunch.checkpoints.layouts.distributed import fsdp_files
from safelaunch.checkpoints.layouts.needs import Needed, Ranks, names_in, numbers_in, weight_files

FILE_NAME = re.compile(
    r"(model|pytorch_model|optimizer|scheduler|sampler|dl_state_dict|scaler|random_states"
    r"|custom_checkpoint)(_\d+)?\.(safetensors|bin|pt|pkl)"
)


def matches(folder: Path, names: Collection[str]) -> bool:
    if numbers_in(names, r"random_states_(\d+)\.pkl") or "scheduler.bin" in names:
        return True
    return "optimizer.bin" in names and not {"training_args.bin", "trainer_state.json"} & set(names)


def recorded_ranks(folder: Path) -> int:
    """As an engine's shards show them. 1 without any, since nothing else records the number."""
    shards = numbers_in(names_in(folder / "optimizer_0"), r"__(\d+)_0\.distcp")
    return max(max(shards, default=0) + 1, zero.world_size(folder, "pytorch_model"))


def count_ranks(folder: Path, names: Collection[str]) -> int:
    numbers = numbers_in(names, r"random_states_(\d+)\.pkl")
    return max(max(numbers, default=0) + 1, recorded_ranks(folder))


def _model_and_optimizer(folder: Path, names: Collection[str], ranks: Ranks) -> Needed:
    if "latest" in names or zero.tags_in(names):
        # `load_state` goes by its own tags, one for each model. Rank 0 writes `latest` last.
        tags = {"pytorch_model", *zero.tags_in(names)}
        if 0 in ranks.resuming:
            tags.add(zero.latest_tag(folder))
        return [file for tag in sorted(tags) for file in zero.shards_of(folder, tag, ranks).files]
    if needed := fsdp_files(folder, names, ranks):
        return needed
    if shards := distributed.added_files(folder, names):  # of a model that the script saves itself
        return [*shards]
    weights = weight_files(folder, names, not ranks.any_weights)
    return [*weights, *(["optimizer.bin"] if "scheduler.bin" in names else [])]


def needed_files(folder: Path, names: Collection[str], ranks: Ranks) -> Needed:
    needed = _model_and_optimizer(folder, names, ranks)
    needed += [f"random_states_{rank}.pkl" for rank in ranks.resuming]
    common = (name for name in names if FILE_NAME.fullmatch(name) and "random_states" not in name)
    return [*needed, *sorted(common)]
