"""From a launch command to a Job, running none of the user's code."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from safelaunch.errors import UsageError
from safelaunch.job.arguments import read_trainer_config, split_arguments, trainer_config_path
from safelaunch.job.command import Command
from safelaunch.job.engine import read_engine
from safelaunch.job.installed import device_count, expand_home, free_bytes, library_versions
from safelaunch.job.launchers import Launch, read_launch
from safelaunch.job.model.find import ModelName, size_model
from safelaunch.job.options import Options
from safelaunch.job.script import Script, read_script
from safelaunch.job.training import read_loading, read_training
from safelaunch.policy.job import Engine, Job, Model

_MODEL_KEYS = (
    "model_name_or_path",
    "pretrained_model_name_or_path",
    "base_model",
    "model_id",
    "input_model",
    "pretrained",
)
# These often hold a name of the script's own, such as `resnet50`, which is not worth a request.
_LOOSE_MODEL_KEYS = ("model_name", "model_path", "model_dir", "model", "model_checkpoint")
_ENGINE_KEYS = ("engine", "zero", "offload_", "deepspeed_config_file", "fsdp_")


def _script_and_arguments(command: Command, cwd: Path) -> tuple[Path | None, tuple[str, ...]]:
    script, words, is_module = command.script, command.script_args, command.is_module
    if command.is_program and Path(script).name.startswith("python"):
        at = next((at for at, word in enumerate(words) if not word.startswith("-")), None)
        if at is None or "-c" in words[:at]:
            return None, ()
        script, is_module, words = words[at], "-m" in words[:at], words[at + 1 :]
    stem = script.replace(".", "/")
    names = (f"{stem}.py", f"{stem}/__main__.py") if is_module else (script,)
    return next((cwd / name for name in names if os.path.isfile(cwd / name)), None), words


def _read_options(
    command: Command, environ: Mapping[str, str], cwd: Path, problems: list[str]
) -> tuple[Options, Script]:
    """Weakest first: the script's defaults, the trainer's file, arguments, the script's code."""
    path, words = _script_and_arguments(command, cwd)
    values, positional = split_arguments(words)
    given = Options(problems)
    if config_path := trainer_config_path(values, positional, cwd):
        try:
            given.add(read_trainer_config(config_path), config_path)
        except UsageError as error:
            may_be_data = config_path.suffix == ".json" and len(words) > 1
            problems += [] if may_be_data else [str(error)]
    given.add(values, "the script's arguments", strict=False)
    script = read_script(path, given, environ) if path else Script()
    if Path(command.script).name.partition(".")[0] == "trl":  # it freezes only as its flags say
        script = Script(
            may_freeze=False, mentions_lora=False, uses_trainer=True, makes_optimizer=False
        )
    given.add_weakest(script.defaults, f"{command.script}'s defaults")
    return given.add(script.settings, command.script, strict=False), script


def _find_model(
    options: Options, environ: Mapping[str, str], cwd: Path, *, ask_hub: bool
) -> tuple[Model | None, str]:
    """The model, or else why not."""
    name = options.text(*_MODEL_KEYS)
    if name in (None, "yes", "no"):  # `--pretrained` is a switch in many scripts
        name = options.text(*_LOOSE_MODEL_KEYS)
        ask_hub &= "/" in (name or "")
    if not name:
        return None, "the model's name, in the arguments, the trainer's file or the script"
    wanted = ModelName(
        name,
        revision=options.text("revision", "model_revision", "revision_of_model"),
        subfolder=options.text("subfolder"),
        cache_dir=options.text("cache_dir"),
        ask_hub=ask_hub and not options.flag("local_files_only"),
    )
    try:
        return size_model(wanted, environ, cwd, options.problems), ""
    except UsageError as error:
        return None, f"the size of {name}: {error}"


def _with_order_of_calls(engine: Engine, launcher: Options, script: Script) -> Engine:
    """Sharded loading needs the engine to be known before the model is loaded."""
    if not engine.loads_sharded or script.first_call == "arguments":
        return engine
    if script.first_call == "load":
        return replace(engine, loads_sharded=False)
    if engine.zero_stage == 3 and launcher.flag("zero3_init_flag") is False:
        # The Trainer overrides the flag if its arguments are built first.
        return replace(engine, loads_sharded=False if script.first_call else None)
    return engine


def _read_engine(options: Options, launch: Launch, script: Script, job: Job, cwd: Path) -> Engine:
    in_code = {k: v for k, v in script.settings.items() if k.startswith(_ENGINE_KEYS)}
    launch.settings.add(in_code, job.script, strict=False)
    fsdp_version = 1 if job.older_than("transformers", 5) else 2
    engine = read_engine(options, launch.settings, cwd, trainer_fsdp_version=fsdp_version)
    engine = replace(engine, source=engine.source.removeprefix(f"{cwd}/"))
    return _with_order_of_calls(engine, launch.settings, script)


def _may_do_less(options: Options, script: Script) -> bool:
    """Whether the job might not train, save or use its engine as we have planned."""
    only_evaluates = script.tests_do_train and not options.flag("do_train")
    engine_origin = options.origin("deepspeed", "deepspeed_config")
    engine_is_a_default = engine_origin.endswith("defaults") and bool(
        options.raw("deepspeed", "deepspeed_config")
    )
    return only_evaluates or engine_is_a_default or options.is_computed("save_strategy")


def _read(
    command: Command, launch: Launch, environ: Mapping[str, str], cwd: Path, parameters: int | None
) -> Job:
    problems = launch.settings.problems
    options, script = _read_options(command, environ, cwd, problems)
    output_dir = expand_home(options.text("output_dir") or "", environ)
    job = Job(
        script=command.script,
        local_ranks=launch.local_ranks,
        nodes=launch.nodes,
        output_dir=output_dir or None,
        single_without_gpus=launch.single_without_gpus,
        has_launcher=launch.has_launcher,
        devices_here=device_count(environ),
        shm_free_bytes=free_bytes(Path("/dev/shm")),
        disk_free_bytes=free_bytes(cwd / output_dir),
        versions=library_versions(),
    )
    try:
        job = replace(job, engine=_read_engine(options, launch, script, job, cwd))
    except UsageError as error:
        problems.append(str(error))
    job = replace(
        job,
        loading=read_loading(options, launch.settings, script, job.engine),
        training=read_training(options, launch.settings, script, cwd),
    )
    readable = not problems  # a damaged model file is another matter: its config may still do

    model, missing = _find_model(options, environ, cwd, ask_hub=parameters is None)
    if parameters:
        agrees = model and abs(model.parameters / parameters - 1) < 0.2
        known = model if model and agrees else Model(0, "")
        model, missing = replace(known, parameters=parameters, source="--params", exact=False), ""
    guesses = [launch.guess, missing]
    in_doubt = script.model_in_doubt and not parameters
    if in_doubt and model:
        guesses.append(f"which of its models {job.script} trains: planned for {model.name}")
    zero = "deepspeed.zero_optimization"
    unseen_engine = options.is_computed("deepspeed", "fsdp") and job.engine.name == "torch"
    if unseen_engine or options.is_computed(zero, f"{zero}.stage"):
        guesses.append(
            f"the DeepSpeed or FSDP settings that {job.script} works out: planned for none"
        )
        in_doubt = True
    return replace(
        job,
        model=model,
        in_doubt=in_doubt or launch.layout_in_doubt or _may_do_less(options, script),
        readable=readable,
        notes=tuple(problem.removeprefix(f"{cwd}/") for problem in problems),
        guesses=tuple(filter(None, guesses)),
    )


def read_job(
    command: Command, *, environ: Mapping[str, str], cwd: Path, parameters: int | None
) -> Job:
    """Raises UsageError only for a config file that the launcher could not read either."""
    launch = read_launch(command, environ, cwd, problems=[])
    try:
        return _read(command, launch, environ, cwd, parameters)
    except Exception as error:  # a job needs no estimate to run
        note = f"going on without an estimate: {type(error).__name__}: {error}"
        return Job(command.script, launch.local_ranks, launch.nodes, notes=(note,), readable=False)
