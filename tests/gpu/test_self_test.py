"""`safelaunch doctor --self-test`, whole. tests/e2e/doctor has its other endings."""

import json
import os

from tests import harness
from tests.e2e.support import made
from tests.gpu.support import IS_GPU


def test_it_passes_and_leaves_nothing(tmp_path):
    folder, elsewhere = made(tmp_path / "project"), made(tmp_path / "elsewhere")
    env = dict.fromkeys(("XDG_CACHE_HOME", "XDG_STATE_HOME", "HF_HOME"), elsewhere)
    # None of this may reach its jobs.
    env |= {"SAFELAUNCH_ON_EVENT": f"touch {folder}/event", "SAFELAUNCH_SAVE_LOOPS": "off"}
    env |= {"SAFELAUNCH_STATE_DIR": folder / "state", "ACCELERATE_USE_DEEPSPEED": "true"}
    job = harness.start_safelaunch(["doctor", "--self-test", "--json"], folder, env=env)
    job.process.wait(harness.TIMEOUT_S)
    assert sorted(os.listdir(job.temp)) == ["stderr", "stdout"]
    run = job.finish()
    assert run.status == 0, run.stdout + run.stderr
    report = json.loads(run.stdout)
    assert [(each["job"], each["case"], each["outcome"]) for each in report["cases"]] == [
        (job, case, "passed")
        for job in ("trainer", "loop")
        for case in ("undisturbed", "kill", "sigterm", "leak")
    ], run.stdout
    assert len(report["gpus"]) == IS_GPU
    assert report["versions"].keys() >= {"Python", "safelaunch", "torch", "transformers"}
    assert [*folder.iterdir(), *elsewhere.iterdir()] == []
