"""The rarer layouts, as the real libraries write them: experts, pipelines, NVMe, bare shards."""

import shutil
import sys
from pathlib import Path

import pytest
from safetensors.numpy import load_file

from safelaunch.checkpoints.layouts.verify import judge_all, problem_of
from safelaunch.sizes import MIB
from tests import harness
from tests.e2e.engine_support import (
    EXACT_MALLOC,
    FEW_LIVE_WEIGHTS,
    OFFLOAD,
    SPARE,
    TRAIN,
    damaged_in_turn,
    llama,
    watch,
    words,
)
from tests.e2e.support import DIRECT, made, result_in, steps_in

# Layer 3 has no weights, and without ZeRO nothing names those of the others.
SHOWN_ONLY_BY_SIBLINGS = {
    "experts-0": [],
    "experts-1": [],
    "pipeline-0": [0, 2, 3, 4],
    "pipeline-1": [3],
}


def test_every_file_of_experts_and_pipelines_is_needed_whole(tmp_path):
    harness.plain([*harness.ddp_flags(2), harness.JOBS / "engine_layouts.py"], tmp_path).ok()
    for series, layers in SHOWN_ONLY_BY_SIBLINGS.items():
        folder, unseen_alone = tmp_path / series, []
        assert [each.problem for each in judge_all(folder, deep=True)] == [None, None]
        for name, damage in damaged_in_turn(folder / "step_2"):
            first, second = judge_all(folder, deep=False)
            assert first.problem is None
            assert bool(second.problem) == (name not in SPARE), (series, name, damage)
            unseen_alone += [name] * second.is_by_siblings
        assert unseen_alone == [f"pytorch_model/layer_{each:02}-model_states.pt" for each in layers]


def distance(folder, other):
    """The largest difference between two runs' final weights."""
    ours, theirs = (load_file(each / "final/model.safetensors") for each in (folder, other))
    return max(abs(ours[name] - theirs[name]).max() for name in ours)


COMPILE_NVME_OPS = """
from deepspeed.ops.op_builder import AsyncIOBuilder, PinMemoryBuilder
AsyncIOBuilder().load(), PinMemoryBuilder().load()
"""


@pytest.mark.usefixtures("cgroups")
def test_a_job_moves_to_nvme_and_resumes_from_there(tmp_path):
    harness.require(Path("/usr/include/libaio.h").exists(), "libaio-dev")
    zero = OFFLOAD | FEW_LIVE_WEIGHTS | {"sub_group_size": 500_000}

    def job(output, **more):
        options = {"model": llama("10M"), "dtype": "float32", "zero": zero} | more
        return [*harness.ddp_flags(2), TRAIN, *words("deepspeed-3", output, **options)]

    harness.run([sys.executable, "-c", COMPILE_NVME_OPS], tmp_path).ok()  # too large for the limit
    reference = watch(["accelerate", "launch", *job("reference")], tmp_path, EXACT_MALLOC)
    reference.result.ok()
    limit_bytes = reference.peak_bytes("step") - 30 * MIB
    flags = ["--allow-remedies", "nvme_offload", "--nvme-dir", made(tmp_path / "nvme")]
    flags += ["--light-engine", "on", "--watchdog", "off", "--force"]
    env = EXACT_MALLOC | {"FAULTS": "step-3@1"}
    ours = watch(["safelaunch", *flags, *job("ours")], tmp_path, env, limit_bytes=limit_bytes)
    said = ours.result.ok().said
    assert "ran out of host RAM" in said and "offloading the optimizer to NVMe" in said
    assert "resumes from ours/checkpoint-2" in said and "restored the optimizer's state" in said
    assert distance(tmp_path / "ours", tmp_path / "reference") < 1e-6

    # The plain launcher loads the same checkpoint, and says nothing of what it leaves out.
    on_nvme = zero | {"offload_optimizer": {"device": "nvme", "nvme_path": str(tmp_path / "other")}}
    harness.plain(job("plain", zero=on_nvme, start="ours/checkpoint-2"), tmp_path).ok()
    assert distance(tmp_path / "plain", tmp_path / "reference") > 1e-4

    checkpoint = shutil.copytree(tmp_path / "ours/checkpoint-2", tmp_path / "copy/checkpoint-2")
    assert list(checkpoint.rglob("exp_avg*.swp")) and problem_of(checkpoint, deep=True) is None
    for name, damage in damaged_in_turn(checkpoint):
        assert name in SPARE or problem_of(checkpoint), (name, damage)


@pytest.mark.parametrize("way", ["bare", "inside"])
def test_torn_distributed_shards_are_not_resumed_from(tmp_path, way):
    job = [harness.JOBS / "engine_distributed_loop.py", way]
    harness.run(["python", *job], made(tmp_path / "reference")).ok()
    flags = ["--checkpoint-dir", "out"] * (way == "bare")
    folder = made(tmp_path / "ours")
    said = harness.safelaunch([*flags, *DIRECT, *job], folder, env={"FAULTS": "save-4"}).ok().said
    assert "got a SIGKILL" in said and "resumes from out/step_2" in said
    assert steps_in(folder) == "1 2 3 4 3 4 5 6"
    assert result_in(folder) == result_in(tmp_path / "reference")
