"""Weights on their way to the device: shared, and sized."""

import json

import pytest

from safelaunch.sizes import MIB
from tests import harness
from tests.e2e.engine_support import llama
from tests.e2e.support import DIRECT, made
from tests.gpu.support import DEVICE, IS_GPU, on_a_gpu, plain_ranks, require, torchrun

LOAD = harness.JOBS / "gpu_load.py"
SIZE = "250M" if IS_GPU else "60M"


def report_of(folder, rank=0):
    report = json.loads((folder / f"rank-{rank}.json").read_text())
    assert report["devices"] == [DEVICE]
    return report


def test_shared_weights_are_cast_and_moved_with_no_private_copy(tmp_path):
    job = [LOAD, llama(SIZE), "moved"]
    plain_ranks(1, job, tmp_path / "plain")
    flags = ["--share-weights=on", "--launcher=torchrun", *torchrun(2)]
    assert "2 ranks share" in harness.safelaunch([*flags, *job], made(tmp_path / "ours")).ok().said
    expected = report_of(tmp_path / "plain")
    assert expected["loaded_bytes"] > 0.9 * expected["copy_bytes"]
    for rank in (0, 1):
        shared = report_of(tmp_path / "ours", rank)
        assert shared["weights"] == expected["weights"]
        assert max(shared["loaded_bytes"], shared["moved_bytes"]) < 0.2 * shared["copy_bytes"]


@pytest.mark.parametrize("way", ["direct", *on_a_gpu("quantised")])
def test_a_load_is_sized_by_the_host_ram_that_it_takes(way, tmp_path):
    """Too large a size makes the ranks load in turn for nothing."""
    if way == "quantised":
        require("bitsandbytes")
    harness.safelaunch([*DIRECT, LOAD, llama(SIZE), way], tmp_path).ok()
    report = report_of(tmp_path)
    assert report["peak_bytes"] < 1.25 * report["sized_bytes"] + 64 * MIB
    assert report["sized_bytes"] < 2 * report["peak_bytes"] + 64 * MIB
