"""A kill and a stop change neither the result nor what the job needs of its device."""

import json
import shutil
import sys

import pytest

from tests import harness
from tests.e2e.engine_support import llama
from tests.e2e.support import DIRECT, endings_in, made
from tests.gpu.support import (
    IS_GPU,
    assert_planned_for,
    killed_and_stopped,
    loop,
    on_a_gpu,
    plain,
    require,
    trainer,
)

DRAWS = harness.JOBS / "gpu_draws.py"


@pytest.mark.parametrize("kernels", ["default", "deterministic"])
@pytest.mark.parametrize("kind", ["loop", "trainer"])
def test_bf16_with_dropout(kind, kernels, tmp_path):
    is_deterministic = kernels == "deterministic"
    if kind == "loop":
        job = loop(*["--deterministic"] * is_deterministic)
    else:
        job = trainer(bf16=True, full_determinism=is_deterministic)
    first, second = (plain(job, tmp_path / name)["weights"] for name in ("first", "second"))
    result, said = killed_and_stopped(job, tmp_path / "ours")
    assert "may not be exact" not in said
    if first == second:
        assert result["weights"] == first
    else:
        assert IS_GPU and not is_deterministic
        assert ": exact" not in said
    if is_deterministic or not IS_GPU:
        assert said.count(": exact") == 2


@pytest.mark.parametrize("kind", ["loop", *on_a_gpu("trainer")])  # it has no scaler on the CPU
def test_fp16_keeps_its_loss_scale(kind, tmp_path):
    if kind == "loop":
        job, first_scale = loop("--dtype=float16", "--deterministic"), 16
    else:
        job, first_scale = trainer(fp16=True, full_determinism=True), 65536
    expected = plain(job, tmp_path / "plain")
    result, _ = killed_and_stopped(job, tmp_path / "ours")
    assert result["loss_scale"] == expected["loss_scale"] != first_scale
    assert result["weights"] == expected["weights"]


def test_expandable_segments_change_no_result(tmp_path):
    job = loop("--deterministic")
    expected = plain(job, tmp_path / "plain")
    env = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
    result, _ = killed_and_stopped(job, tmp_path / "ours", env)
    assert result["weights"] == expected["weights"]
    if IS_GPU:
        assert result["has_expandable_segments"] and not expected["has_expandable_segments"]


@pytest.mark.parametrize("kind", ["lora", *on_a_gpu("qlora", "paged")])
def test_an_adapter_resumes_in_the_memory_that_it_trained_in(kind, tmp_path):
    require("peft")
    if kind != "lora":
        require("bitsandbytes")
    job = trainer(
        f"--lora_r={256 if IS_GPU else 8}",  # bitsandbytes pages no state of under 100,000 values
        *["--load_in_4bit"] * (kind == "qlora"),
        model=llama("250M" if IS_GPU else "1M"),
        optim="paged_adamw_32bit" if kind == "paged" else "adamw_torch",
        full_determinism=True,
    )
    expected = plain(job, tmp_path / "plain")
    result, _ = killed_and_stopped(job, tmp_path / "ours")
    assert result["weights"] == expected["weights"]
    assert result["state_bytes"] == expected["state_bytes"] > 0
    assert (expected["paged_bytes"] > 0) == (kind == "paged")
    assert result["paged_bytes"] == expected["paged_bytes"]
    if IS_GPU:
        assert result["gpu_peak_bytes"] < 1.05 * expected["gpu_peak_bytes"]
    assert_planned_for(tmp_path / "ours")


def test_an_adapter_is_not_loaded_on_another_ranks_gpu(tmp_path):
    require("peft")
    result, _ = killed_and_stopped(trainer("--lora_r=8"), tmp_path)
    # To safetensors, a bare "cuda" is GPU 0 on every rank.
    assert result["adapter_devices"] in (["cpu"], ["cuda:0"])


def draws_in(folder):
    return list(map(json.loads, (folder / "draws").read_text().splitlines()))


def test_our_seed_yields_to_a_state_that_the_script_sets_before_cuda_starts(tmp_path):
    theirs, ours = made(tmp_path / "plain"), made(tmp_path / "ours")
    harness.run([sys.executable, DRAWS], theirs).ok()
    shutil.copy(theirs / "state-seen.pt", ours / "state.pt")
    harness.safelaunch([*DIRECT, DRAWS], ours).ok()
    assert draws_in(ours) == draws_in(theirs)


def test_an_unseeded_script_draws_the_same_numbers_in_each_attempt(tmp_path):
    harness.safelaunch(["--retries=1", *DIRECT, DRAWS], tmp_path, env={"FAULTS": "drawn"}).ok()
    assert endings_in(tmp_path) == ["killed", "success"]
    first, second = draws_in(tmp_path)
    assert first == second
