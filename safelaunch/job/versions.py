"""Pairs of installed libraries under which a job saves checkpoints that it cannot load."""

from collections.abc import Iterator, Mapping

_LOADS_ONLY_WEIGHTS_FROM = (2, 6)  # torch
_REFUSES_OLDER_TORCH_FROM = (4, 52)  # transformers
_LOADS_ITS_OWN_CLASSES_FROM = (0, 16)  # DeepSpeed
_LOAD_ANYTHING = "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"


def _text(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))


def obstacles_to_resuming(
    versions: Mapping[str, tuple[int, ...]],
    environ: Mapping[str, str],
    *,
    may_use_trainer: bool,
    uses_deepspeed: bool,
) -> Iterator[str]:
    """A library that is not installed here gives none."""
    if not (torch := versions.get("torch")):
        return
    transformers, deepspeed = versions.get("transformers", ()), versions.get("deepspeed", ())
    loads_anything = environ.get(_LOAD_ANYTHING, "").lower() in ("1", "y", "yes", "true")
    if torch < _LOADS_ONLY_WEIGHTS_FROM:
        if may_use_trainer and transformers >= _REFUSES_OLDER_TORCH_FROM:
            yield (
                f"a Trainer cannot resume here: transformers {_text(transformers)} loads no "
                f"checkpoint on torch {_text(torch)}; install "
                f"torch>={_text(_LOADS_ONLY_WEIGHTS_FROM)} or "
                f"transformers<{_text(_REFUSES_OLDER_TORCH_FROM)}"
            )
    elif uses_deepspeed and () < deepspeed < _LOADS_ITS_OWN_CLASSES_FROM and not loads_anything:
        yield (
            f"this job cannot resume: torch {_text(torch)} refuses the checkpoints of DeepSpeed "
            f"{_text(deepspeed)}; install deepspeed>={_text(_LOADS_ITS_OWN_CLASSES_FROM)}, or "
            f"set {_LOAD_ANYTHING}=1"
        )
