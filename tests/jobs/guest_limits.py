"""Containment and the budget on cgroup v2, without systemd."""

from guest_support import (
    KERNEL_KILLS,
    MIB,
    RETRYING,
    USER,
    Launch,
    cgroup,
    doctor,
    finding,
    job,
    killed_and_retried,
    neighbour,
    run_all,
    sh,
    wait_until,
)

HELD = "a cgroup holds the job to it"
POD = {"max": "200M", "oom.group": 1}
READ_ONLY = """umount /sys/fs/cgroup; mount -t cgroup2 -o nsdelegate none /sys/fs/cgroup
mount -o remount,bind,ro /sys/fs/cgroup; exec "$@" """
CONTAINER = ["unshare", "--cgroup", "--mount", "sh", "-ec", READ_ONLY, "sh"]


def job_group(group):
    return next(group.glob("safelaunch-????????????????"))


def follow_the_doctor(**options):
    report = doctor(**options)
    assert report["containment"]["kind"] == "watchdog"
    sh("\n".join(finding(report, "containment")["fixes"]).replace("sudo ", ""))


def root_on_a_bare_host_loses_an_attempt_and_not_the_machine():
    follow_the_doctor()
    sh("fallocate -l 450M /dev/shm/ballast")
    run = killed_and_retried(f"the limit is the host's free RAM, and {HELD}")
    sh("rm /dev/shm/ballast")
    assert "in /safelaunch-" in run.printed
    assert "constraint=CONSTRAINT_MEMCG" in sh("dmesg | grep oom-kill: | tail -1")


def a_user_with_delegation_beside_their_shell():
    with cgroup("user", {"max": "200M"}, owner=USER) as group, neighbour(group) as shell:
        run = killed_and_retried(f"cgroup /user, and {HELD}", group=group, user=USER)
        assert "in /user/safelaunch-" in run.printed
        assert (group / "cgroup.procs").read_text().split() == [str(shell.pid)]
        assert not (group / "cgroup.subtree_control").read_text().strip()


def a_user_with_no_rights_and_the_limit_further_up():
    with cgroup("top", {"max": "200M"}), cgroup("top/a"), cgroup("top/a/b") as group:
        line = "cgroup /top, and with no cgroup (/top/a/b is not delegated to this user)"
        run = killed_and_retried(line, group=group, user=USER)
        assert "though that count is not this job's alone" in run.said
        follow_the_doctor(group=group, user=USER)
        assert doctor(group=group, user=USER)["containment"]["kind"] == "cgroup"


def a_parent_that_kills_as_a_group():
    with cgroup("pod", POD) as group:
        with neighbour(group) as bystander:
            Launch(job("leak")[3:], group=group, program="python").finish(status=-9)
            assert bystander.wait(timeout=60) == -9
        with neighbour(group) as bystander:
            killed_and_retried(HELD, group=group)
            assert bystander.poll() is None


def a_parent_that_kills_as_a_group_in_a_container_with_no_rights():
    with cgroup("pod", POD | {"max": "120M"}) as group:
        args = [*RETRYING, *job("leak", 0.1)]
        run = Launch(args, group=group, through=CONTAINER).finish()
        assert "cgroup /, and with no cgroup (cgroups are mounted read-only)" in run.said
        assert "finished in attempt 2" in run.said
        assert run.kills == 0

        report = doctor(group=group, through=CONTAINER)
        assert report["containment"]["kind"] == "watchdog"
        assert not finding(report, "group kill")["ok"]


def the_limit_follows_the_neighbours():
    with cgroup("pod", {"max": "300M", "oom.group": 1}) as group:
        with neighbour(group, mib=150):
            run = Launch(job("wait_then_spike", 180), group=group, env=KERNEL_KILLS).waiting()

            def limit_mib():
                return int((job_group(group) / "memory.max").read_text()) / MIB

            assert limit_mib() < 130
        wait_until(lambda: limit_mib() > 230, "the limit to rise")
        with neighbour(group / "safelaunch-leaf", mib=100):
            wait_until(lambda: limit_mib() < 180, "the limit to fall")
        wait_until(lambda: limit_mib() > 230, "the limit to rise again")
        assert "survived 180" in run.go().finish().printed


def two_launches_share_a_group_and_one_is_killed():
    with cgroup("user", owner=USER) as group:
        first = Launch(job("wait_then_spike", 1), group=group, user=USER).waiting()
        second = Launch(job("wait"), group=group / "safelaunch-leaf", user=USER).waiting()
        assert len(list(group.glob("safelaunch-????????????????"))) == 2
        first.go().finish(is_last=False)
        assert (job_group(group) / "memory.max").read_text().strip().isdecimal()
        second.process.kill()
        second.finish(status=-9)
        assert not (group / "cgroup.subtree_control").read_text().strip()


def the_budget_counts_shared_memory_and_not_page_cache():
    with cgroup("top", {"high": "300M"}), cgroup("top/a") as group:
        fill = "head -c 80M /dev/zero > /dev/shm/full; head -c 250M /dev/zero > /scratch/cached"
        sh(f"echo 0 > {group}/cgroup.procs; {fill}; sync")
        assert int((group / "memory.current").read_text()) > 280 * MIB
        # A namespace, and still the mount from outside it.
        budget = doctor(group=group, through=["unshare", "--cgroup"])["budget"]
        sh("rm /dev/shm/full /scratch/cached")
        assert budget["source"] == "that of cgroup /top"
        assert 180 * MIB < budget["bytes"] < 220 * MIB


run_all(
    root_on_a_bare_host_loses_an_attempt_and_not_the_machine,
    a_user_with_delegation_beside_their_shell,
    a_user_with_no_rights_and_the_limit_further_up,
    a_parent_that_kills_as_a_group,
    further=(
        the_limit_follows_the_neighbours,
        two_launches_share_a_group_and_one_is_killed,
        the_budget_counts_shared_memory_and_not_page_cache,
        a_parent_that_kills_as_a_group_in_a_container_with_no_rights,
    ),
)
