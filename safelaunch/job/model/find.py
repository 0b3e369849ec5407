"""From a model's name, as the script would pass it to `from_pretrained`, to its size."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from safelaunch.errors import UsageError
from safelaunch.job.documents import as_mapping, read_json
from safelaunch.job.installed import expand_home
from safelaunch.job.model import hub
from safelaunch.job.model.folder import size_on_disk
from safelaunch.job.options import Options
from safelaunch.policy.job import Model


@dataclass(frozen=True)
class ModelName:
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
        if model := size_on_disk(folder, where, problems):
            return replace(model, name=name)
    if is_local:
        raise UsageError("it holds no weights or config that we can read")
    if not (wanted.ask_hub and hub.is_repository_name(name)) or wanted.subfolder:
        raise UsageError("it is not on disk")
    try:
        return replace(hub.size_from_hub(name, wanted.revision or "main", environ), name=name)
    except UsageError as error:
        raise UsageError(f"it is not on disk, and {error}") from None
