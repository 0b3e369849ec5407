"""The device that these checks run on, and their jobs. `make test-gpu` names the device."""

import json
import os
import sys
from importlib.util import find_spec

import pytest

from tests import harness
from tests.e2e.support import DIRECT, endings_in, made, result_in, wait_until_said

DEVICE_VARIABLE = "SAFELAUNCH_TEST_DEVICE"
DEVICE = os.environ.get(DEVICE_VARIABLE, "cpu")
IS_GPU = DEVICE == "cuda"


def on_a_gpu(*cases):
    """Further cases of a check whose others run on the CPU too. Nothing may skip there."""
    return list(cases) if IS_GPU else []


def require(library):
    if not find_spec(library):
        pytest.skip(f"needs {library}")


def trainer(*words, model=None, **arguments):
    script = [harness.JOBS / "gpu_train.py", "--model_name_or_path", model or harness.tiny_model()]
    return [*script, "--arguments", json.dumps(arguments), *words]


def loop(*words):
    return [harness.JOBS / "gpu_loop.py", *words]


def torchrun(ranks):
    return [f"--nproc-per-node={ranks}", f"--master-port={harness.free_port()}"]


def plain_ranks(ranks, job, folder):
    launcher = [sys.executable, "-m", "torch.distributed.run", *torchrun(ranks)]
    return harness.run([*launcher, *job], made(folder)).ok()


def result_on_device(folder):
    result = result_in(folder)
    assert result["devices"] == [DEVICE]
    return result


def plain(job, folder):
    harness.run([sys.executable, *job], made(folder)).ok()
    return result_on_device(folder)


def killed_and_stopped(job, folder, env=None):
    """A SIGKILL as step 6 begins, and a SIGTERM in step 10. Gives the result, and our lines."""
    command, env = [*DIRECT, *job], env or {}
    faults = {"FAULTS": "step-6", "SIGTERM_AT": 10}
    if job[0].name == "gpu_loop.py":
        command, faults = ["--checkpoint-every=1s", *command], faults | {"SAFETY": "wait=2"}
    first = harness.start_safelaunch(command, made(folder), env=env | faults)
    wait_until_said(first, "SIGTERM: saving")
    (folder / "go").touch()
    said = first.finish().said + "\n" + harness.safelaunch(command, folder, env=env).ok().said
    assert endings_in(folder) == ["killed", "terminated", "success"], said
    steps = (folder / "steps").read_text().split()
    assert steps.count("1") == 1 and steps[-4:] == ["9", "10", "11", "12"], steps
    return result_on_device(folder), said


def assert_planned_for(folder):
    """The peak is within the margin that `plan` asks for, and no less than half its estimate."""
    estimates = harness.journal_records(folder, "estimated")[0]["peak_bytes_by_phase"]
    endings = harness.journal_records(folder, "attempt_ended")
    peak_bytes = max(x for each in endings for x in each["peak_bytes_by_phase"].values())
    assert 0.5 < peak_bytes / max(estimates.values()) < 1.25, (peak_bytes, estimates)
