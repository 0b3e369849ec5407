"""How many ranks a launcher starts on this node, and the settings that it hands to them."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from safelaunch.documents import LimitError, as_mapping, read_json, read_text, read_yaml
from safelaunch.errors import UsageError
from safelaunch.job.command import Command
from safelaunch.job.installed import device_count, huggingface_home, packaged_file
from safelaunch.job.options import (
    Options,
    normal_key,
    read_trainer_config,
    split_arguments,
    trainer_config_path,
)
from safelaunch.protocol.debug import log_swallowed, suppress

_ENGINE_BY_TYPE = {"deepspeed": "deepspeed", "fsdp": "fsdp"}
_DISTRIBUTING_FLAGS = ("multi_gpu", "tpu", "use_deepspeed", "use_fsdp", "use_megatron_lm")
# What `accelerate launch` exports when neither a flag nor its config file says otherwise.
_FSDP_DEFAULTS = {"fsdp_cpu_ram_efficient_loading": True, "fsdp_offload_params": False}
_LLAMA_FACTORY = ("llamafactory-cli", "lmf")
# With one of these, TRL launches through accelerate.
_ACCELERATE_FLAGS = ("accelerate_config", "num_processes", "num_machines", *_DISTRIBUTING_FLAGS)
_RANKS_UNKNOWN = "the number of ranks, which is one for each GPU: planned for one"


@dataclass(frozen=True)
class Launch:
    local_ranks: int
    nodes: int
    settings: Options  # by the names of accelerate's flags, and `engine`
    has_launcher: bool = True
    guess: str | None = None  # why the number of ranks may be wrong
    single_without_gpus: bool = False
    layout_in_doubt: bool = False  # it may have fewer ranks here, or others that share the work


def _settings_in(environ: Mapping[str, str]) -> dict[str, object]:
    """accelerate's own variables, which work under any launcher."""
    settings: dict[str, object] = {}
    for name, value in environ.items():
        if name.startswith(("ACCELERATE_", "FSDP_")):
            settings[re.sub("^ACCELERATE_(DEEPSPEED_)?", "", name)] = value
    settings["deepspeed_config_file"] = environ.get("ACCELERATE_DEEPSPEED_CONFIG_FILE")
    settings["zero3_init_flag"] = environ.get("ACCELERATE_DEEPSPEED_ZERO3_INIT")
    for engine in _ENGINE_BY_TYPE:
        if environ.get(f"ACCELERATE_USE_{engine.upper()}", "").lower() == "true":
            settings["engine"] = engine
    return settings


def _config_path(flags: Options, environ: Mapping[str, str], cwd: Path) -> Path | None:
    if named := flags.text("config_file"):
        return cwd / named
    default = huggingface_home(environ) / "accelerate" / "default_config.yaml"
    with suppress(OSError):
        if default.is_file() and not flags.flag("cpu"):
            return default
    return None


def _read_accelerate_config(path: Path) -> dict[str, object]:
    document = read_json(path) if path.suffix == ".json" else read_yaml(path)
    config = {normal_key(key): value for key, value in as_mapping(document, path).items()}
    if "distributed_type" not in config:
        raise UsageError(f"{path}, line 1: an accelerate config needs a distributed_type")
    if config.pop("fp16", None) is True:
        config.setdefault("mixed_precision", "fp16")
    for section, prefix in (("deepspeed_config", ""), ("fsdp_config", "fsdp_")):
        values = config.pop(section, None)
        for key, value in values.items() if isinstance(values, dict) else ():
            config[prefix + normal_key(key).removeprefix(prefix)] = value
    return config


def _accelerate(
    command: Command, settings: Options, environ: Mapping[str, str], cwd: Path
) -> Launch:
    flags = Options(settings.problems).add(command.options, "the launcher's flags")
    path = _config_path(flags, environ, cwd)
    config: dict[str, object] = {}
    try:
        config = _read_accelerate_config(path) if path else {}
    except LimitError as error:
        log_swallowed()
        settings.problems.append(str(error))
    kind = Options([]).add(config, "").word("distributed_type") or "no"
    if chosen := next((name for name in _DISTRIBUTING_FLAGS if flags.flag(name)), None):
        kind = chosen.removeprefix("use_")
    if flags.flag("cpu"):
        kind = "no"
    if kind == "fsdp":
        settings.add(_FSDP_DEFAULTS, "accelerate's defaults")
    else:  # a section is exported only for its own distributed_type
        config = {key: value for key, value in config.items() if not key.startswith("fsdp_")}
    if kind != "deepspeed":
        config.pop("zero3_init_flag", None)
    distributed = kind not in ("no", "multi_cpu")
    if distributed:  # only the single-process launcher exports `use_cpu`
        config.pop("use_cpu", None)
    settings.add(config, path or "").add(command.options, "the launcher's flags")
    settings.add({"engine": _ENGINE_BY_TYPE.get(kind)}, path or "the launcher's flags")
    if not re.fullmatch(
        r"no|multi_[a-z]+|deepspeed|fsdp|xla|tpu|megatron_lm|[a-z]+_parallel", kind
    ):
        settings.reject("distributed_type", expected="a type such as MULTI_GPU, DEEPSPEED or FSDP")

    nodes = settings.count("num_machines", least=1) or 1
    processes = settings.count("num_processes", least=1)
    devices = device_count(environ)
    under_mpi = kind == "multi_cpu" and "mpirun_config" in config and config["mpirun_config"]
    # With no config file, accelerate goes multi-GPU of its own accord where it finds several.
    may_distribute = path is None and not flags.flag("cpu") and devices != 1
    if not (distributed or under_mpi or may_distribute):
        return Launch(1, 1, settings)
    if processes is None:
        return Launch(devices or 1, nodes, settings, guess=None if devices else _RANKS_UNKNOWN)
    guess = None
    if processes > 1 and not (distributed or under_mpi or devices):
        guess = (
            f"any GPU here: planned for {processes} ranks, but without GPUs accelerate starts one"
        )
    return Launch(
        max(processes // nodes, 1), nodes, settings, guess=guess, single_without_gpus=bool(guess)
    )


def _torchrun(flags: Options, settings: Options, environ: Mapping[str, str]) -> Launch:
    # Of an elastic range, the fewest nodes put the most on each.
    least_nodes = (flags.text("nnodes") or environ.get("PET_NNODES", "1")).partition(":")[0]
    nodes = (
        Options(flags.problems).add({"nnodes": least_nodes}, "--nnodes").count("nnodes", least=1)
    )
    per_node = flags.word("nproc_per_node") or environ.get("PET_NPROC_PER_NODE", "1")
    ranks = int(per_node) if per_node.isdecimal() else device_count(environ)
    return Launch(ranks or 1, nodes or 1, settings, guess=None if ranks else _RANKS_UNKNOWN)


def _slots_by_host(flags: Options, cwd: Path) -> dict[str, int]:
    try:
        text = read_text(cwd / (flags.text("hostfile") or "/job/hostfile"))
    except UsageError:  # DeepSpeed then uses this node alone
        log_swallowed()
        return {}
    return {
        host: int(slots) for host, slots in re.findall(r"(?m)^\s*([^#\s]+)\s+slots=(\d+)", text)
    }


def _deepspeed(flags: Options, settings: Options, environ: Mapping[str, str], cwd: Path) -> Launch:
    slots = _slots_by_host(flags, cwd) or {"localhost": device_count(environ)}

    def listed(flag: str) -> dict[str, int]:
        entries = (entry.partition(":") for entry in (flags.text(flag) or "").split("@") if entry)
        return {
            host: gpus.count(",") + 1 if gpus else slots.get(host, 0) for host, _, gpus in entries
        }

    if excluded := listed("exclude"):
        left = {host: count - excluded.get(host, 0) for host, count in slots.items()}
        slots = {host: count for host, count in left.items() if count > 0} or {"localhost": 0}
    slots = listed("include") or slots
    ranks = max(flags.count("num_gpus", least=-1) or 0, 0) or max(slots.values())
    nodes = max(flags.count("num_nodes", least=-1) or 0, 0) or len(slots)
    return Launch(ranks or 1, nodes, settings, guess=None if ranks else _RANKS_UNKNOWN)


def read_launch(
    command: Command, environ: Mapping[str, str], cwd: Path, problems: list[str]
) -> Launch:
    """Raises UsageError for an accelerate config that the launcher could not read either."""
    settings = Options(problems).add(_settings_in(environ), "the environment", strict=False)
    flags = Options(problems).add(command.options, "the launcher's flags")
    if command.launcher == "accelerate":
        return _accelerate(command, settings, environ, cwd)
    if command.launcher == "torchrun":
        return _torchrun(flags, settings, environ)
    if command.launcher == "deepspeed":
        return _deepspeed(flags, settings, environ, cwd)
    return _with_layout_from(environ, _without_launcher(command, settings, environ, cwd))


def _with_layout_from(environ: Mapping[str, str], launch: Launch) -> Launch:
    """A command that starts its own ranks, or is one of many, learns the layout from these."""
    layout = Options([]).add(dict(environ), "the environment", strict=False)
    nodes = layout.count("nnodes", least=1) or 1
    if (world_size := layout.count("world_size", least=1) or 1) > 1:
        nodes = max(nodes, world_size // (layout.count("local_world_size", least=1) or world_size))
    is_part = world_size > 1 or (layout.count("slurm_nnodes", least=1) or 1) > nodes
    return replace(
        launch, nodes=max(nodes, launch.nodes), layout_in_doubt=is_part or launch.layout_in_doubt
    )


def _ranks_asked_for(command: Command, environ: Mapping[str, str]) -> int:
    """Of a trainer that starts a launcher of its own. 0: one for each GPU."""
    flag = re.search(r"--(?:nproc.per.node|num.processes)[ =](\S+)", " ".join(command.script_args))
    asked = flag[1] if flag else ""
    if Path(command.script).name in _LLAMA_FACTORY:
        is_forced = environ.get("FORCE_TORCHRUN", "").lower() in ("1", "true", "y")
        asked = environ.get("NPROC_PER_NODE", "") if is_forced or device_count(environ) != 1 else ""
    nodes = re.search(r"--num.machines[ =]([1-9]\d*)", " ".join(command.script_args))
    return int(asked) // (int(nodes[1]) if nodes else 1) if asked.isdecimal() else 0


def _through_accelerate(
    command: Command, settings: Options, environ: Mapping[str, str], cwd: Path
) -> Launch | None:
    """TRL hands accelerate the flags and keys that it does not know. None: it uses torchrun."""
    values, positional = split_arguments(command.script_args)
    if path := trainer_config_path(values, positional, cwd):
        with suppress(UsageError):  # it is reported where the trainer's settings are read
            values = read_trainer_config(path) | values
    flags = {key: str(values[key]) for key in _ACCELERATE_FLAGS if key in values}
    has_default = _config_path(Options([]), environ, cwd) and "nproc_per_node" not in values
    if not (flags or has_default):
        return None
    if name := flags.pop("accelerate_config", None):
        preset = packaged_file(f"trl/accelerate_configs/{name}.yaml")
        if not (found := name if os.path.isfile(cwd / name) else preset):
            guess = f"the accelerate config {name}: planned for one rank, and no engine"
            return Launch(1, 1, settings, guess=guess)
        flags["config_file"] = str(found)
    return _accelerate(replace(command, options=flags), settings, environ, cwd)


def _without_launcher(
    command: Command, settings: Options, environ: Mapping[str, str], cwd: Path
) -> Launch:
    program, asked = Path(command.script).name, _ranks_asked_for(command, environ)
    if program == "trl" and (launch := _through_accelerate(command, settings, environ, cwd)):
        return launch
    if program in ("axolotl", "trl", *_LLAMA_FACTORY):
        ranks = asked or device_count(environ)
        return Launch(ranks or 1, 1, settings, guess=None if ranks else _RANKS_UNKNOWN)
    if program.startswith("python") and not asked:
        return Launch(1, 1, settings, has_launcher=False)
    # ms-swift, xtuner and many shell scripts go by this variable, but we cannot see that it does.
    in_variable = environ.get("NPROC_PER_NODE", "")
    ranks = asked or (int(in_variable) if in_variable.isdecimal() else 0)
    source = "its arguments say" if asked else "NPROC_PER_NODE says"
    planned = f"{ranks}, as {source}" if ranks else "one"
    guess = f"how many ranks {command.script} starts: planned for {planned}"
    return Launch(
        ranks or 1, 1, settings, has_launcher=ranks > 1, guess=guess, layout_in_doubt=ranks > 1
    )
