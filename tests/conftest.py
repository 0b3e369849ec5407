import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

from safelaunch.memory.cgroups.reading import own_cgroup
from tests import harness

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
os.environ.pop("KUBERNETES_SERVICE_HOST", None)  # or in a pod, each launch would say more


@pytest.fixture(scope="session")
def cgroups():
    if os.geteuid() or not harness.can_make_cgroups() or own_cgroup().version != 1:
        pytest.skip("needs the right to make a memory cgroup: run as root on cgroup v1")


@pytest.fixture
def open_folder():
    """One that another user can reach, which pytest's own are not."""
    with tempfile.TemporaryDirectory(prefix="test-") as folder:
        yield Path(folder)


@pytest.fixture
def old_python():
    python = os.environ.get("SAFELAUNCH_TEST_OLD_PYTHON")
    if not python:
        pytest.skip("needs transformers 4: `make test` sets it up")
    return python


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """In CI a skip would hide a missing rig."""
    report = yield
    if report.skipped and os.environ.get("CI") == "true":
        report.outcome = "failed"
        report.longrepr = f"skipped in CI: {report.longrepr}"
    return report
