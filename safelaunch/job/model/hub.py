"""A model named on the Hugging Face Hub: its folder in the cache, or its metadata."""

import json
import os
import re
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from urllib.parse import quote

from safelaunch.errors import UsageError
from safelaunch.job.documents import as_mapping, parse_json, read_text
from safelaunch.job.installed import expand_home, huggingface_home
from safelaunch.job.model.folder import model_from_config
from safelaunch.job.model.tensors import DTYPE_NAMES
from safelaunch.job.options import Options
from safelaunch.policy.job import Model

# We ask only about a model that is not on disk, so the job is about to spend longer fetching it.
TIMEOUT_SECONDS = 1.5
_REPOSITORY = re.compile(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)
_CACHE_VARIABLES = ("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "TRANSFORMERS_CACHE")


def is_repository_name(name: str) -> bool:
    return bool(_REPOSITORY.fullmatch(name))


def _is_on(environ: Mapping[str, str], *names: str) -> bool:
    return any(environ.get(name, "").upper() in ("1", "ON", "YES", "TRUE") for name in names)


def cached_folder(
    name: str, revision: str, cache_dir: Path | None, environ: Mapping[str, str]
) -> Path | None:
    named = (Path(expand_home(environ[key], environ)) for key in _CACHE_VARIABLES if key in environ)
    for cache in filter(None, (cache_dir, *named, huggingface_home(environ) / "hub")):
        repository = cache / f"models--{name.replace('/', '--')}"
        commit = revision
        with suppress(UsageError):
            commit = read_text(repository / "refs" / revision).strip()
        if os.path.isdir(snapshot := repository / "snapshots" / commit):
            return snapshot
    return None


def _token(environ: Mapping[str, str]) -> str:
    if _is_on(environ, "HF_HUB_DISABLE_IMPLICIT_TOKEN"):
        return ""
    token = environ.get("HF_TOKEN") or environ.get("HUGGING_FACE_HUB_TOKEN") or ""
    with suppress(UsageError):
        path = environ.get("HF_TOKEN_PATH") or huggingface_home(environ) / "token"
        token = token or read_text(Path(path))
    return token.strip()


def _fetch(urls: list[str], environ: Mapping[str, str]) -> list[dict[str, str]]:
    command = [sys.executable, "-I", "-S", str(Path(__file__).with_name("hub_request.py")), *urls]
    try:
        answer = subprocess.run(
            command,
            env={**environ, "HF_TOKEN": _token(environ)},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=TIMEOUT_SECONDS,
        )
        return list(json.loads(answer.stdout))
    except subprocess.TimeoutExpired:
        raise UsageError(f"the Hub did not answer in {TIMEOUT_SECONDS} s") from None
    except (OSError, ValueError):
        raise UsageError("the Hub could not be asked") from None


def size_from_hub(name: str, revision: str, environ: Mapping[str, str]) -> Model:
    """Raises UsageError, with the reason, when the Hub cannot tell us."""
    if _is_on(environ, "HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"):
        raise UsageError("offline mode is on")
    endpoint = (environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")
    version = quote(revision, safe="")
    at_revision = "" if revision == "main" else f"/revision/{version}"
    urls = [
        f"{endpoint}/api/models/{name}{at_revision}",
        f"{endpoint}/{name}/resolve/{version}/config.json",
    ]
    answers = _fetch(urls, environ)
    metadata, config = Options([]), Options([])
    for options, answer in zip((metadata, config), answers, strict=True):
        with suppress(UsageError):
            options.add(as_mapping(parse_json(answer.get("text", ""), name), name), name)

    model = model_from_config(config, f"config.json of {name} on the Hub")
    total = metadata.count("safetensors.total", least=1)
    # For a quantised model the Hub may count packed words, so the config says more.
    if total and not (model.stored_bits and model.parameters):
        counts = {
            dtype: metadata.count(f"safetensors.parameters.{code.lower()}") or 0
            for code, dtype in DTYPE_NAMES.items()
        }
        dtype = max(counts, key=counts.__getitem__) if any(counts.values()) else model.stored_dtype
        source = f"the Hub's metadata for {name}"
        return replace(model, parameters=total, source=source, exact=True, stored_dtype=dtype)
    if not model.parameters:
        raise UsageError(f"the Hub gave no size ({answers[0].get('error', 'none is listed')})")
    return model
