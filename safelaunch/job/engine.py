"""Which engine spreads the job, and how it is set up.

From strongest to weakest: the trainer's `deepspeed` or `fsdp`, literal values in the DeepSpeed
file, the launcher's flags, accelerate's config file, the environment.
"""

import base64
import os
import re
from dataclasses import replace
from pathlib import Path

from safelaunch.documents import as_mapping, parse_hjson, read_bytes
from safelaunch.job.options import Options, normal_key
from safelaunch.job.policy import Engine
from safelaunch.protocol.debug import suppress

_DEVICES = ("none", "cpu", "nvme", "no")
_ZERO = "zero_optimization."
_ACCELERATE_DEFAULT_STAGE = 2  # DeepSpeed's own is 0
_PRESET = re.compile(r"zero[0-3](_offload)?")  # ms-swift's names for the files that it ships
_OFF = ("no", "none", "false", "null")


def _json_setting(value: object, name: str, cwd: Path, problems: list[str]) -> Options:
    """A dict, a file of any suffix, inline JSON, or that in base64."""
    options = Options(problems)
    if isinstance(value, dict):
        return options.add(value, name)
    text = str(value).strip()
    if not os.path.exists(cwd / text):
        with suppress(ValueError):
            if (decoded := base64.urlsafe_b64decode(text).decode().strip()).startswith("{"):
                text = decoded
        if text.startswith("{"):
            return options.add(as_mapping(parse_hjson(text, name), name), name)
    path = cwd / text
    return options.add(as_mapping(parse_hjson(read_bytes(path), str(path)), path), path)


def _device(options: Options, key: str) -> str | None:
    return options.choice(key, among=_DEVICES)


def _deepspeed(config: Options, flags: Options, source: str, default_stage: int = 0) -> Engine:
    """The launcher's flags only fill in what the file leaves at "auto"."""

    def offload(section: str, *legacy_keys: str) -> str | None:
        device = _device(config, f"{_ZERO}{section}.device") or _device(flags, f"{section}_device")
        if config.flag(*(_ZERO + key for key in legacy_keys)):
            device = "cpu"
        return device if device in ("cpu", "nvme") else None

    def count(key: str, default: int) -> int:
        value = config.number(_ZERO + key)
        return default if value is None or value < 0 else int(value)

    stage = config.count(_ZERO + "stage")
    if stage is None and (config.raw(_ZERO + "stage") or not config.has("zero_optimization")):
        stage = flags.count("zero_stage")
    if stage is None:
        stage = _ACCELERATE_DEFAULT_STAGE if config.raw(_ZERO + "stage") else default_stage
    if stage > 3:
        config.reject(_ZERO + "stage", expected="0, 1, 2 or 3")
        flags.reject("zero_stage", expected="0, 1, 2 or 3")
        stage = 3
    gather_keys = ("stage3_gather_16bit", "gather_16bit", "stage3_gather_fp16")
    gathers = config.flag(*(f"{_ZERO}{key}_weights_on_model_save" for key in gather_keys))
    precisions = {"bf16": "bfloat16", "bfloat16": "bfloat16", "fp16": "float16"}
    default = Engine()
    return Engine(
        name="deepspeed",
        source=source,
        zero_stage=stage,
        precision=next((v for k, v in precisions.items() if config.flag(f"{k}.enabled")), None),
        optimizer_offload=offload("offload_optimizer", "cpu_offload") if stage else None,
        parameter_offload=offload("offload_param", "cpu_offload_param", "cpu_offload_params")
        if stage == 3
        else None,
        pins_optimizer=config.flag(_ZERO + "offload_optimizer.pin_memory"),
        pins_parameters=config.flag(_ZERO + "offload_param.pin_memory"),
        offloaded_share=min(abs(config.number(_ZERO + "offload_optimizer.ratio") or 1), 1),
        loads_sharded=stage == 3,
        gathers_on_save=bool(flags.flag("zero3_save_16bit_model") if gathers is None else gathers),
        sub_group_size=count("sub_group_size", default.sub_group_size) or default.sub_group_size,
        nvme_optimizer_buffers=count("offload_optimizer.buffer_count", 4),
        nvme_parameter_buffers=count("offload_param.buffer_count", 5)
        * count("offload_param.buffer_size", 10**8),
        nvme_parameters_in_cpu=count("offload_param.max_in_cpu", default.nvme_parameters_in_cpu),
    )


def _fsdp(trainer: Options, launcher: Options, cwd: Path, default_version: int) -> Engine:
    name = trainer.origin("fsdp_config")
    config = _json_setting(trainer.raw("fsdp_config") or {}, name, cwd, trainer.problems)
    words = {normal_key(word) for word in trainer.words("fsdp")}

    def setting(key: str, *synonyms: str) -> tuple[Options, tuple[str, ...]]:
        keys = tuple(prefix + name for name in (key, *synonyms) for prefix in ("", "fsdp_"))
        if config.raw(*keys) is not None:
            return config, keys
        prefixed = (f"fsdp_{key}",)
        return (trainer if trainer.raw(*prefixed) is not None else launcher), prefixed

    def flag(key: str, *synonyms: str) -> bool:
        options, keys = setting(key, *synonyms)
        return bool(options.flag(*keys))

    options, keys = setting("state_dict_type")
    kinds = ("full_state_dict", "sharded_state_dict", "local_state_dict", "1", "2", "3")
    state_dict = options.choice(*keys, among=kinds)
    options, keys = setting("version")
    version = 2 if (options.count(*keys, least=1) or default_version) > 1 else 1
    for key in ("sharding_strategy", "reshard_after_forward"):
        options, keys = setting(key)
        words.add(options.word(*keys) or "")
    offload = "cpu" if "offload" in words or flag("offload_params", "cpu_offload") else None
    return Engine(
        name="fsdp",
        source=trainer.origin("fsdp", "fsdp_config") or launcher.origin("engine"),
        fsdp_version=version,
        shards_within_node=bool(words & {"hybrid_shard", "hybrid_shard_zero2", "4", "5"}),
        optimizer_offload=offload,
        parameter_offload=offload,
        loads_sharded=flag("cpu_ram_efficient_loading"),
        gathers_on_save=state_dict in ("full_state_dict", "1")
        # Only accelerate's own FSDP2 is sharded by default.
        or (state_dict is None and not (version == 2 and launcher.word("engine") == "fsdp")),
    )


def read_engine(
    trainer: Options, launcher: Options, cwd: Path, *, trainer_fsdp_version: int
) -> Engine:
    """Raises UsageError for a DeepSpeed or FSDP file that we cannot read."""
    problems = trainer.problems
    key = "deepspeed_config" if trainer.raw("deepspeed") in (None, True) else "deepspeed"
    if (config := trainer.raw(key)) and trainer.word(key) not in _OFF:
        if _PRESET.fullmatch(str(config)) and not os.path.exists(cwd / str(config)):
            return Engine()  # and the name is a sign of one
        source = trainer.origin(key)
        options = _json_setting(config, source, cwd, problems)
        engine = _deepspeed(options, Options([]), source)
        is_file = isinstance(config, str) and os.path.exists(cwd / config)
        return replace(engine, source=str(config)) if is_file else engine
    chosen = launcher.word("engine")
    if chosen == "deepspeed":
        source = launcher.origin("engine")
        config = launcher.raw("deepspeed_config_file")
        if config is None or launcher.word("deepspeed_config_file") in _OFF:
            return _deepspeed(Options(problems), launcher, source, _ACCELERATE_DEFAULT_STAGE)
        if isinstance(config, str):
            return _deepspeed(_json_setting(config, config, cwd, problems), launcher, config)
        options = _json_setting(config, source, cwd, problems)
        return _deepspeed(options, launcher, source, _ACCELERATE_DEFAULT_STAGE)
    asks_for_fsdp = trainer.raw("fsdp") and trainer.word("fsdp") not in _OFF
    # axolotl needs only the section.
    asks_for_fsdp = asks_for_fsdp or (trainer.raw("base_model") and trainer.raw("fsdp_config"))
    if asks_for_fsdp or chosen == "fsdp":
        return _fsdp(trainer, launcher, cwd, 1 if chosen == "fsdp" else trainer_fsdp_version)
    return Engine()
