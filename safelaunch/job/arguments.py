"""The script's own arguments, and the trainer's YAML or JSON file that they name."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from safelaunch.errors import UsageError
from safelaunch.job.documents import as_mapping, parse_yaml, read_json, read_yaml
from safelaunch.job.options import normal_key

_CONFIG_FLAGS = ("config", "config_file", "config_path", "cfg")
_CONFIG_SUFFIXES = (".yaml", ".yml", ".json")
# Flags that take several words. After any other, a second word is a positional argument.
_LIST_ENDINGS = ("modules", "modules_to_save", "target", "targets", "fsdp", "files")
_SWITCHES = ("use_peft", "use_cpu", "bf16", "fp16", "do_train")


def _takes(key: str, word: str, taken: int) -> bool:
    if key in _SWITCHES and word.lower().endswith((".yaml", ".yml")):
        return False
    return not taken or key.endswith(_LIST_ENDINGS)


def split_arguments(words: Sequence[str]) -> tuple[dict[str, object], list[str]]:
    """Flags and `key=value` overrides by name, and the positional arguments."""
    given: dict[str, list[str]] = {}
    positional: list[str] = []
    key = ""
    for word in words:
        name, equals, value = word.partition("=")
        if word.startswith("--"):
            key = normal_key(name[2:])
            given[key] = [value] if equals else []
        elif key and _takes(key, word, len(given[key])) and not (equals and given[key]):
            given[key].append(word)
        elif equals and name.replace(".", "_").isidentifier():
            key, given[normal_key(name)] = "", [value]
        else:
            positional.append(word)
    values: dict[str, object] = {}
    for key, texts in given.items():
        values[key] = True if not texts else texts[0] if len(texts) == 1 else texts
        if len(texts) == 1 and texts[0].startswith("["):
            with suppress(UsageError):
                values[key] = parse_yaml(texts[0], key)
    # lm-evaluation-harness: --model_args pretrained=NAME,dtype=bfloat16
    for pair in ",".join(given.get("model_args", [])).split(","):
        name, equals, value = pair.partition("=")
        if equals:
            values.setdefault(name, value)
    return values, positional


def trainer_config_path(values: dict[str, object], positional: list[str], cwd: Path) -> Path | None:
    """A name that is no file here may mean something else, as it does to Hydra."""
    for word in (*(values.get(flag) for flag in _CONFIG_FLAGS), *positional):
        is_config = isinstance(word, str) and word.lower().endswith(_CONFIG_SUFFIXES)
        if is_config and os.path.isfile(cwd / str(word)):
            return cwd / str(word)
    return None


def read_trainer_config(path: Path) -> dict[str, object]:
    return as_mapping(read_json(path) if path.suffix.lower() == ".json" else read_yaml(path), path)
