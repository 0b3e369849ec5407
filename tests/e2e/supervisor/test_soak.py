import subprocess
import sys

from tests import harness


def test_a_short_soak(cgroups):
    command = [sys.executable, "-m", "tests.soak", "16", "0"]
    soak = subprocess.run(command, cwd=harness.ROOT, capture_output=True, text=True)
    assert soak.returncode == 0, (soak.stdout + soak.stderr)[-8000:]
    assert "16 faults" in soak.stdout
