"""`safelaunch doctor` on this machine, and `--swap-file` where it must be refused."""

import json
from importlib.metadata import version

import pytest

from safelaunch.sizes import GIB, MIB
from tests import harness
from tests.e2e.support import DIRECT


def test_it_finds_the_limit_and_tries_the_hooks_on_the_real_libraries(tmp_path, cgroups):
    run = harness.safelaunch(["doctor", "--json"], tmp_path, limit_bytes=3 * GIB).ok()
    report = json.loads(run.stdout)
    assert report["schema"] == 1
    assert 3 * GIB - 100 * MIB < report["budget"]["bytes"] < 3 * GIB
    assert report["containment"]["kind"] == "cgroup"
    hooks = {each["library"]: each for each in report["hooks"]}
    assert hooks["transformers"]["version"] == version("transformers")
    assert "transformers.trainer" in hooks["transformers"]["modules"]
    assert [each["problems"] for each in hooks.values()] == [[]] * 5
    assert [each for each in report["patches"] if each["problem"]] == []
    assert ("Trainer._save_checkpoint", "trainer") in [
        (each["target"], each["feature"]) for each in report["patches"]
    ]
    assert list(tmp_path.iterdir()) == []


def test_a_library_that_a_hook_does_not_fit_is_named(tmp_path):
    for library in ("torch", "accelerate", "transformers", "deepspeed", "diffusers"):
        (tmp_path / library).mkdir()
        (tmp_path / library / "__init__.py").touch()
    (tmp_path / "transformers/trainer.py").write_text("class Trainer: pass")
    run = harness.safelaunch(["doctor"], tmp_path, env={"PYTHONPATH": tmp_path}).ok()
    (line,) = (line for line in run.stdout.splitlines() if "  transformers " in line)
    assert line.startswith("!!  hooks")
    assert "a hook in transformers.trainer: AttributeError" in line
    assert "pip install --upgrade transformers" in run.stdout
    assert "!!  trainer             transformers.trainer.Trainer.train: Attribute" in run.stdout


@pytest.mark.parametrize("flags", [[], ["--swap", "off"]])
def test_a_file_of_the_users_is_never_made_into_swap(tmp_path, flags):
    (tmp_path / "data").write_text("precious")
    run = harness.safelaunch(["--swap-file", "data", *flags, *DIRECT, "-c", "print(1)"], tmp_path)
    assert (run.status, run.stdout) == (2, "")
    assert "cannot make the swap file data: " in run.said
    assert [path.read_text() for path in tmp_path.iterdir()] == ["precious"]


def test_the_plan_says_how_much_swap_a_spike_needs(tmp_path):
    (tmp_path / "train.py").write_text(
        "model = AutoModel.from_pretrained(name).cuda()\nTrainer(model, arguments).train()"
    )
    flags = ["--json", "--params", "7B", "--assume-memory", "10G", *DIRECT, "train.py"]
    run = harness.safelaunch(["plan", *flags], tmp_path, env={"CUDA_VISIBLE_DEVICES": 0})
    plan = json.loads(run.stdout)
    excess_bytes = plan["adjusted"]["peak_bytes"] - 10 * GIB
    assert 0 < excess_bytes < plan["swap"]["bytes"] < 1.25 * excess_bytes + GIB
    assert "of swap would carry the job over its" in plan["swap"]["hints"][0]
