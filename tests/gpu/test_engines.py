"""DeepSpeed and FSDP the low-memory way, with one rank: NCCL takes no more on one GPU."""

import json

import pytest

from tests import harness
from tests.e2e.engine_support import TRAIN, llama, model_files, result_of, words
from tests.e2e.support import endings_in, made, steps_in
from tests.gpu.support import DEVICE, IS_GPU, assert_planned_for, plain_ranks, require, torchrun

OFFLOAD = {"device": "cpu", "pin_memory": True}
ZERO = {
    "deepspeed-2": {"stage": 2, "offload_optimizer": OFFLOAD},
    "deepspeed-3": {
        "stage": 3,
        "offload_optimizer": OFFLOAD,
        "offload_param": OFFLOAD,
        "stage3_gather_16bit_weights_on_model_save": True,
    },
}


@pytest.mark.parametrize("engine", [*ZERO, "fsdp1-full", "fsdp-full"])
def test_the_same_files_a_resume_and_the_plan(engine, tmp_path):
    options = {"arguments": {"use_cpu": not IS_GPU, "full_determinism": True}}
    if IS_GPU or engine != "fsdp1-full":  # whose loading needs a GPU
        options["model"] = llama("250M" if IS_GPU else "10M")
    if engine in ZERO:
        require("deepspeed")
        zero = ZERO[engine] | {"reduce_bucket_size": 1e6, "allgather_bucket_size": 1e6}
        config = {"zero_optimization": zero, "bf16": {"enabled": True}}
        options["deepspeed"] = tmp_path / "ds.json"
        options["deepspeed"].write_text(json.dumps(config | {"train_micro_batch_size_per_gpu": 1}))
    job = [TRAIN, *words(engine, "out", **options)]
    theirs, ours = tmp_path / "plain", made(tmp_path / "ours")
    plain_ranks(1, job, theirs)
    flags = ["--light-engine=on", "--launcher=torchrun", *torchrun(1)]
    said = harness.safelaunch([*flags, *job], ours, env={"FAULTS": "step-3"}).ok().said

    assert endings_in(ours) == ["killed", "success"] and steps_in(ours) == "1 2 3 3 4"
    assert "mapping the checkpoint" in said
    assert result_of(ours / "out")["device"] == DEVICE
    saved, expected = (model_files(each / "out/checkpoint-2") for each in (ours, theirs))
    assert saved.items() >= expected.items()  # we add our state files
    if engine in ZERO:  # whose optimizer on the host does not resume bit for bit
        loss = result_of(theirs / "out")["loss"]
        assert result_of(ours / "out")["loss"] == pytest.approx(loss, abs=2e-3)
    else:
        assert model_files(ours / "out/final") == model_files(theirs / "out/final")
    if "model" in options:
        assert_planned_for(ours)
