"""One copy of the weights a node: the same model and the same training, in less memory."""

import json
import os
import stat
import sys
import tempfile
from pathlib import Path

import pytest

from safelaunch.sizes import MIB
from tests.harness import JOBS, ddp_flags, free_port, plain, run, safelaunch, start_safelaunch

SHARING = ["--share-weights", "on"]
FIDELITY = JOBS / "loading_fidelity.py"
TRAIN = JOBS / "loading_train.py"
# These write to a weight or two, or hold a pair that aliases; those must be private.
PARTLY_PRIVATE = {"written_then_cast", "resumed", "broadcast", "old_format_bin_uncast"}


def reports(folder):
    return [json.loads((folder / f"rank{rank}.json").read_text()) for rank in range(2)]


def values(folder, key):
    return [report[key] for report in reports(folder)]


def two_ranks():
    return ["--launcher", "torchrun", "--nproc_per_node", 2, "--master_port", free_port()]


def write_llama(size, folder):
    run([sys.executable, JOBS / "loading_models.py", size, folder], folder).ok()
    return folder


@pytest.fixture(scope="module")
def llama_60m(tmp_path_factory):
    return write_llama("60M", tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoints")
    run([sys.executable, FIDELITY, folder, "unused", "--prepare"], folder).ok()
    return folder


@pytest.mark.parametrize("transformers", ["5", "4"])
def test_the_script_cannot_tell(transformers, checkpoints, tmp_path, request):
    python = sys.executable if transformers == "5" else request.getfixturevalue("old_python")
    run([python, FIDELITY, checkpoints, "alone"], tmp_path).ok()
    job = [*SHARING, *two_ranks(), FIDELITY, checkpoints, "shared"]
    safelaunch(job, tmp_path, python=python).ok()

    expected = json.loads((tmp_path / "alone/rank0.json").read_text())
    first, second = reports(tmp_path / "shared")
    assert "torch.float32" in str(expected["t5_fp16"]["seen"]["tensors"])  # T5 keeps `wo` so
    for case, alone in expected.items():
        assert alone["shared_share"] < 0.5, case
        assert first[case]["seen"] == alone["seen"], case
        assert second[case]["seen"] | {"saved": 0} == alone["seen"] | {"saved": 0}, case
        for rank in (first, second):
            assert rank[case]["shared_share"] > (0.85 if case in PARTLY_PRIVATE else 0.98), case


def test_copies_that_kill_the_plain_job_fit_although_the_converting_rank_is_killed(
    cgroups, tmp_path
):
    model = write_llama("250M", tmp_path)
    limit_bytes = 2300 * MIB
    plain([*ddp_flags(2), TRAIN, model, "unlimited"], tmp_path).ok()
    died = plain([*ddp_flags(2), TRAIN, model, "limited"], tmp_path, limit_bytes=limit_bytes)
    assert died.status != 0
    assert died.oom_kills

    job = [*ddp_flags(2), TRAIN, model, "shared", "--die-after-writes", 250]
    result = safelaunch(job, tmp_path, limit_bytes=limit_bytes).ok()

    assert "2 ranks share one copy" in result.said
    assert "attempt 2" in result.said
    assert values(tmp_path / "shared", "weights") == values(tmp_path / "unlimited", "weights")
    whole_at_the_kill = json.loads((tmp_path / "killed.json").read_text())
    for report in reports(tmp_path / "shared"):
        assert report["engine"] == "DistributedDataParallel"
        assert report["training_bytes"] < report["copy_bytes"] / 5
        assert 0 < len(whole_at_the_kill) < len(report["shared_files"])
        assert whole_at_the_kill.items() <= report["shared_files"].items()  # not written again


@pytest.mark.parametrize(
    ("strategy", "engine", "moment"),
    # FSDP's shards and gathers, which would be on the device, are host memory here.
    [("zero2", "DeepSpeedEngine", "training_bytes"), ("fsdp", "FSDPPeftModel", "loaded_bytes")],
)
def test_sharded_training_is_the_same(llama_60m, tmp_path, strategy, engine, moment):
    plain([*ddp_flags(2), TRAIN, llama_60m, "plain", "--strategy", strategy], tmp_path).ok()
    job = [*SHARING, *ddp_flags(2), TRAIN, llama_60m, "shared", "--strategy", strategy]
    safelaunch(job, tmp_path).ok()

    pairs = zip(reports(tmp_path / "plain"), reports(tmp_path / "shared"), strict=True)
    for unshared, shared in pairs:
        assert unshared["engine"] == shared["engine"] == engine
        assert unshared["weights"] == shared["weights"]
        assert unshared["loaded_bytes"] > 0.9 * unshared["copy_bytes"]  # on every rank
        assert shared["loaded_bytes"] < 0.1 * shared["copy_bytes"]
        assert shared[moment] < unshared[moment] - 0.4 * shared["copy_bytes"]


def test_zero3_loads_collectively_as_without_us(tmp_path):
    model = write_llama("1M", tmp_path)
    job = [*SHARING, *ddp_flags(2), TRAIN, model, "out", "--strategy", "zero3"]
    result = safelaunch(job, tmp_path).ok()
    assert values(tmp_path / "out", "engine") == ["DeepSpeedEngine"] * 2
    assert values(tmp_path / "out", "shared_files") == [{}, {}]
    assert "share one copy" not in result.said


def test_one_download_shared_memory_as_a_fallback_and_nothing_left_after_a_crash(tmp_path):
    download_bytes = 90_000_000
    with tempfile.TemporaryDirectory(dir="/dev/shm") as memory:
        env = {
            "HF_HUB_CACHE": tmp_path / "hub",
            "SAFELAUNCH_SCRATCH_DIRS": f"{tmp_path / 'no-such-disk'}{os.pathsep}{memory}",
        }
        job = start_safelaunch([*SHARING, *two_ranks(), JOBS / "loading_hub.py"], tmp_path, env=env)
        try:
            for rank in range(2):
                job.wait_for(tmp_path / f"rank{rank}.json")
            (folder,) = Path(memory).iterdir()
            modes = {stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.iterdir())}
        finally:
            job.process.kill()
            result = job.finish()
        assert modes == {0o700, 0o600}
        assert list(Path(memory).iterdir()) == []
    assert "which counts as RAM" in result.said
    # The download, and one copy in half the width.
    assert 1.4 < sum(values(tmp_path, "written_bytes")) / download_bytes < 1.9
