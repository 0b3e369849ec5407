"""From a model's name, as `from_pretrained` takes it, to its size, by the best evidence at hand."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import msgspec

from safelaunch.documents import as_mapping, read_json, read_text
from safelaunch.errors import UsageError
from safelaunch.job.installed import expand_home
from safelaunch.job.model import hub
from safelaunch.job.model.architecture import model_from_config
from safelaunch.job.model.weights import (
    Tensor,
    group_tensors,
    is_mappable,
    main_dtype,
    read_header,
    read_pickled,
)
from safelaunch.job.options import Options
from safelaunch.job.policy import BYTES_PER_PARAMETER, Model
from safelaunch.protocol.debug import log_swallowed, suppress
from safelaunch.sizes import MIB

MAX_MODEL_CONFIG_BYTES = 4 * MIB  # a classifier's config lists every label
MAX_INDEX_BYTES = 32 * MIB
# In the order in which the libraries look. A folder often holds the same weights twice.
_WEIGHT_FILES = (
    "model.safetensors",
    "diffusion_pytorch_model.safetensors",
    "pytorch_model.bin",
    "diffusion_pytorch_model.bin",
)
WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth")


class _Totals(msgspec.Struct):
    total_size: float = 0
    total_parameters: float = 0


class _Index(msgspec.Struct):
    weight_map: dict[str, str]
    metadata: _Totals = msgspec.field(default_factory=_Totals)


def _read_index(path: Path) -> tuple[list[Path], _Totals]:
    try:
        index = msgspec.json.decode(read_text(path, MAX_INDEX_BYTES), type=_Index, strict=False)
    except (msgspec.DecodeError, RecursionError) as error:
        raise UsageError(f"{path}: not an index of weights: {error}") from None
    return [path.parent / name for name in sorted(set(index.weight_map.values()))], index.metadata


def _weight_files(folder: Path) -> tuple[list[Path], _Totals]:
    for name in _WEIGHT_FILES:
        if os.path.isfile(folder / name):
            return [folder / name], _Totals()
        if os.path.isfile(index := folder / f"{name}.index.json"):
            return _read_index(index)
    for pattern in ("model-*-of-*.safetensors", "*.safetensors", "pytorch_model*.bin"):
        if files := sorted(path for path in folder.glob(pattern) if "adapter" not in path.name):
            promised = files[0].stem.rpartition("-of-")[2]
            whole = not promised.isdecimal() or int(promised) == len(files)
            return files if whole else [], _Totals()
    return [], _Totals()


def _with_weights(model: Model, files: list[Path], where: str) -> Model:
    tensors: dict[str, Tensor] = {}
    pickled, mappable = files[0].suffix != ".safetensors", True
    for path in files:
        if pickled:
            tensors |= read_pickled(path)
            mappable &= is_mappable(path)
        else:
            tensors |= read_header(path)
    groups = group_tensors(tensors, model.stored_bits)
    if not (parameters := sum(max(group.parameters, 0) for group in groups)):
        return model
    return replace(
        model,
        parameters=parameters,
        source=f"the {'.bin files' if pickled else 'safetensors headers'} in {where}",
        exact=True,
        stored_dtype=main_dtype(tensors) or model.stored_dtype,
        pickled=pickled,
        mappable=mappable,
        largest_file_bytes=max(path.stat().st_size for path in files),
        # Packed shapes are not the layers' shapes.
        tensors=model.tensors if model.stored_bits and model.tensors else groups,
    )


def _with_totals(model: Model, totals: _Totals, where: str) -> Model:
    parameters = totals.total_parameters
    if not parameters and model.stored_dtype and not model.stored_bits:
        parameters = totals.total_size / BYTES_PER_PARAMETER[model.stored_dtype]
    if not 1 <= parameters < 2**60:
        return model
    return replace(model, parameters=int(parameters), source=f"the index of weights in {where}")


def _size_pipeline(folder: Path, where: str, problems: list[str]) -> Model | None:
    """A diffusers pipeline keeps each of its models in a folder of its own."""
    folders = sorted(config.parent for config in folder.glob("*/config.json"))
    parts = [part for path in folders if (part := _size_one(path, where, problems))]
    if not parts:
        return None
    largest = max(parts, key=lambda part: part.parameters)
    return replace(largest, parameters=sum(part.parameters for part in parts), is_pipeline=True)


def _size_one(path: Path, where: str, problems: list[str]) -> Model | None:
    is_weights = path.suffix in WEIGHT_SUFFIXES and os.path.isfile(path)
    folder = path.parent if os.path.isfile(path) else path
    config_path = path if path != folder and not is_weights else folder / "config.json"
    config = Options([])  # a config's odd values are not the user's to mend
    try:
        if os.path.lexists(config_path):
            document = read_json(config_path, MAX_MODEL_CONFIG_BYTES)
            config.add(as_mapping(document, config_path), config_path)
    except UsageError as error:
        log_swallowed()
        problems.append(str(error))
    model = model_from_config(config, f"config.json in {where}")
    try:
        files, totals = ([path], _Totals()) if is_weights else _weight_files(folder)
        model = _with_totals(model, totals, where)
        if files and all(map(os.path.isfile, files)):  # else a download is still to come
            model = _with_weights(model, files, where)
    except (UsageError, OSError) as error:
        log_swallowed()
        problems.append(str(error))
    return model if model.parameters else None


def _size_on_disk(path: Path, where: str, problems: list[str]) -> Model | None:
    """`path` is a model's folder, its config or one file of weights; `where` is its name."""
    if os.path.isfile(path / "model_index.json"):
        return _size_pipeline(path, where, problems)
    return _size_one(path, where, problems)


class ModelName(msgspec.Struct, frozen=True):
    name: str
    revision: str | None = None
    subfolder: str | None = None
    cache_dir: str | None = None
    ask_hub: bool = True


def _base_of_adapter(folder: Path) -> str | None:
    path = folder / "adapter_config.json"
    with suppress(UsageError):
        if not os.path.isfile(folder / "config.json"):
            adapter = Options([]).add(as_mapping(read_json(path), path), path)
            return adapter.text("base_model_name_or_path")
    return None


def _folder(wanted: ModelName, environ: Mapping[str, str], cwd: Path) -> Path | None:
    folder: Path | None = cwd / expand_home(wanted.name, environ)
    if not (folder and os.path.exists(folder)):
        cache = cwd / expand_home(wanted.cache_dir, environ) if wanted.cache_dir else None
        folder = hub.cached_folder(wanted.name, wanted.revision or "main", cache, environ)
    return folder / (wanted.subfolder or "") if folder else None


def size_model(
    wanted: ModelName, environ: Mapping[str, str], cwd: Path, problems: list[str]
) -> Model:
    """Raises UsageError with the reason why the size is not to be had."""
    folder = _folder(wanted, environ, cwd)
    if folder and (base := _base_of_adapter(folder)):
        wanted = ModelName(base, cache_dir=wanted.cache_dir, ask_hub=wanted.ask_hub)
        folder = _folder(wanted, environ, cwd)
    name = wanted.name
    is_local = os.path.exists(cwd / expand_home(name, environ))
    if folder:
        where = name if is_local else f"the Hub cache of {name}"
        if model := _size_on_disk(folder, where, problems):
            return replace(model, name=name)
    if is_local:
        raise UsageError("it holds no weights or config that we can read")
    if not (wanted.ask_hub and hub.is_repository_name(name)) or wanted.subfolder:
        raise UsageError("it is not on disk")
    try:
        described = hub.size_from_hub(name, wanted.revision or "main", environ)
        return replace(described, name=name, is_on_disk=False)
    except UsageError as error:
        raise UsageError(f"it is not on disk, and {error}") from None
