import pytest

from safelaunch.host.budget import machine_budget
from safelaunch.policy.budget import SUPERVISOR_MARGIN_BYTES, Budget, cgroup_limit, user_cap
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


@pytest.mark.parametrize(
    "files, environ, gib, source",
    [
        ({}, {}, 100, "the host's free RAM"),
        (V2_SLURM, SLURM, 60, "Slurm job 7's allocation"),
        (HYBRID, {}, 12, "that of cgroup /a"),
        (V1_CONTAINER, {}, 8, "that of cgroup /"),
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
    for name, text in (HOST | files).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert machine_budget(environ, tmp_path) == Budget(gib * GIB, source)


def test_the_users_limit_only_ever_lowers_the_budget():
    machine = Budget(10 * GIB, "host")
    assert user_cap("50%", machine).bytes == 5 * GIB
    assert user_cap("11G", machine) is None


def test_our_limit_counts_what_the_job_already_holds_and_never_passes_the_cap():
    free = [Budget(2 * GIB, "host")]
    assert cgroup_limit(free, None, used_bytes=6 * GIB).bytes == 8 * GIB - SUPERVISOR_MARGIN_BYTES
    assert cgroup_limit(free, Budget(7 * GIB, "cap"), used_bytes=6 * GIB) == Budget(7 * GIB, "cap")
