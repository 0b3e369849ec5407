"""A model named on the Hugging Face Hub: its folder in the cache, or its metadata."""

import os
import re
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import msgspec

from safelaunch.documents import as_mapping, parse_json, read_text
from safelaunch.errors import UsageError
from safelaunch.job.installed import expand_home, huggingface_home
from safelaunch.job.model.architecture import model_from_config
from safelaunch.job.model.weights import DTYPE_NAMES
from safelaunch.job.options import Options
from safelaunch.job.policy import Model
from safelaunch.protocol.debug import log, suppress

# We ask only about a model that is not on disk, so the job is about to spend longer fetching it.
TIMEOUT_SECONDS = 1.5
IMPORT_SECONDS = 3.5  # on top, for `huggingface_hub`, which takes 0.3 s from a local disk
_REPOSITORY = re.compile(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)
_CACHE_VARIABLES = ("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "TRANSFORMERS_CACHE")


class _Answer(msgspec.Struct):
    is_offline: bool = False
    timed_out: bool = False
    safetensors: dict[str, object] = msgspec.field(default_factory=dict)
    config_text: str = ""
    error: str = "none is listed"  # why there is no size


def is_repository_name(name: str) -> bool:
    return bool(_REPOSITORY.fullmatch(name))


def cached_folder(
    name: str, revision: str, cache_dir: Path | None, environ: Mapping[str, str]
) -> Path | None:
    """Without `huggingface_hub`, whose import would slow every launch of a cached model."""
    named = (Path(expand_home(environ[key], environ)) for key in _CACHE_VARIABLES if key in environ)
    for cache in filter(None, (cache_dir, *named, huggingface_home(environ) / "hub")):
        repository = cache / f"models--{name.replace('/', '--')}"
        commit = revision
        with suppress(UsageError):
            commit = read_text(repository / "refs" / revision).strip()
        if os.path.isdir(snapshot := repository / "snapshots" / commit):
            return snapshot
    return None


def _ask(name: str, revision: str, environ: Mapping[str, str]) -> _Answer:
    script = Path(__file__).with_name("hub_request.py")
    try:
        result = subprocess.run(
            [sys.executable, script, name, revision, str(TIMEOUT_SECONDS)],
            # Telemetry would make a request of its own before ours.
            env={**environ, "HF_HUB_DISABLE_TELEMETRY": "1"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=IMPORT_SECONDS + TIMEOUT_SECONDS,
        )
        if result.stderr:
            log(f"asking the Hub about {name}: {result.stderr.decode(errors='replace')}")
        return msgspec.json.decode(result.stdout, type=_Answer)
    except subprocess.TimeoutExpired:
        limit = f"{IMPORT_SECONDS + TIMEOUT_SECONDS} s"
        raise UsageError(f"the Hub could not be asked within {limit}") from None
    except (OSError, ValueError, msgspec.DecodeError):
        raise UsageError("the Hub could not be asked") from None


def size_from_hub(name: str, revision: str, environ: Mapping[str, str]) -> Model:
    """Raises UsageError, with the reason, when the Hub cannot tell us."""
    answer = _ask(name, revision, environ)
    if answer.is_offline:
        raise UsageError("offline mode is on")
    if answer.timed_out:
        raise UsageError(f"the Hub did not answer in {TIMEOUT_SECONDS} s")
    metadata, config = Options([]).add(answer.safetensors, name), Options([])
    with suppress(UsageError):
        config.add(as_mapping(parse_json(answer.config_text, name), name), name)

    model = model_from_config(config, f"config.json of {name} on the Hub")
    total = metadata.count("total", least=1)
    # For a quantised model the Hub may count packed words, so the config says more.
    if total and not (model.stored_bits and model.parameters):
        counts = {
            dtype: metadata.count(f"parameters.{code.lower()}") or 0
            for code, dtype in DTYPE_NAMES.items()
        }
        dtype = max(counts, key=counts.__getitem__) if any(counts.values()) else model.stored_dtype
        source = f"the Hub's metadata for {name}"
        return replace(model, parameters=total, source=source, exact=True, stored_dtype=dtype)
    if not model.parameters:
        raise UsageError(f"the Hub gave no size ({answer.error})")
    return model
