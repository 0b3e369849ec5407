"""Building a Job: from its command, running none of the user's code, or as its ranks report."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from safelaunch.errors import UsageError
from safelaunch.job.command import Command
from safelaunch.job.engine import read_engine
from safelaunch.job.engine_signs import guess_engine
from safelaunch.job.installed import device_count, expand_home, free_bytes, library_versions
from safelaunch.job.launchers import Launch, read_launch
from safelaunch.job.model.find import ModelName, size_model
from safelaunch.job.options import (
    Options,
    read_trainer_config,
    split_arguments,
    trainer_config_path,
)
from safelaunch.job.policy import Engine, Job, Model, TensorGroup
from safelaunch.job.script import FirstCall, Script, read_script
from safelaunch.job.script_file import ScriptFile, load_script
from safelaunch.job.training import read_loading, read_training
from safelaunch.job.versions import obstacles_to_resuming
from safelaunch.protocol.debug import log_swallowed
from safelaunch.protocol.facts import AboutToTrain
from safelaunch.protocol.process import RankInfo

_MODEL_KEYS = (
    "model_name_or_path",
    "pretrained_model_name_or_path",
    "base_model",
    "model_id",
    "input_model",
    "pretrained",
    "pretrain",
)
# These often hold a name of the script's own, such as `resnet50`, which is not worth a request.
_LOOSE_MODEL_KEYS = ("model_name", "model_path", "model_dir", "model", "model_checkpoint")
_ENGINE_KEYS = ("engine", "zero", "offload_", "deepspeed_config_file", "fsdp_")
_REPORTED_SOURCE = "the running script"


def _read_options(
    command: Command, file: ScriptFile, environ: Mapping[str, str], cwd: Path, problems: list[str]
) -> tuple[Options, Script]:
    """Weakest first: the script's defaults, the trainer's file, arguments, the script's code."""
    values, positional = split_arguments(file.arguments)
    given = Options(problems)
    if config_path := trainer_config_path(values, positional, cwd):
        try:
            given.add(read_trainer_config(config_path), config_path)
        except UsageError as error:
            log_swallowed()
            may_be_data = config_path.suffix == ".json" and len(file.arguments) > 1
            problems += [] if may_be_data else [str(error)]
    given.add(values, "the script's arguments", strict=False)
    script = read_script(file, given, environ)
    if Path(command.script).name.partition(".")[0] == "trl":  # it freezes only as its flags say
        script = Script(
            may_freeze=False, mentions_lora=False, uses_trainer=True, makes_optimizer=False
        )
        methods = (command.script.rpartition(".")[2], *positional[:1])  # `trl sft`, or its module
        script.settings["trainer_class"] = [f"{method.upper()}Trainer" for method in methods]
    given.add_defaults(script.defaults, f"{command.script}'s defaults")
    return given.add(script.settings, command.script, strict=False), script


def _model_name(options: Options) -> tuple[str, bool]:
    """And whether the Hub may know it."""
    name = options.text(*_MODEL_KEYS)
    if name and name not in ("yes", "no"):  # `--pretrained` is a switch in many scripts
        return name, True
    name = options.text(*_LOOSE_MODEL_KEYS) or ""
    return name, "/" in name


def _find_model(
    options: Options, environ: Mapping[str, str], cwd: Path, *, ask_hub: bool
) -> tuple[Model | None, str]:
    """The model, or else why not."""
    name, may_be_on_hub = _model_name(options)
    if not name:
        return None, "the model's name, in the arguments, the trainer's file or the script"
    wanted = ModelName(
        name,
        revision=options.text("revision", "model_revision", "revision_of_model"),
        subfolder=options.text("subfolder"),
        cache_dir=options.text("cache_dir"),
        ask_hub=ask_hub and may_be_on_hub and not options.flag("local_files_only"),
    )
    try:
        return size_model(wanted, environ, cwd, options.problems), ""
    except UsageError as error:
        log_swallowed()
        return None, f"the size of {name}: {error}"


def _with_order_of_calls(engine: Engine, launcher: Options, script: Script) -> Engine:
    """Sharded loading needs the engine to be known before the model is loaded."""
    if not engine.loads_sharded or script.first_call is FirstCall.ARGUMENTS:
        return engine
    if script.first_call is FirstCall.LOAD:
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
    keys = ("deepspeed", "deepspeed_config")
    engine_is_a_default = options.is_default(*keys) and bool(options.raw(*keys))
    return only_evaluates or engine_is_a_default or options.is_computed("save_strategy")


def _read(
    command: Command,
    file: ScriptFile,
    launch: Launch,
    environ: Mapping[str, str],
    cwd: Path,
    parameters: int | None,
) -> Job:
    problems = launch.settings.problems
    options, script = _read_options(command, file, environ, cwd, problems)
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
    engine_guess = None
    try:
        engine = _read_engine(options, launch, script, job, cwd)
        if engine.name == "torch":
            engine, engine_guess = guess_engine(options, script, command.launcher, job.script)
        job = replace(job, engine=engine)
    except UsageError as error:
        log_swallowed()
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
    guesses = [engine_guess, missing]
    if script.starts_ranks and launch.local_ranks == 1 and not launch.guess:
        guesses.insert(0, f"how many ranks {job.script} starts: planned for one")
    in_doubt = script.model_in_doubt and not parameters
    if in_doubt and model:
        guesses.append(f"which of its models {job.script} trains: planned for {model.name}")
    zero = "deepspeed.zero_optimization"
    unseen_engine = options.is_computed("deepspeed", "fsdp") and job.engine.name == "torch"
    if not engine_guess and (unseen_engine or options.is_computed(zero, f"{zero}.stage")):
        guesses.append(
            f"the DeepSpeed or FSDP settings that {job.script} works out: planned for none"
        )
        in_doubt = True
    problems += obstacles_to_resuming(
        job.versions,
        environ,
        may_use_trainer=job.training.uses_trainer
        or not (script.was_read and script.makes_optimizer),
        uses_deepspeed=job.engine.name == "deepspeed",
    )
    return replace(
        job,
        model=model,
        model_name=_model_name(options)[0],
        may_need_more=any(guesses) or bool(launch.guess and not launch.single_without_gpus),
        in_doubt=in_doubt
        or job.engine.is_guess
        or launch.layout_in_doubt
        or _may_do_less(options, script),
        readable=readable,
        notes=tuple(problem.removeprefix(f"{cwd}/") for problem in problems),
        guesses=tuple(filter(None, [launch.guess, *guesses])),
    )


def read_job(
    command: Command,
    *,
    environ: Mapping[str, str],
    cwd: Path,
    parameters: int | None,
    script_file: ScriptFile | None = None,
) -> Job:
    """Raises UsageError only for a config file that the launcher could not read either."""
    launch = read_launch(command, environ, cwd, problems=[])
    try:
        file = script_file or load_script(command, cwd)
        return _read(command, file, launch, environ, cwd, parameters)
    except Exception as error:  # a job needs no estimate to run
        log_swallowed()
        note = f"going on without an estimate: {type(error).__name__}: {error}"
        return Job(command.script, launch.local_ranks, launch.nodes, notes=(note,), readable=False)


def as_reported(job: Job, facts: AboutToTrain, rank: RankInfo | None) -> Job:
    """The job as its own ranks report it, in place of what we read beforehand."""
    tensors = tuple(
        TensorGroup(name, tuple(shape), *sizes) for name, shape, *sizes in facts.tensors
    )
    options, launcher = Options([]).add(facts.settings, _REPORTED_SOURCE), Options([])
    options.add({"calls_evaluate": bool(job.training.evaluation)}, job.script)
    script = Script(was_read=True, loads=1, may_freeze=False, mentions_lora=False)
    script.uses_trainer = "save_strategy" in facts.settings
    engine = read_engine(options, launcher, Path(), trainer_fsdp_version=1)
    loading = read_loading(options, launcher, script, engine)
    training = read_training(options, launcher, script, Path())
    parameters = sum(group.parameters for group in tensors)
    # Unless we read otherwise, the weights may well be mapped from their files.
    stored_dtype = job.model.stored_dtype if job.model else loading.dtype
    model = Model(
        parameters,
        _REPORTED_SOURCE,
        name=facts.model_name,
        stored_dtype=stored_dtype,
        tensors=tensors,
    )
    return replace(
        job,
        local_ranks=rank.local_world_size if rank else job.local_ranks,
        nodes=max(rank.world_size // rank.local_world_size, 1) if rank else job.nodes,
        model=model if parameters else None,
        loading=replace(loading, copies=job.loading.copies),
        engine=engine,
        training=replace(
            training,
            trainable_parameters=facts.trainable_parameters,
            lora=training.lora and (job.training.lora or training.lora),
            sequence_length=training.sequence_length or job.training.sequence_length,
            data_file_bytes=job.training.data_file_bytes,
            compiles=training.compiles or job.training.compiles,
        ),
        single_without_gpus=False,
        in_doubt=False,
        may_need_more=False,
        readable=True,
    )
