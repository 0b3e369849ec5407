"""The layout that transformers' Trainer writes, with full weights or PEFT adapters."""

from collections.abc import Collection
from pathlib import Path

from safelaunch.checkpoints.layouts import zero
from safelaunch.checkpoints.layouts.distributed import fsdp_files
from safelaunch.checkpoints.layouts.needs import (
    IncompleteError,
    Needed,
    Ranks,
    numbers_in,
    weight_files,
)
from safelaunch.checkpoints.layouts.outline import pickled_integer

_READ_IF_PRESENT = ("config.json", "training_args.bin", "scheduler.pt", "scaler.pt")


def matches(folder: Path, names: Collection[str]) -> bool:
    has_state = "optimizer.pt" in names and "scheduler.pt" in names and "training_args.bin" in names
    return (
        has_state
        or any(name.startswith("rng_state") for name in names)
        or (
            bool(numbers_in([folder.name], r"checkpoint-(\d+)"))
            and not {"random_states_0.pkl", "scheduler.bin"} & set(names)
        )
    )


def count_ranks(folder: Path, names: Collection[str]) -> int:
    if "rng_state.pth" in names:
        return 1
    # A numbered file means at least two ranks; only the arguments tell whether the last is there.
    from_files = [max(2, rank + 1) for rank in numbers_in(names, r"rng_state_(\d+)\.pth")]
    from_arguments = pickled_integer(folder / "training_args.bin", "num_processes") or 1
    return max(from_arguments, 1, *from_files)


def _model_and_optimizer(folder: Path, names: Collection[str], ranks: Ranks) -> Needed:
    if "latest" in names or zero.tags_in(names):
        shards = zero.shards_of(folder, zero.latest_tag(folder), ranks)
        return shards.files if shards.has_scheduler else [*shards.files, "scheduler.pt"]
    if needed := fsdp_files(folder, names, ranks):
        return [*needed, "scheduler.pt"]
    if "optimizer.bin" in names:
        return ["pytorch_model_fsdp.bin"]
    needed = [*weight_files(folder, names, not ranks.any_weights), "optimizer.pt", "scheduler.pt"]
    if "trainer_state.json" in names and not {"optimizer.pt", "scheduler.pt"} & set(names):
        raise IncompleteError("it has no optimizer state, as with save_only_model")
    return needed


def needed_files(folder: Path, names: Collection[str], ranks: Ranks) -> Needed:
    if "checkpoint-is-incomplete.txt" in names:
        raise IncompleteError("transformers marked it incomplete")
    needed = _model_and_optimizer(folder, names, ranks)
    random_states = [f"rng_state_{rank}.pth" for rank in ranks.resuming]
    needed += random_states if ranks.count > 1 else ["rng_state.pth"]
    return [*needed, "trainer_state.json", *(name for name in _READ_IF_PRESENT if name in names)]
