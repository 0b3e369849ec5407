"""The parts that the layouts have in common. Each function names the files that a resume reads."""

import json
import re
from collections.abc import Collection
from pathlib import Path

_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_ADAPTERS = ("adapter_model.safetensors", "adapter_model.bin")


class IncompleteError(Exception):
    """Something is missing that has no single file name."""


def numbers_in(names: Collection[str], pattern: str) -> list[int]:
    return [int(match[1]) for name in names if (match := re.fullmatch(pattern, name))]


def weight_files(folder: Path, names: Collection[str]) -> list[str]:
    for name in _WEIGHTS:
        if name in names:
            return [name]
        if (index := f"{name}.index.json") in names:
            try:
                shards = json.loads((folder / index).read_bytes())["weight_map"].values()
                return [index, *sorted(set(map(str, shards)))]
            except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
                raise IncompleteError(f"{index} is cut short or damaged") from error
    # PEFT keeps each adapter but the default one in a folder of its own.
    adapters = [
        str(path.relative_to(folder))
        for name in _ADAPTERS
        for path in (*folder.glob(name), *folder.glob(f"*/{name}"))
    ]
    if not adapters:
        raise IncompleteError("it has no weights")
    return adapters + [str(Path(name).with_name("adapter_config.json")) for name in adapters]


def _zero_files(folder: Path, ranks: int) -> list[str]:
    try:
        tag = (folder / "latest").read_text(errors="replace").strip()
    except OSError as error:
        raise IncompleteError("latest is missing") from error
    if not tag or "\0" in tag or not (folder / tag).is_dir():
        raise IncompleteError("latest names no folder of shards")
    shards = sorted(path.name for path in (folder / tag).glob("*_states.pt"))
    optimizer_shards = sum(name.endswith("optim_states.pt") for name in shards)
    model_shards = len(shards) - optimizer_shards
    is_stage_3 = any(re.match(r"zero_pp_rank_.*model_states", name) for name in shards)
    if model_shards < (ranks if is_stage_3 else 1):
        raise IncompleteError(f"{tag} has model states from {model_shards} of {ranks} ranks")
    # Without ZeRO, the optimizer's state is inside the model states.
    if (optimizer_shards or is_stage_3) and optimizer_shards < ranks:
        raise IncompleteError(
            f"{tag} has optimizer states from {optimizer_shards} of {ranks} ranks"
        )
    return [f"{tag}/{name}" for name in shards]


def engine_files(folder: Path, names: Collection[str], ranks: int) -> list[str] | None:
    """DeepSpeed's or FSDP's model and optimizer files; None if neither wrote this checkpoint."""
    if "latest" in names or "pytorch_model" in names or numbers_in(names, r"global_step(\d+)"):
        return _zero_files(folder, ranks)
    if "pytorch_model_fsdp.bin" in names:
        return ["pytorch_model_fsdp.bin", "optimizer.bin"]
    if "pytorch_model_fsdp_0" in names:
        shards = [".metadata", *(f"__{rank}_0.distcp" for rank in range(ranks))]
        return [
            f"{part}/{name}" for part in ("pytorch_model_fsdp_0", "optimizer_0") for name in shards
        ]
    return None
