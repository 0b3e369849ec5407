"""Real OOM kills, by the real kernel."""

import filecmp
import sys

import pytest

from safelaunch.sizes import MIB
from tests import harness
from tests.e2e.support import DIRECT, demo_job, in_private_mounts, made

SHORT_BY_BYTES = 300 * MIB
KERNEL_ONLY = ["--watchdog", "off"]


def test_a_job_that_the_kernel_kills_finishes_under_safelaunch(tmp_path, cgroups):
    reference, dead, ours = (made(tmp_path / name) for name in ("reference", "dead", "ours"))
    limit_bytes = harness.plain(demo_job(), reference).ok().peak_bytes - SHORT_BY_BYTES

    plain = harness.plain(demo_job(), dead, limit_bytes=limit_bytes)
    assert (plain.status, plain.oom_kills > 0) == (1, True)
    assert "exitcode: -9" in plain.stderr

    run = harness.safelaunch([*KERNEL_ONLY, *demo_job()], ours, limit_bytes=limit_bytes).ok()
    first = harness.journal_records(ours, "attempt_ended")[0]
    assert f"rank {first['rank']} ran out of host RAM while training, after step" in run.said
    assert "the limit is that of cgroup" in run.said
    assert "the kernel counted" in run.said and run.oom_kills
    assert "attempt 2 resumes from out/checkpoint-14, using 2 loader workers per rank" in run.said
    assert filecmp.cmp(ours / "out/model.safetensors", reference / "out/model.safetensors", False)


HOG = "import sys; held = [bytes([1]) * 2**20 for _ in range(400)]; print('survived')"


def test_with_no_progress_and_no_remedy_it_stops_with_advice(tmp_path, cgroups):
    run = harness.safelaunch(
        [*KERNEL_ONLY, "--memory-limit", "100M", "--force", *DIRECT, "-c", HOG], tmp_path
    )
    assert (run.status, run.stdout) == (137, "")
    assert "the kernel counted 1 OOM kill" in run.said
    assert "not retrying: no remedy is left" in run.said
    assert "give it more than 100 MiB" in run.said
    assert len(harness.journal_records(tmp_path, "attempt_began")) == 1


def test_an_oom_kill_of_a_child_is_seen_through_a_shell_script(tmp_path, cgroups):
    command = ["--launcher", "none", "bash", "-c", '"$0" -I -c "$1"; exit 1', sys.executable, HOG]
    run = harness.safelaunch(
        [*KERNEL_ONLY, "--memory-limit", "100M", "--force", *command], tmp_path
    )
    assert run.status == 137
    assert "ran out of host RAM" in run.said


@pytest.mark.parametrize("held_mib, status", [(400, 137), (20, 0)])
def test_without_a_cgroup_safelaunch_enforces_the_limit(tmp_path, cgroups, held_mib, status):
    hog = f"import signal; held = bytes([1]) * {held_mib} * 2**20; {status} and signal.pause()"
    hide_cgroups = "mount -t tmpfs -o ro none /sys/fs/cgroup"
    command = ["safelaunch", "--memory-limit", "100M", "--force", *DIRECT, "-c", hog]
    run = harness.Running(in_private_mounts(hide_cgroups, *command), tmp_path).finish()
    assert run.status == status, run.stderr
    assert "safelaunch enforces it by watching" in run.said
    assert ("safelaunch ended the attempt at that limit" in run.said) == bool(status)


def test_a_retry_prefetches_less(tmp_path, cgroups):
    script = """
import torch
loader = torch.utils.data.DataLoader(range(4), num_workers=1, prefetch_factor=4)
batches = iter(loader)
print(loader.prefetch_factor, flush=True)
held = [bytes([1]) * 2**28 for _ in range(loader.prefetch_factor)]
"""
    run = harness.safelaunch(
        [*KERNEL_ONLY, "--memory-limit", "900M", *DIRECT, "-c", script], tmp_path
    ).ok()
    assert run.stdout.split() == ["4", "1"]
    assert "the kernel counted" in run.said
    assert "prefetching 1 batch per loader worker" in run.said


def test_workers_that_the_plan_cuts_from_inside_the_script_are_named(tmp_path):
    script = """
import accelerate, torch
model = torch.nn.Linear(4000, 4000)
loader = torch.utils.data.DataLoader(range(8), num_workers=64)
parts = model, torch.optim.AdamW(model.parameters()), loader
print(accelerate.Accelerator(cpu=True).prepare(*parts)[2].num_workers)
"""
    run = harness.safelaunch(["--assume-memory", "500M", *DIRECT, "-c", script], tmp_path).ok()
    workers = int(run.stdout.split()[-1])
    assert workers < 64
    assert f"using {workers} loader worker" in run.said
