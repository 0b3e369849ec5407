"""Real kills and real swap on cgroup v2. The scenarios, with their checks, run inside the guest."""

import os
import sys

import pytest

from safelaunch.job.flag_table import load_flag_table
from tests import harness
from tests.rigs.guest import run_in_guest


def run_scenarios(subject, *which):
    argv = ["python", harness.JOBS / f"guest_{subject}.py", *which]
    return run_in_guest(argv, disk_mib=600, systemd=subject == "systemd").ok().output


@pytest.mark.parametrize("subject", ["limits", "swap", "hybrid", "systemd"])
def test_in_the_guest(subject):
    assert "passed: " in run_scenarios(subject)


@pytest.mark.parametrize("subject", ["limits", "swap", "systemd"])
def test_further_in_the_guest(subject):
    assert "passed: " in run_scenarios(subject, "further")


def test_real_accelerate_in_a_pod_that_kills_as_a_group(tmp_path, monkeypatch):
    # Asking accelerate for its flags takes a minute in the guest, and seconds here.
    monkeypatch.setenv("PATH", f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}")
    cache = {"XDG_CACHE_HOME": str(tmp_path)}
    load_flag_table("accelerate", cache)
    script = harness.JOBS / "guest_accelerate.py"
    assert "passed: " in run_in_guest(["python", script], env=cache, memory_mib=1536).ok().output
