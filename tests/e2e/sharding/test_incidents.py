"""Five public reports, scaled down: the plain launcher is killed, and safelaunch finishes.

Each job first runs without a limit. That gives the result to match, and the limit: a little
below the peak of the phase that the report died in.
"""

import pytest

from safelaunch.sizes import MIB
from tests import harness
from tests.e2e.engine_support import (
    EXACT_MALLOC,
    FEW_LIVE_WEIGHTS,
    OFFLOAD,
    TRAIN,
    llama,
    model_files,
    result_of,
    watch,
    words,
)

pytestmark = pytest.mark.usefixtures("cgroups")

ENV = EXACT_MALLOC | {"PYTHONPATH": harness.JOBS}
BELOW_THE_PEAK_BYTES = 40 * MIB


def accelerate(job):
    return ["accelerate", "launch", *harness.ddp_flags(2), *job]


def safelaunch(job):
    return ["safelaunch", *harness.ddp_flags(2), *job]


def unlimited(argv, folder):
    watched = watch(argv, folder, ENV)
    watched.result.ok()
    return watched


def assert_killed(argv, folder, limit_bytes, phase):
    killed = watch(argv, folder, ENV, limit_bytes=limit_bytes)
    assert killed.result.status != 0 and killed.result.oom_kills >= 1
    assert killed.last_phase == phase


def replay(tmp_path, job, phase, limit_from=lambda watched, peak: peak - BELOW_THE_PEAK_BYTES):
    """What safelaunch said, once it has given the files of the run without a limit."""
    reference = unlimited(accelerate(job), tmp_path / "reference")
    limit_bytes = limit_from(reference, reference.peak_bytes(phase))
    assert_killed(accelerate(job), tmp_path / "plain", limit_bytes, phase)
    ours = watch(safelaunch(job), tmp_path / "ours", ENV, limit_bytes=limit_bytes).result.ok()
    assert model_files(tmp_path / "ours/out/final") == model_files(tmp_path / "reference/out/final")
    return ours.said


def test_save_spike(tmp_path):
    """ZeRO-3 with all state offloaded. In float32, so that a smaller model shows it."""
    options = {"model": llama("50M"), "dtype": "float32", "zero": OFFLOAD | FEW_LIVE_WEIGHTS}
    said = replay(tmp_path, [TRAIN, *words("deepspeed-3", "out", steps=1, **options)], "save")
    assert not list((tmp_path / "plain/out").glob("checkpoint-1/*.safetensors"))
    assert "saving without a host copy" in said and "attempt 2" not in said


def test_resume_spike(tmp_path):
    """One rank under DeepSpeed's launcher, with the config and the checkpoint set by the script."""
    zero = {"offload_optimizer": {"device": "cpu"}} | FEW_LIVE_WEIGHTS
    options = {"model": llama("50M"), "zero": zero, "steps": 3}
    options["arguments"] = {"save_strategy": "no"}  # but for the fresh run
    (tmp_path / "hostfile").write_text("localhost slots=1\n")

    def command(output, **more):
        flags = ["-H", "hostfile", "--no_ssh_check", "--master_addr", "127.0.0.1"]
        flags += ["--master_port", harness.free_port()]
        return ["deepspeed", *flags, TRAIN, *words("deepspeed-3", output, **options | more)]

    fresh = unlimited(command("fresh", arguments={}), tmp_path)
    level_bytes = fresh.of("step")[-1].start_bytes
    limit_bytes = fresh.peak_bytes("step") + 130 * MIB  # the checkpoint takes 200 more than a step
    assert_killed(command("plain", start="fresh/checkpoint-2"), tmp_path, limit_bytes, "resume")
    argv = ["safelaunch", "--launcher", *command("ours", start="fresh/checkpoint-2")]
    ours = watch(argv, tmp_path, ENV, limit_bytes=limit_bytes)

    said = ours.result.ok().said
    assert "mapping the checkpoint" in said and "attempt 2" not in said
    assert ours.of("step")[-1].start_bytes < level_bytes + 60 * MIB  # the supervisor is 30 of it
    loss = result_of(tmp_path / "fresh")["loss"]
    assert result_of(tmp_path / "ours")["loss"] == pytest.approx(loss, abs=2e-3)


def test_slurm_limit(tmp_path):
    """ZeRO-1 in float32 under a cgroup's limit, with a stand-in for the GPU and its large model.

    The stand-in's copies are larger than its weights say, so it takes a failure to learn of them.
    """
    job = [TRAIN, *words("deepspeed-1", "out", dtype="float32", steps=1, full_device=400)]

    def room_for_one(watched, _):
        return watched.of("setup")[0].start_bytes + 600 * MIB

    said = replay(tmp_path, job, "setup", room_for_one)
    assert "ran out of host RAM while setting up" in said
    assert "ZeRO flattens the weights on 1 rank at a time" in said


def test_gather_with_lora(tmp_path):
    """ZeRO-1, LoRA with modules to save, started as a module, saving at the epoch's end."""
    options = {"model": llama("50M"), "steps": 1, "arguments": {"save_strategy": "epoch"}}
    flags = ["--copies-overlap", "--lora", "embed_tokens", "lm_head"]
    job = words("deepspeed-1", "out", *flags, **options)
    said = replay(tmp_path, ["-m", TRAIN.stem, *job], "save")
    assert "saving without a host copy" in said and "attempt 2" not in said


def test_n_copies(tmp_path):
    """LoRA with efficient loading on. FSDP2 stands in: FSDP1's efficient loading needs a GPU."""
    options = {"model": llama("50M"), "dtype": "float32", "arguments": {"save_strategy": "no"}}
    job = [TRAIN, *words("fsdp-full", "out", "--lora", steps=1, **options)]
    assert "2 ranks share one copy" in replay(tmp_path, job, "load")
