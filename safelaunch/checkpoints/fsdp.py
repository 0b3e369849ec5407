"""FSDP's model and optimizer files, as accelerate writes them for the Trainer and `save_state`."""

import re
from collections.abc import Collection
from pathlib import Path

from safelaunch.checkpoints.distributed import indexed_files
from safelaunch.checkpoints.needs import Needed, Ranks

_WHOLE = re.compile(r"pytorch_model_fsdp(_\d+)?\.bin")
_FOLDER = re.compile(r"(pytorch_model_fsdp|optimizer)_\d+")
_PER_RANK = re.compile(r"((?:pytorch_model_fsdp|optimizer)(?:_\d+)?)_rank\d+\.bin")


def fsdp_files(folder: Path, names: Collection[str], ranks: Ranks) -> Needed | None:
    """None if FSDP did not write this checkpoint."""
    whole = sorted(filter(_WHOLE.fullmatch, names))
    parts = set(filter(_FOLDER.fullmatch, names))
    stems = {match[1] for match in map(_PER_RANK.fullmatch, names) if match}
    if whole:
        return [*whole, "pytorch_model_fsdp.bin", "optimizer.bin"]
    if not parts and not stems:
        return None
    if not parts:
        stems |= {"pytorch_model_fsdp_0", "optimizer_0"}
    elif not stems:  # with both, it is a local state dict beside a sharded optimizer
        parts |= {"pytorch_model_fsdp_0", "optimizer_0"}
    own = [f"{stem}_rank{rank}.bin" for stem in sorted(stems) for rank in ranks.resuming]
    return [*own, *(file for part in sorted(parts) for file in indexed_files(folder, part))]
