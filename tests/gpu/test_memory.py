"""Host RAM that the GPU's driver holds, in our figure and in the kernel's."""

import json
import time
from importlib.metadata import version

import pytest

from safelaunch.sizes import MIB
from tests import harness
from tests.e2e.support import DIRECT
from tests.gpu.support import IS_GPU, loop, on_a_gpu, require

SETTLING_S = 0.5
SETTLING_WITH_NO_CGROUP_S = 10  # where a job far from its limit is measured seldom


def measure(job, folder, moment):
    """Our figure while the job waits, and the cgroup's if it has one."""
    job.wait_for(folder / moment)
    charged_bytes = json.loads((folder / moment).read_text())
    after_s = time.time() + (SETTLING_S if charged_bytes else SETTLING_WITH_NO_CGROUP_S)

    def samples():
        return [x for x in harness.journal_records(folder, "sampled") if x["time_s"] > after_s]

    used_bytes = harness.wait_until(samples, "a sample", timeout_s=120)[-1]["used_bytes"]
    (folder / f"go-{moment}").touch()
    return used_bytes, charged_bytes


def growth_bytes(kind, blocks_mib, folder, env=None):
    command = [*DIRECT, *loop("--trouble", kind, "--blocks-mib", *blocks_mib)]
    job = harness.start_safelaunch(command, folder, env=env)
    (ours_before, charged_before), (ours, charged) = (
        measure(job, folder, moment) for moment in ("before", "after")
    )
    job.finish().ok()
    if charged:
        assert ours - ours_before == pytest.approx(charged - charged_before, rel=0.1)
    return ours - ours_before


@pytest.mark.parametrize("kind", ["pinned", *on_a_gpu("paged")])
def test_our_figure_has_what_the_driver_holds(kind, tmp_path):
    if kind == "paged":
        require("bitsandbytes")
    blocks_mib = [256] * (16 if IS_GPU else 1)
    assert growth_bytes(kind, blocks_mib, tmp_path) == pytest.approx(sum(blocks_mib) * MIB, rel=0.1)


@pytest.mark.parametrize("threshold_mib", [None, 64])
def test_pinned_blocks_are_rounded_up_only_below_the_threshold(threshold_mib, tmp_path):
    env = {}
    if threshold_mib:
        if tuple(map(int, version("torch").split(".")[:2])) < (2, 13):
            pytest.skip("needs torch 2.13")
        env["PYTORCH_ALLOC_CONF"] = f"pinned_max_round_threshold_mb:{threshold_mib}"
    count = 8 if IS_GPU else 2
    block_mib = 256 if IS_GPU and not threshold_mib else 129
    grown_bytes = growth_bytes("pinned", [129] * count, tmp_path, env)
    assert grown_bytes == pytest.approx(count * block_mib * MIB, rel=0.1)
