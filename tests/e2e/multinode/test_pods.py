"""The example Jobs' commands, and launches among mounts like a pod's."""

import json
import os
import sys
import tempfile
from pathlib import Path

import pytest

from safelaunch.cli.request import read_request
from safelaunch.multinode.placement import read_placement
from safelaunch.multinode.policy.placement import Placement
from tests import harness
from tests.e2e.nodes import finish, free_ports, start_node, undisturbed_weights
from tests.e2e.support import DIRECT, in_private_mounts, made, result_in, span, steps_in
from tests.pods import EXAMPLES, action_on, arguments_of, container_of, documents_in, job_in

IN_A_POD = {"KUBERNETES_SERVICE_HOST": "127.0.0.1"}
STAND_IN = harness.JOBS / "cluster_stand_in.py"


@pytest.mark.parametrize("example", EXAMPLES)
def test_each_pods_command_is_read_as_meant(tmp_path, monkeypatch, example):
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    documents = documents_in(example)
    job, name = documents["Job"], documents["Job"]["metadata"]["name"]
    pod, pods = job["spec"]["template"]["spec"], job["spec"].get("completions", 1)
    gpus = int(container_of(job)["resources"]["limits"]["nvidia.com/gpu"])
    for index in range(pods):
        request = read_request(arguments_of(job, index, STAND_IN))
        assert request.settings.grace_period + 20 < pod["terminationGracePeriodSeconds"]
        assert int(request.command.options["num_processes"]) == gpus * pods
        assert list(request.command.script_args) == ["--output_dir=out"]
        if pods > 1:
            assert pod["subdomain"] == documents["Service"]["metadata"]["name"]
            assert job["spec"]["parallelism"] == pods
            placement = Placement(index, pods, f"{name}-0.{pod['subdomain']}", 29500)
            assert read_placement(request.command, os.environ, tmp_path) == placement


@pytest.mark.parametrize(
    "code, action",
    [
        ("raise ValueError", "FailJob"),
        ("os.kill(os.getpid(), 9)", "Count"),
        ("os.kill(os.getppid(), 15); time.sleep(60)", "Ignore"),
    ],
)
def test_the_failure_policy_meets_our_real_exit_statuses(tmp_path, code, action):
    run = harness.safelaunch(["--retries=0", *DIRECT, "-c", f"import os, time; {code}"], tmp_path)
    assert {action_on(job_in(example), run.status) for example in EXAMPLES} == {action}


def in_a_pod(tmp_path, source, *args):
    """With the working directory on a bind mount, which is how the kubelet provides a volume."""
    (volume := tmp_path / source).mkdir(parents=True, exist_ok=True)
    setup = f"mount --bind {volume} {made(tmp_path / 'run')} && cd run"
    command = in_private_mounts(setup, sys.executable, "-m", "safelaunch", *args)
    return harness.run(command, tmp_path, env=IN_A_POD).ok()


def test_the_launch_and_doctor_say_what_a_new_pod_would_lose(tmp_path, cgroups):
    empty_dir, job = "volumes/kubernetes.io~empty-dir/run", [*DIRECT, STAND_IN, "--output_dir=out"]
    said = in_a_pod(tmp_path, empty_dir, *job).said
    assert f"the journal in {tmp_path}/run/.safelaunch, which is " in said
    assert f"the checkpoints in {tmp_path}/run/out, which is " in said
    assert "raise terminationGracePeriodSeconds" in said
    report = json.loads(in_a_pod(tmp_path, empty_dir, "doctor", "--quick", "--json").stdout)
    (finding,) = (each for each in report["findings"] if each["topic"] == "new pod")
    assert not finding["ok"] and "it would lose the journal" in finding["text"]


def test_a_pod_that_is_set_up_as_in_the_examples_gets_no_warning(cgroups):
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:  # /tmp may be in memory
        said = in_a_pod(Path(folder), "claim", "--grace-period=570", *DIRECT, STAND_IN).said
    assert "a new pod" not in said and "Kubernetes" not in said


def test_the_pods_of_the_indexed_job_stop_together_and_new_ones_continue(tmp_path):
    job, (port, peer_port) = job_in("multi-node"), free_ports()

    def start(**env):
        here = [f"--peer-port={peer_port}", "--num_processes=2"]
        here += ["--main_process_ip=127.0.0.1", f"--main_process_port={port}"]
        pods = []
        for index in range(2):
            *ours, script, output = arguments_of(job, index, harness.JOBS / "cluster_train.py")
            words = [*ours, *here, script, harness.tiny_model(), output]
            env |= IN_A_POD | {"XDG_STATE_HOME": made(tmp_path / f"home-{index}")}
            pods.append(harness.start_safelaunch(words, tmp_path, env=env))
        return pods

    pods = start(SLOW_UNTIL_REQUEUE=1)
    pods[0].wait_for(tmp_path / "steps")
    pods[1].process.terminate()
    assert [action_on(job, each.status) for each in finish(pods)] == ["Ignore", "Ignore"]
    for path in tmp_path.rglob("*"):  # as the kubelet does, for fsGroup
        path.chmod(path.stat().st_mode | 0o660)
    for pod in finish(start()):
        pod.ok()
    assert steps_in(tmp_path) == span(1, 12)
    assert result_in(tmp_path)["weights"] == undisturbed_weights()


def test_the_pods_of_the_indexed_job_meet_though_a_late_one_opens_the_secret(tmp_path):
    ports = free_ports()

    def start(node):
        env = {"SAFELAUNCH_PEER_SECRET": "", "XDG_STATE_HOME": made(tmp_path / f"home-{node}")}
        return start_node(node, 2, tmp_path, ["-c", "pass"], ports, ["--node-timeout=120"], env)

    first, secret = start(0), tmp_path / f".safelaunch/runs/peer-secret-{os.geteuid()}"
    harness.wait_until(lambda: secret.exists() and secret.read_text(), "the secret")
    secret.chmod(0o660)
    for pod in finish([first, start(1)]):
        assert "we have not met" not in pod.ok().said
    assert secret.stat().st_mode & 0o777 == 0o600
