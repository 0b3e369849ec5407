import os

import pytest

from safelaunch.host.policy import (
    HOST_MARGIN_BYTES,
    SUPERVISOR_MARGIN_BYTES,
    Budget,
    LimitKind,
    cgroup_limit,
    next_limit,
    standing_cap,
    user_cap,
)
from safelaunch.memory.budget import machine_budget
from safelaunch.memory.cgroups import reading, v1
from safelaunch.memory.cgroups.reading import Cgroup
from safelaunch.sizes import GIB

HOST = {"proc/meminfo": f"MemTotal: {128 << 20} kB\nMemAvailable: {100 << 20} kB\n"}
V1_MOUNT = "30 1 0:1 {} /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory\n"
V2_MOUNT = "31 1 0:2 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw\n"
SLURM = {"SLURM_JOB_ID": "7"}
V2_SLURM = {
    "proc/self/cgroup": "0::/slurm/job_7/step_0/task\n",
    "proc/self/mountinfo": V2_MOUNT,
    "sys/fs/cgroup/slurm/job_7/step_0/task/memory.max": "max\n",
    "sys/fs/cgroup/slurm/job_7/memory.max": f"{64 * GIB}\n",
    "sys/fs/cgroup/slurm/job_7/memory.stat": f"anon {3 * GIB}\nfile {50 * GIB}\nshmem {GIB}\n",
}
BY_SLUID = {name.replace("job_7", "sA1"): x.replace("job_7", "sA1") for name, x in V2_SLURM.items()}
IN_SCOPE = {
    name.replace("/slurm/", "/n1_slurmstepd.scope/"): x.replace("/slurm/", "/n1_slurmstepd.scope/")
    for name, x in BY_SLUID.items()
}
HYBRID = {
    "proc/self/cgroup": "4:memory:/a/b\n0::/\n",
    "proc/self/mountinfo": V2_MOUNT + V1_MOUNT.format("/"),
    "sys/fs/cgroup/memory/a/b/memory.limit_in_bytes": f"{16 * GIB}\n",
    "sys/fs/cgroup/memory/a/memory.limit_in_bytes": f"{32 * GIB}\n",
    "sys/fs/cgroup/memory/a/memory.stat": f"total_rss {20 * GIB}\ntotal_cache {12 * GIB}\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": "9223372036854771712\n",
}
V1_CONTAINER = {
    "proc/self/cgroup": "4:memory:/pod/container\n",
    "proc/self/mountinfo": V1_MOUNT.format("/pod/container"),
    "sys/fs/cgroup/memory/memory.limit_in_bytes": "9223372036854771712\n",
    "sys/fs/cgroup/memory/memory.stat": f"hierarchical_memory_limit {8 * GIB}\n",
}
V2_CONTAINER = {
    "proc/self/cgroup": "0::/\n",
    "proc/self/mountinfo": V2_MOUNT.replace(" rw ", " ro "),
    "sys/fs/cgroup/memory.max": f"{8 * GIB}\n",
    "sys/fs/cgroup/memory.high": f"{6 * GIB}\n",
}
MOUNTED_OUTSIDE_THE_NAMESPACE = {
    "proc/self/cgroup": "0::/\n",
    "proc/self/mountinfo": V2_MOUNT.replace("0:2 /", "0:2 /../.."),
    "sys/fs/cgroup/other/a/cgroup.procs": "1\n",
    "sys/fs/cgroup/other/memory.max": f"{GIB}\n",
    "sys/fs/cgroup/pod/a/cgroup.procs": f"{os.getpid()}\n",
    "sys/fs/cgroup/pod/memory.max": f"{5 * GIB}\n",
}
ZFS = {"proc/spl/kstat/zfs/arcstats": f"name type data\nc_min 4 {4 * GIB}\nsize 4 {24 * GIB}\n"}
NOT_MOUNTED = {"proc/self/cgroup": "0::/pod\n", "proc/self/mountinfo": ""}
SWAP = {"proc/meminfo": HOST["proc/meminfo"] + f"SwapTotal: {16 << 20}\nSwapFree: {10 << 20}\n"}


def budget_with(folder, files, environ):
    for name, text in (HOST | files).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return machine_budget(environ, folder)


@pytest.mark.parametrize(
    "files, environ, gib, source",
    [
        ({}, {}, 100, "the host's free RAM"),
        (ZFS, {}, 120, "the host's free RAM"),
        (V2_SLURM, SLURM, 60, "Slurm job 7's allocation"),
        (V2_SLURM, SLURM | {"SLURM_MEM_PER_NODE": "4096"}, 60, "Slurm job 7's allocation"),
        (BY_SLUID, SLURM | {"SLURM_JOB_SLUID": "sA1"}, 60, "Slurm job 7's allocation"),
        (IN_SCOPE, SLURM | {"SLURM_MEM_PER_NODE": "70000"}, 60, "Slurm job 7's allocation"),
        (V2_CONTAINER, SLURM | {"SLURM_MEM_PER_NODE": "6144"}, 6, "Slurm job 7's allocation"),
        (V2_CONTAINER, SLURM | {"SLURM_MEM_PER_NODE": "9000"}, 6, "that of cgroup /"),
        ({}, SLURM | {"SLURM_MEM_PER_NODE": "1"}, 100, "the host's free RAM"),
        (HYBRID, {}, 12, "that of cgroup /a"),
        (V1_CONTAINER, {}, 8, "that of cgroup /"),
        (V2_CONTAINER, {}, 6, "that of cgroup /"),
        (MOUNTED_OUTSIDE_THE_NAMESPACE, {}, 5, "that of cgroup /pod"),
        (NOT_MOUNTED, {}, 100, "the host's free RAM"),
        ({}, SLURM | {"SLURM_MEM_PER_NODE": "4096"}, 4, "Slurm job 7's allocation"),
        (
            {},
            SLURM | {"SLURM_MEM_PER_CPU": "1024", "SLURM_CPUS_ON_NODE": "6"},
            6,
            "Slurm job 7's allocation",
        ),
        ({}, SLURM | {"SLURM_MEM_PER_NODE": "0"}, 100, "the host's free RAM"),
    ],
)
def test_the_budget_is_the_least_headroom(tmp_path, files, environ, gib, source):
    kinds = {"the host's free RAM": LimitKind.HOST, "Slurm job 7's allocation": LimitKind.SLURM}
    kind = kinds.get(source, LimitKind.OTHER)
    assert budget_with(tmp_path, files, environ) == Budget(gib * GIB, source, kind=kind)


@pytest.mark.parametrize("percent, kind", [(80, LimitKind.SLURM), (90, LimitKind.OTHER)])
def test_a_nameless_limit_is_slurms_at_its_allowed_share(tmp_path, percent, kind):
    scontrol = tmp_path / "scontrol"
    scontrol.write_text(f"#!/bin/sh\necho AllowedRAMSpace = {percent}.0%")
    scontrol.chmod(0o755)
    environ = {"PATH": str(tmp_path), "SLURM_JOB_NODELIST": "n1", "SLURM_MEM_PER_NODE": "10240"}
    budget = budget_with(tmp_path, V1_CONTAINER, SLURM | environ)
    assert (budget.bytes, budget.kind) == (8 * GIB, kind)


@pytest.mark.parametrize(
    "files, swap_gib",
    [
        ({}, 10),
        (V2_CONTAINER, 10),
        (V2_CONTAINER | {"proc/sys/vm/swappiness": "0\n"}, 0),
        (V2_SLURM | {"sys/fs/cgroup/slurm/job_7/memory.swap.max": "0\n"}, 0),
        (
            V2_CONTAINER
            | {"sys/fs/cgroup/memory.swap.max": str(3 * GIB)}
            | {"sys/fs/cgroup/memory.swap.current": str(GIB)},
            2,
        ),
        (HYBRID | {"sys/fs/cgroup/memory/a/memory.memsw.limit_in_bytes": str(36 * GIB)}, 4),
    ],
)
def test_swap_counts_as_far_as_the_limits_above_allow(tmp_path, files, swap_gib):
    assert budget_with(tmp_path, files | SWAP, {}).swap_bytes == swap_gib * GIB


@pytest.mark.parametrize(
    "version, stat_gib, totals_gib, gib",
    [
        (2, {"anon": 2, "file": 9, "kernel": 8, "slab_reclaimable": 3}, {}, 7),
        (2, {"anon": 2, "file": 9, "shmem": 1, "slab_reclaimable": 3}, {"current": 19}, 8),
        (2, {"anon": 2, "file": 9, "pagetables": 1}, {"current": 12}, 3),
        (1, {"total_rss": 2}, {"kmem.usage_in_bytes": 8}, 7),
        (1, {"total_rss": 2}, {"kmem.usage_in_bytes": 1}, 2),
        (1, {}, {"usage_in_bytes": 4}, 4),  # gVisor
        (1, {}, {"usage_in_bytes": 30}, 20),
    ],
)
def test_a_drivers_pages_count_and_caches_do_not(
    tmp_path, monkeypatch, version, stat_gib, totals_gib, gib
):
    monkeypatch.setattr(reading, "host_slab_cache_bytes", lambda: 3 * GIB)
    monkeypatch.setattr(reading, "host_unreclaimable_bytes", lambda: 20 * GIB)
    (tmp_path / "memory.stat").write_text("".join(f"{k} {x * GIB}\n" for k, x in stat_gib.items()))
    for name, size_gib in totals_gib.items():
        (tmp_path / f"memory.{name}").write_text(str(size_gib * GIB))
    assert Cgroup(version, tmp_path, tmp_path).used_bytes() == gib * GIB


def test_a_cgroup_without_statistics_is_not_trusted_with_the_limit(tmp_path):
    with pytest.raises(OSError, match="keeps no statistics"):
        v1.check_parent(Cgroup(1, tmp_path, tmp_path))


def test_the_users_limit_only_ever_lowers_the_budget():
    machine = Budget(10 * GIB, "host")
    assert user_cap("50%", machine).bytes == 5 * GIB
    assert user_cap("11G", machine) is None
    assert standing_cap("11G").bytes == 11 * GIB
    assert standing_cap("100%") is None


def test_our_limit_counts_what_the_job_already_holds_and_never_passes_the_cap():
    free = [Budget(2 * GIB, "host")]
    assert cgroup_limit(free, None, used_bytes=6 * GIB).bytes == 8 * GIB - SUPERVISOR_MARGIN_BYTES
    assert cgroup_limit(free, Budget(7 * GIB, "cap"), used_bytes=6 * GIB) == Budget(7 * GIB, "cap")


def test_a_bare_host_keeps_room_for_a_login():
    limit = cgroup_limit([Budget(8 * GIB, "free RAM", kind=LimitKind.HOST)], None, used_bytes=0)
    assert limit.bytes == 8 * GIB - HOST_MARGIN_BYTES


@pytest.mark.parametrize(
    "fitting_gib, parent_kills_all, gib",
    [(9, False, 9), (6, False, 8), (6, True, 6), (4, True, 5 + 1 / 64)],
)
def test_the_limit_falls_only_to_spare_the_supervisor(fitting_gib, parent_kills_all, gib):
    now, fitting = Budget(8 * GIB, "pod"), Budget(fitting_gib * GIB, "pod")
    assert next_limit(now, fitting, 5 * GIB, parent_kills_all=parent_kills_all).bytes == gib * GIB
