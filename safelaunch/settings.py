"""Our own settings. Precedence: flag, SAFELAUNCH_* variable, settings file, default."""

import json
import math
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from safelaunch.causes import RETRY_ON_ANY
from safelaunch.errors import UsageError, did_you_mean
from safelaunch.protocol.debug import log_swallowed, suppress
from safelaunch.remedies.row import ALL_PHASES
from safelaunch.remedies.table import REMEDIED_CAUSES, REMEDIES, SHARE_WEIGHTS, OwnRemedy, Table
from safelaunch.sizes import GIB, parse_count, parse_size

_KEYS = ("name", "args", "env", "causes", "phases")

LAUNCHERS = ("accelerate", "torchrun", "deepspeed", "none")
DEFAULT_RETRIES = 5
DEFAULT_SETTINGS_FILE = "safelaunch.yaml"
_SECONDS_BY_UNIT = {"s": 1, "m": 60, "h": 3600, "d": 86_400}
_TRUTH = {"1": True, "true": True, "yes": True, "on": True}


def _among(words: list[str], known: Collection[str], what: str) -> frozenset[str]:
    for word in words:
        if word not in known:
            hint = did_you_mean(word, known) or f"; they are {', '.join(sorted(known))}"
            raise ValueError(f"{word!r} is no {what}{hint}")
    return frozenset(words)


def _word(value: Any) -> str:
    if value is None or isinstance(value, dict | list) or "\0" in str(value):
        raise ValueError(f"{value!r} is not a word")
    return str(value).lower() if isinstance(value, bool) else str(value)


def _names(value: Any) -> list[str]:
    words = map(_word, value) if isinstance(value, list) else _word(value).replace(",", " ").split()
    return [word.strip().lower().replace("-", "_") for word in words]


def parse_remedy_names(text: str) -> frozenset[str]:
    names = _names(json.loads(text) if text.startswith("[") else text)
    known = {row.name for row in REMEDIES}
    return frozenset(known) if names == ["all"] else _among(names, known, "remedy")


def _own_remedy(number: int, entry: Any) -> OwnRemedy:
    import shlex

    if not isinstance(entry, dict):
        raise ValueError(f"entry {number} must have `args` or `env`")
    _among(list(entry), _KEYS, "key of a remedy")
    args, env = entry.get("args") or [], entry.get("env") or {}
    if not isinstance(env, dict) or any("=" in name or not name for name in env):
        raise ValueError(f"entry {number}: `env` must hold `NAME: value` lines")
    if not (args or env):
        raise ValueError(f"entry {number} must have `args` or `env`")
    default = OwnRemedy("")
    return OwnRemedy(
        name=_word(entry.get("name") or number),
        args=tuple(map(_word, args) if isinstance(args, list) else shlex.split(_word(args))),
        env=tuple((_word(name), _word(value)) for name, value in env.items()),
        causes=_among(_names(entry.get("causes") or []), REMEDIED_CAUSES, "cause with remedies")
        or default.causes,
        phases=_among(_names(entry.get("phases") or []), ALL_PHASES, "phase") or default.phases,
    )


def parse_own_remedies(text: str) -> tuple[OwnRemedy, ...]:
    try:
        entries = json.loads(text)
    except ValueError:
        log_swallowed()
        entries = None
    if not isinstance(entries, list):
        raise ValueError("expected a list of remedies, each with `args` or `env`")
    remedies = tuple(_own_remedy(number, entry) for number, entry in enumerate(entries, 1))
    if len({each.name for each in remedies}) < len(remedies):
        raise ValueError("two remedies have the same name")
    return remedies


_TRUTH |= {"0": False, "false": False, "no": False, "off": False}


def _one_of(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text.lower() not in choices:
            raise ValueError(f"{text!r} is not one of {', '.join(choices)}")
        return text.lower()

    return parse


def _switch(text: str) -> bool:
    if text.lower() not in _TRUTH:
        raise ValueError(f"{text!r} is neither true nor false")
    return _TRUTH[text.lower()]


def _auto_on_off(text: str) -> str:
    if text.lower() in _TRUTH:  # YAML reads a bare `on` as true
        return "on" if _TRUTH[text.lower()] else "off"
    return _one_of("auto", "on", "off")(text)


def _count(text: str) -> int:
    if not text.isdecimal() or len(text) > 9:
        raise ValueError(f"{text!r} is not a whole number, 0 or more")
    return int(text)


def _seconds(text: str) -> float:
    with suppress(ValueError):
        if 0 <= (seconds := float(text)) < math.inf:
            return seconds
    raise ValueError(f"{text!r} is not a number of seconds")


def _auto_off_or_duration(text: str) -> str | float:
    if text.lower() in ("auto", *_TRUTH) and text != "1":  # YAML reads a bare `off` as false
        return "auto" if _TRUTH.get(text.lower(), True) else "off"
    match = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?(s|sec|m|min|h|hr|d)", text.lower())
    if not match or not float(match[1]):
        raise ValueError(f"{text!r} is not auto, off, or a time with its unit: 90s, 10m, 2h")
    return float(match[1]) * _SECONDS_BY_UNIT[match[2][0]]


def _exception_pattern(text: str) -> str:
    if _text(text).lower() == RETRY_ON_ANY:
        return RETRY_ON_ANY
    if re.fullmatch(r"[\w.]+(, *[\w.]+)*", text):  # names, with or without their modules
        return "|".join(re.sub(r"\..*\.", ".", each.strip()) for each in text.split(","))
    try:
        return re.compile(text).pattern
    except (re.error, OverflowError) as error:
        raise ValueError(f"{text!r} is no regular expression ({error})") from error


def _port(text: str) -> int:
    if not 0 < _count(text) < 1 << 16:
        raise ValueError(f"{text!r} is not a port")
    return int(text)


def _swap(text: str) -> str | int:
    if text.lower() in ("auto", *_TRUTH):
        return "auto" if _TRUTH.get(text.lower(), True) else "off"
    return parse_size(text)


def _size_or_share(text: str) -> str:
    parse_size(text, whole_bytes=GIB)  # a share is resolved once the budget is known
    return text


def _text(text: str) -> str:
    if not text or "\0" in text:
        raise ValueError("it needs a value")
    return text


def _path(text: str) -> Path:
    return Path(_text(text)).expanduser()


def _setting(default: Any, parse: Callable[[str], object], value_name: str, about: str) -> Any:
    metadata = {"parse": parse, "value_name": value_name, "about": about}
    return field(default=default, metadata=metadata)


@dataclass(frozen=True)
class Settings:
    launcher: str = _setting(
        "accelerate", _one_of(*LAUNCHERS), "NAME", "accelerate, torchrun, deepspeed or none"
    )
    memory_limit: str | None = _setting(
        None, _size_or_share, "SIZE", "cap the job's host RAM: 64G, 65536M, 90%"
    )
    swap: str | int = _setting("auto", _swap, "SIZE", "swap that the job may use: auto, off, 32G")
    swap_file: Path | None = _setting(None, _path, "PATH", "make swap there for the run (root)")
    share_weights: str = _setting(
        "auto", _auto_on_off, "WHEN", "one copy of the weights per node: auto, on or off"
    )
    light_engine: str = _setting(
        "auto", _auto_on_off, "WHEN", "DeepSpeed and FSDP without their spikes: auto, on or off"
    )
    nvme_dir: Path | None = _setting(None, _path, "DIR", "where ZeRO-3 may offload, as a remedy")
    retries: int | None = _setting(
        None, _count, "N", f"retries in a row without a newer checkpoint ({DEFAULT_RETRIES})"
    )
    retry_on: str | None = _setting(
        None, _exception_pattern, "PATTERN", "further exceptions to retry, or `any`"
    )
    checkpoint_every: str | float = _setting(
        "auto", _auto_off_or_duration, "WHEN", "safety checkpoints: auto, off, 90s, 10m, 2h"
    )
    watchdog: bool = _setting(True, _switch, "ON|OFF", "save and restart before RAM runs out (on)")
    save_loops: bool = _setting(True, _switch, "ON|OFF", "save a hand-written loop ourselves (on)")
    grace_period: float = _setting(300, _seconds, "SECONDS", "to reach a save after SIGTERM (300)")
    stall_timeout: float | None = _setting(
        None, _seconds, "SECONDS", "restart a job that hangs so long"
    )
    memory_wait: float = _setting(
        600, _seconds, "SECONDS", "wait for RAM that another program took (600)"
    )
    allow_remedies: frozenset[str] = _setting(
        frozenset(), parse_remedy_names, "NAMES", "allow remedies that can alter results"
    )
    disable_remedies: frozenset[str] = _setting(
        frozenset(), parse_remedy_names, "NAMES", "never use these remedies"
    )
    own_remedies: tuple[OwnRemedy, ...] = _setting(
        (), parse_own_remedies, "JSON", "your own arguments or variables for a retry"
    )
    requeue: bool = _setting(True, _switch, "ON|OFF", "requeue at Slurm's time limit (on)")
    requeue_memory: int | None = _setting(
        None, parse_size, "SIZE", "requeue with up to this much RAM a node, as the last remedy"
    )
    max_requeues: int = _setting(20, _count, "N", "requeues that one Slurm job may have (20)")
    node_timeout: float = _setting(300, _seconds, "SECONDS", "wait for a silent node (300)")
    peer_port: int | None = _setting(None, _port, "PORT", "where the nodes' supervisors meet")
    on_event: str | None = _setting(None, _text, "COMMAND", "run at each restart and ending")
    checkpoint_dir: Path | None = _setting(
        None, _path, "DIR", "where checkpoints go, when we cannot see the saves"
    )
    resume_flag: str | None = _setting(
        None, _text, "FLAG", "the flag through which a hand-written loop resumes"
    )
    resume: bool = _setting(False, _switch, "", "continue the last run of this command")
    fresh: bool = _setting(False, _switch, "", "start a new run")
    run_id: str | None = _setting(None, _text, "NAME", "name the run, in place of its command")
    force: bool = _setting(False, _switch, "", "launch although the plan refuses")
    params: int | None = _setting(None, parse_count, "N", "the model's size: 7B, 350M")
    assume_memory: int | None = _setting(
        None, parse_size, "SIZE", "plan for this much RAM, in place of this machine's"
    )
    debug_log: Path | None = _setting(None, _path, "FILE", "log there what we do and pass over")
    settings: Path | None = _setting(None, _path, "FILE", f"settings ({DEFAULT_SETTINGS_FILE})")
    state_dir: Path = _setting(Path(".safelaunch"), _path, "DIR", "journals (.safelaunch)")

    def with_max_restarts(self, count: int) -> "Settings":
        """The launcher's flag, which retries any failure."""
        retries = count if self.retries is None else self.retries
        return replace(self, retries=retries, retry_on=RETRY_ON_ANY if count else self.retry_on)

    @property
    def remedy_table(self) -> Table:
        return Table(self.allow_remedies, self.disable_remedies, self.own_remedies)


FIELDS = {setting.name: setting.metadata for setting in fields(Settings)}


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def _parse(name: str, text: str, origin: str) -> object:
    try:
        return FIELDS[name]["parse"](text.strip())
    except (ValueError, RuntimeError) as error:  # expanduser raises RuntimeError
        raise UsageError(f"{origin}: {error}") from error


def _from_file(path: Path) -> dict[str, object]:
    from safelaunch.documents import read_yaml

    document = read_yaml(path)
    if not isinstance(document, dict | None):
        raise UsageError(f"{path}: expected `name: value` lines")
    values = {}
    for key, value in (document or {}).items():
        name = str(key).strip().lower().replace("-", "_")
        if name not in FIELDS:
            raise UsageError(f"{path}: unknown setting {key!r}{did_you_mean(name, FIELDS)}")
        if isinstance(value, dict | list) and name.endswith("_remedies"):
            as_typed: Any = read_yaml(path, as_text=True)  # they hold arguments for the script
            value = json.dumps(as_typed[key], default=str, skipkeys=True)
        if isinstance(value, dict | list):
            raise UsageError(f"{path}: {key}: expected one value")
        if value is not None:
            values[name] = _parse(name, str(value), f"{path}: {key}")
    return values


def resolve_settings(flags: Mapping[str, str], environ: Mapping[str, str]) -> Settings:
    from_flags = {name: _parse(name, text, flag_of(name)) for name, text in flags.items()}
    variables = {name: f"SAFELAUNCH_{name.upper()}" for name in FIELDS}
    from_variables = {
        name: _parse(name, environ[variable], variable)
        for name, variable in variables.items()
        if environ.get(variable)
    }
    named_file = (from_variables | from_flags).get("settings")
    path = named_file if isinstance(named_file, Path) else Path(DEFAULT_SETTINGS_FILE)
    values: dict[str, Any] = {}
    for layer in (
        _from_file(path) if named_file or path.exists() else {},
        from_variables,
        from_flags,
    ):
        if layer.get("resume") and layer.get("fresh"):
            raise UsageError("--resume and --fresh contradict each other: give one")
        if layer.get("resume") or layer.get("fresh"):
            values |= {"resume": False, "fresh": False}
        values |= layer
    if SHARE_WEIGHTS in values.get("disable_remedies", ()):
        values["share_weights"] = "off"
    if values.get("light_engine") == "off":
        values["disable_remedies"] = values.get("disable_remedies", frozenset()) | {"light_engine"}
    return Settings(**values)
