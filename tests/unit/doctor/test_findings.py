from dataclasses import replace

import pytest

from safelaunch.doctor.policy import CgroupFacts, Machine, PodFacts, SlurmFacts, examine
from safelaunch.host.policy import Budget
from safelaunch.memory.policy.swap import SwapSituation, SwapSupply
from safelaunch.sizes import GIB, MIB

GROUP = CgroupFacts(2, "/sys/fs/cgroup/a")
GOOD = Machine(
    budget=Budget(64 * GIB, "the test's"),
    containment="cgroup",
    obstacle="",
    cgroup=GROUP,
    swap=SwapSituation(SwapSupply(8 * GIB, 8 * GIB)),
    useful_swap_bytes=16 * GIB,
    shm_bytes=(32 * GIB, 32 * GIB),
    user="ann",
)
KILLING = replace(GROUP, kill_switches=("/sys/fs/cgroup/memory.oom.group",))
WATCHED = {"containment": "watchdog"}
IN_A_JOB = SlurmFacts("7", 64 * GIB, is_enforced=True, allows_requeue=True)


@pytest.mark.parametrize("changes", [{}, {"cgroup": KILLING}, WATCHED | {"slurm": IN_A_JOB}])
def test_these_machines_lack_nothing(changes):
    assert all(each.ok and not each.fixes for each in examine(replace(GOOD, **changes)))


@pytest.mark.parametrize(
    "changes, topic, command",
    [
        ({"cgroup": None}, "budget", "--memory-limit"),
        (WATCHED | {"cgroup": replace(GROUP, is_read_only=True)}, "containment", "docker run"),
        (WATCHED | {"cgroup": replace(GROUP, has_systemd=True)}, "containment", "linger ann"),
        (WATCHED | {"cgroup": KILLING}, "group kill", "echo 0 | sudo tee /sys/fs/cgroup/memory"),
        (WATCHED | {"cgroup": KILLING, "slurm": IN_A_JOB}, "group kill", "--oom-kill-step=0"),
        ({"swap": SwapSituation(SwapSupply(), new_file="/s")}, "swap", "fallocate -l 16G /s"),
        ({"shm_bytes": (64 * MIB, 64 * MIB)}, "/dev/shm", "--shm-size=32G"),
        ({"shm_bytes": (32 * GIB, 20 * GIB)}, "/dev/shm", "du -ah /dev/shm"),
        ({"shm_bytes": (MIB, MIB), "pod": PodFacts((), 300)}, "/dev/shm", "medium: Memory"),
        ({"pod": PodFacts(("the journal",), 300)}, "new pod", "persistentVolumeClaim"),
        ({"slurm": replace(IN_A_JOB, allows_requeue=False)}, "Slurm", "JobId=7 Requeue=1"),
    ],
)
def test_a_shortfall_comes_with_its_command(changes, topic, command):
    finding = next(each for each in examine(replace(GOOD, **changes)) if each.topic == topic)
    assert not finding.ok
    assert command in finding.fixes[0]
