"""Installing into an environment that already trains, outside the checkout.

That is a copy of the old stack's, or of the virtual environment that INSTALL_INTO names.
"""

import filecmp
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from safelaunch.sizes import MIB
from tests import harness
from tests.e2e.support import demo_job, made

SHORT_BY_BYTES = 300 * MIB
NOT_FOR_TRAINING = {"safelaunch", "cgroupspy", "hjson", "msgspec"}


def pip(python, *words):
    command = [python, "-m", "pip", *words]
    result = subprocess.run(command, capture_output=True, text=True, cwd=Path(python).parent)
    assert result.returncode == 0, result.stderr
    return result.stdout


def installed(python):
    return {tuple(line.split("==")) for line in pip(python, "list", "--format=freeze").split()}


def link_or_copy(source, target):
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)


def copy_without_safelaunch(environment, folder):
    shutil.copytree(environment, folder, symlinks=True, copy_function=link_or_copy)
    launcher = folder / "bin/accelerate"
    text = launcher.read_text().replace(str(environment), str(folder))
    launcher.unlink()
    launcher.write_text(text)
    launcher.chmod(0o755)
    pip(folder / "bin/python", "uninstall", "--yes", *NOT_FOR_TRAINING)
    return folder / "bin/python"


@pytest.fixture
def python(request, tmp_path):
    named = os.environ.get("INSTALL_INTO")
    environment = Path(named) if named else Path(request.getfixturevalue("old_python")).parents[1]
    yield copy_without_safelaunch(environment.absolute(), tmp_path / "environment")
    shutil.rmtree(tmp_path / "environment")


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_upgrades_nothing_and_survives_an_oom_kill(source, python, tmp_path, cgroups):
    reference, ours = made(tmp_path / "reference"), made(tmp_path / "ours")
    limit_bytes = (
        harness.plain(demo_job(), reference, python=python).ok().peak_bytes - SHORT_BY_BYTES
    )

    package = f"git+{harness.ROOT.as_uri()}"
    if source == "wheel":
        pip(sys.executable, "wheel", "--no-deps", "--wheel-dir", tmp_path, harness.ROOT)
        (package,) = tmp_path.glob("safelaunch-*.whl")
    before = installed(python)
    pip(python, "install", package)
    assert {name for name, _ in installed(python) ^ before} == NOT_FOR_TRAINING
    assert list(python.parents[1].glob("lib/*/site-packages/safelaunch_agent.pth"))

    command = [python.with_name("safelaunch"), "--watchdog", "off", *demo_job()]
    run = harness.Running(command, ours, limit_bytes=limit_bytes, python=python).finish().ok()
    assert "the kernel counted" in run.said
    assert "attempt 2 resumes from out/checkpoint-14" in run.said
    assert filecmp.cmp(ours / "out/model.safetensors", reference / "out/model.safetensors", False)
    harness.run([command[0], "report", "--html", "run.html"], ours, python=python).ok()
    assert "out of host RAM" in (ours / "run.html").read_text()
