"""The job as its own ranks report it, in place of what we read beforehand."""

from dataclasses import replace
from pathlib import Path

from safelaunch.job.engine import read_engine
from safelaunch.job.options import Options
from safelaunch.job.script import Script
from safelaunch.job.training import read_loading, read_training
from safelaunch.policy.job import Job, Model, TensorGroup
from safelaunch.protocol.facts import AboutToTrain
from safelaunch.protocol.process import RankInfo

_SOURCE = "the running script"


def as_reported(job: Job, facts: AboutToTrain, rank: RankInfo | None) -> Job:
    tensors = tuple(
        TensorGroup(name, tuple(shape), *sizes) for name, shape, *sizes in facts.tensors
    )
    options, launcher = Options([]).add(facts.settings, _SOURCE), Options([])
    script = Script(was_read=True, loads=1, may_freeze=False, mentions_lora=False)
    script.uses_trainer = "save_strategy" in facts.settings
    engine = read_engine(options, launcher, Path(), trainer_fsdp_version=1)
    loading = read_loading(options, launcher, script, engine)
    training = read_training(options, launcher, script, Path())
    parameters = sum(group.parameters for group in tensors)
    # Unless we read otherwise, the weights may well be mapped from their files.
    stored_dtype = job.model.stored_dtype if job.model else loading.dtype
    model = Model(
        parameters, _SOURCE, name=facts.model_name, stored_dtype=stored_dtype, tensors=tensors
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
        ),
        single_without_gpus=False,
        in_doubt=False,
        readable=True,
    )
