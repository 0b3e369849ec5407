"""The example Jobs, and which of a pod's folders outlive it."""

from pathlib import PurePath
from signal import SIGSEGV, SIGTERM

import pytest

from safelaunch import errors
from safelaunch.host.policy import parse_mounts, pod_storage
from tests.pods import EXAMPLES, action_on, container_of, job_in

MOUNTS = parse_mounts(r"""
1 0 0:1 / / rw - overlay overlay rw
2 1 0:2 / /dev/shm rw - tmpfs shm rw
3 1 8:1 /var/lib/kubelet/pods/1f/volumes/kubernetes.io~empty-dir/work /work rw - ext4 /dev/sda1 rw
4 3 0:3 /export /work/my\040runs rw shared:1 - nfs4 server:/export rw
""")


@pytest.mark.parametrize(
    "folder, storage",
    [
        ("/workspace", "on the container's own file system"),
        ("/dev/shm/a", "in memory"),
        ("/work/a", "on an emptyDir volume"),
        ("/work/my runs/a", None),
    ],
)
def test_where_a_folder_lies(folder, storage):
    assert pod_storage(PurePath(folder), MOUNTS) == storage


@pytest.mark.parametrize("example", EXAMPLES)
def test_a_new_pod_follows_only_an_ending_that_the_same_command_continues(example):
    statuses = {
        "Ignore": [128 + SIGTERM],
        "Count": [errors.EXIT_UNFINISHED, errors.EXIT_STALLED, errors.EXIT_OUT_OF_MEMORY],
        "FailJob": [1, errors.EXIT_USAGE, errors.EXIT_REFUSED, 128 + SIGSEGV],
    }
    job = job_in(example)
    for action, some in statuses.items():
        assert {action_on(job, status) for status in some} == {action}


@pytest.mark.parametrize("example", EXAMPLES)
def test_the_rules_of_the_api_are_kept(example):
    job = job_in(example)
    pod, container = job["spec"]["template"]["spec"], container_of(job)
    assert (pod["restartPolicy"], job["spec"]["podReplacementPolicy"]) == ("Never", "Failed")
    for rule in job["spec"]["podFailurePolicy"]["rules"]:
        if codes := rule.get("onExitCodes"):
            assert codes["containerName"] == container["name"]
            assert codes["values"] == sorted(set(codes["values"]) - {0})
    volumes = {each["name"]: each for each in pod["volumes"]}
    mounted = {each["mountPath"]: volumes[each["name"]] for each in container["volumeMounts"]}
    assert "persistentVolumeClaim" in mounted[container["workingDir"]]
    assert mounted["/dev/shm"]["emptyDir"]["medium"] == "Memory"
