"""What the user could change to make a job fit, and warnings about disk space."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from safelaunch.job.policy import Job, Lora
from safelaunch.plan.policy.amounts import (
    FLOAT32_BYTES,
    HALF_BYTES,
    Amounts,
    is_dtype_known,
    load_dtype,
)
from safelaunch.plan.policy.batches import has_uncounted_predictions, tokens_per_row
from safelaunch.plan.policy.common import queued_batches_size
from safelaunch.sizes import MIB, format_size

_MOST_NODES = 64
# Between GPUs with no direct link, NCCL sends through /dev/shm; Docker's 64 MiB is too little.
_COLLECTIVE_SHM_BYTES_PER_RANK = 64 * MIB


def _other_settings(job: Job) -> Iterator[tuple[str, Job]]:
    engine, training = job.engine, job.training

    def with_engine(**changes: object) -> Job:
        return replace(job, engine=replace(engine, **changes))  # type: ignore[arg-type]

    if engine.zero_stage == 3:
        if engine.gathers_on_save:
            yield "turn off the 16-bit gather at saves", with_engine(gathers_on_save=False)
        if not engine.loads_sharded:
            yield "turn on zero.Init before the model is loaded", with_engine(loads_sharded=True)
        if engine.optimizer_offload == "cpu":
            parameters = engine.parameter_offload and "nvme"
            yield (
                "offload to NVMe",
                with_engine(optimizer_offload="nvme", parameter_offload=parameters),
            )
    elif engine.zero_stage and not engine.optimizer_offload:
        yield "use ZeRO-3", with_engine(zero_stage=3, loads_sharded=True)
    if engine.name == "deepspeed" and engine.optimizer_offload == "cpu":
        yield "set pin_memory to false", with_engine(pins_optimizer=False, pins_parameters=False)
    if engine.optimizer_offload or engine.parameter_offload:
        on_device = with_engine(optimizer_offload=None, parameter_offload=None)
        yield "offload nothing (if the GPUs have room)", on_device
    if engine.name == "fsdp" and engine.gathers_on_save:
        yield "save a sharded state dict", with_engine(gathers_on_save=False)
    if (evaluation := training.evaluation) and evaluation.batch_size > 1:
        smaller = replace(training, evaluation=replace(evaluation, batch_size=1))
        yield "evaluate in batches of one row", replace(job, training=smaller)
    in_half = replace(job.loading, dtype="bfloat16", dtype_known=True)
    yield "load in bfloat16", replace(job, loading=in_half)
    if not training.lora:
        with_lora = replace(training, lora=Lora(), trainable_parameters=None)
        yield "train with LoRA", replace(job, training=with_lora)


def ways_out(job: Job, fits: Callable[[Job], bool]) -> list[str]:
    """Each is enough by itself. We make none of these changes: they are the user's to choose."""
    more_nodes = range(job.nodes + 1, _MOST_NODES + 1) if job.engine.name != "torch" else ()
    nodes = None
    if more_nodes and fits(replace(job, nodes=_MOST_NODES)):
        nodes = next(count for count in more_nodes if fits(replace(job, nodes=count)))
    ways = [f"use {nodes} nodes"] if nodes else []
    fewer = (count for count in (job.local_ranks // 2, job.local_ranks // 4, 1) if count)
    if ranks := next((count for count in fewer if fits(replace(job, local_ranks=count))), None):
        ways.append(f"run {ranks} rank{'s' * (ranks > 1)} on each node")
    return ways + [text for text, changed in _other_settings(job) if fits(changed)]


def not_found(job: Job) -> list[str]:
    """What we could not read, and what we took in its place."""
    found, training = list(job.guesses), job.training
    if job.model is None:
        return found
    if not is_dtype_known(job, job.model):
        found.append(f"the dtype that it loads: planned for {load_dtype(job, job.model)}")
    evaluation = training.evaluation
    if not training.length_is_known and (
        training.on_cpu or (evaluation and evaluation.gathers_logits)
    ):
        found.append(
            f"the length of its rows: planned for {tokens_per_row(training).likely} tokens"
        )
    if has_uncounted_predictions(job):
        found.append("the number of rows that it evaluates: planned for one batch")
    return found


def checkpoint_bytes(amounts: Amounts) -> float:
    training, engine = amounts.training, amounts.engine
    saved = amounts.trainable_size.likely
    optimizer = saved * amounts.moments.likely
    if engine.name == "deepspeed":
        trainable = amounts.trainable.likely
        if engine.precision or training.mixed_precision:
            saved = trainable * HALF_BYTES
        optimizer = trainable * FLOAT32_BYTES * (1 + amounts.moments.likely)
        optimizer += saved * (engine.zero_stage < 3)  # DeepSpeed's own file of weights
        saved *= engine.zero_stage < 3 or engine.gathers_on_save
    elif engine.name == "fsdp" and engine.gathers_on_save:
        optimizer += saved  # likewise
    return saved + optimizer * training.saves_optimizer


def space_warnings(job: Job) -> list[str]:
    warnings = []
    shm_bytes = queued_batches_size(job.training, {}).high * job.local_ranks
    if job.local_ranks > 1 and not job.training.on_cpu:
        shm_bytes += _COLLECTIVE_SHM_BYTES_PER_RANK * job.local_ranks
    if job.shm_free_bytes is not None and job.shm_free_bytes < shm_bytes:
        warnings.append(
            f"/dev/shm has {format_size(job.shm_free_bytes)} free here, and loader workers and"
            f" collectives may need {format_size(shm_bytes)}: enlarge it (Docker's --shm-size)"
        )
    if job.model and job.readable and job.training.saves and job.disk_free_bytes is not None:
        size = checkpoint_bytes(Amounts(job, job.model, {}))
        at_once = (job.training.kept_checkpoints or 1) + 1  # the oldest goes only after a save
        if job.disk_free_bytes < size * at_once:
            warnings.append(
                f"the disk of {job.output_dir or 'the working directory'} has"
                f" {format_size(job.disk_free_bytes)} free, and {at_once} checkpoints of about"
                f" {format_size(size)} each need {format_size(size * at_once)}"
            )
    return warnings
