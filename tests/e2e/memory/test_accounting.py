"""Memory that the usual counters miss: a driver's, pinned, and all of it under gVisor."""

import mmap
import os
import shlex
import shutil
import sys

import pytest

from safelaunch.host import processes
from safelaunch.sizes import MIB
from tests import harness
from tests.rigs.guest import run_in_guest

FORKS_AND_GROWS = """
import os, sys, time
held = [b"x" * (200 << 20)]
for _ in range(3):
    if not os.fork():
        time.sleep(3)
        os._exit(0)
for _ in range(3):
    os.wait()
print("the forks fitted", flush=True)
for _ in range(100):
    held.append(b"x" * (10 << 20))
    time.sleep(0.1)
"""


def touched(descriptor, size_bytes):
    pages = mmap.mmap(descriptor, size_bytes)
    for start in range(0, size_bytes, mmap.PAGESIZE):
        pages[start] = 1
    return pages


def test_a_ranks_own_figure_has_its_pinned_memory_and_not_what_it_shares():
    """CUDA pins shared memory that has no name."""
    before_bytes = processes.footprint_of(os.getpid()).anonymous_bytes
    with open(os.memfd_create("weights"), "wb") as file:
        file.truncate(160 * MIB)
        with touched(-1, 160 * MIB), touched(file.fileno(), 160 * MIB):
            grown_bytes = processes.footprint_of(os.getpid()).anonymous_bytes - before_bytes
    assert grown_bytes == pytest.approx(160 * MIB, abs=20 * MIB)


def test_without_the_kernels_sums_the_mappings_give_the_same(monkeypatch):
    with touched(-1, 100 * MIB):
        summed = processes.memory_of(os.getpid())
        monkeypatch.setattr(processes, "has_smaps_rollup", lambda: False)
        monkeypatch.setattr(processes, "read_counters", lambda _: {})
        ours = processes.memory_of(os.getpid())
    assert ours.anonymous_bytes == pytest.approx(summed.anonymous_bytes, rel=0.1)
    assert ours.shared_bytes == pytest.approx(summed.shared_bytes, rel=0.1)


def test_in_the_guest_a_drivers_pages_count():
    group = "/sys/fs/cgroup/job"
    enter = f"echo +memory > {group}/../cgroup.subtree_control; echo $$ > {group}/cgroup.procs"
    script = f"mkdir {group}; {enter}"
    job = ["sh", "-c", f"{script} && exec python -m tests.jobs.driver_pages"]
    assert int(run_in_guest(job).ok().output.split()[-1]) == pytest.approx(300, abs=20)


@pytest.mark.parametrize("has_cgroups", [False, True])
def test_in_gvisor_the_limit_is_enforced(tmp_path, has_cgroups):
    harness.require(shutil.which("runsc"), "runsc")
    job = [sys.executable, "-m", "safelaunch", "--memory-limit=500M", "--retries=0"]
    job += ["--launcher=none", sys.executable, "-c", FORKS_AND_GROWS]
    mount = "mkdir groups && mount -t cgroup -o memory none groups && " * has_cgroups
    sandbox = ["runsc", f"--root={tmp_path}/runsc", "--ignore-cgroups", "--network=none", "do"]
    run = harness.run([*sandbox, "/bin/sh", "-c", mount + shlex.join(job)], tmp_path)
    assert run.status == 137, run.stderr
    assert "the forks fitted" in run.stdout
    assert "with no cgroup" in run.said and ("keeps no statistics" in run.said) == has_cgroups
