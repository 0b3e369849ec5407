"""Memory on cgroup v1 beside v2, with swap. The controller cannot go back, so this boots alone."""

from guest_support import CGROUPS, KERNEL_KILLS, Launch, cgroup, job, run_all, sh


def on_a_hybrid_host_v1_limits_swap():
    sh(f"""mount -t tmpfs none {CGROUPS}; cd {CGROUPS}; mkdir memory unified
        mount -t cgroup -o memory none memory; mount -t cgroup2 none unified
        echo 0 > memory/memory.swappiness
        cd /scratch; fallocate -l 200M s; chmod 600 s; mkswap -q s; swapon s""")
    with cgroup("memory/job", {"limit_in_bytes": "300M"}) as group:
        run = Launch(
            ["--memory-limit", "64M", *job("spike", 100)], group=group, env=KERNEL_KILLS
        ).finish()
    assert "letting the job use" in run.said
    assert (run.printed, run.kills) == ("survived 100\n", 1)


run_all(on_a_hybrid_host_v1_limits_swap)
