"""The layout that accelerate's `save_state` writes. It has no marker of completion."""

import re
from collections.abc import Collection
from pathlib import Path

from safelaunch.checkpoints.needs import engine_files, numbers_in, weight_files

FILE_NAME = re.compile(
    r"(model|pytorch_model|optimizer|scheduler|sampler|dl_state_dict|scaler|random_states"
    r"|custom_checkpoint)(_\d+)?\.(safetensors|bin|pt|pkl)"
)


def matches(folder: Path, names: Collection[str]) -> bool:
    if numbers_in(names, r"random_states_(\d+)\.pkl") or "scheduler.bin" in names:
        return True
    return "optimizer.bin" in names and "training_args.bin" not in names


def count_ranks(folder: Path, names: Collection[str]) -> int:
    return max(numbers_in(names, r"random_states_(\d+)\.pkl"), default=0) + 1


def needed_files(folder: Path, names: Collection[str], ranks: int) -> list[str]:
    needed = engine_files(folder, names, ranks) or weight_files(folder, names)
    if "scheduler.bin" in names and "latest" not in names and "optimizer_0" not in names:
        needed.append("optimizer.bin")
    needed += [f"random_states_{rank}.pkl" for rank in range(ranks)]
    return needed + sorted(filter(FILE_NAME.fullmatch, names))
