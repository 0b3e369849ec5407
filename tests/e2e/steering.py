"""Asking a real job for its status, a save, a stop and a clean, as from another terminal."""

import json
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests import harness
from tests.e2e.support import contents

# Step 3 waits until a save is agreed, and step 7 until a stop is. No save comes unasked.
PAUSES = {"SAFETY": "wait=3 stop=7", "SAFELAUNCH_CHECKPOINT_EVERY": "off"}


def ask(folder, *words, prefix=()):
    command = [*prefix, sys.executable, "-m", "safelaunch", *map(str, words)]
    return subprocess.run(
        command, cwd=folder, capture_output=True, text=True, timeout=harness.TIMEOUT_S
    )


def status(folder, *words):
    done = ask(folder, "status", "--json", *words)
    assert done.returncode == 0, done.stderr
    (run,) = json.loads(done.stdout)["runs"]
    return run


def status_once(folder, **wanted):
    def look():
        run = status(folder)
        return run if wanted.items() <= run.items() else None

    return harness.wait_until(look, f"a status with {wanted}", timeout_s=120)


def save_and_stop(folder, wait_for, total_steps=12, run=(), prefix=()):
    """For a job that has PAUSES. `wait_for` takes a path."""
    wait_for(folder / "waited-wait=3-0")
    before = status_once(folder, step=2)
    assert (before["state"], before["total_steps"]) == ("running", total_steps)
    assert 0 < before["used_bytes"] < before["limit_bytes"]
    assert (before["checkpoint"], before["unsaved_steps"]) == (None, 2)

    saved = ask(folder, "save", *run, prefix=prefix)
    assert saved.returncode == 0, saved.stderr
    step, path = re.search(r"saved step (\d+) in (.+), and goes on", saved.stdout).groups()
    wait_for(folder / "waited-stop=7-0")
    after = status_once(folder, step=6)
    assert Path(after["checkpoint"]).samefile(folder / path)
    assert after["unsaved_steps"] == 6 - int(step)

    listed, named = (ask(folder, "clean", *each, prefix=prefix) for each in ([], [before["id"]]))
    assert (listed.returncode, ": running\n" in listed.stdout) == (0, True), listed
    assert (named.returncode, "is running, so not cleaned" in named.stderr) == (2, True), named
    assert any((folder / path).iterdir())

    stopped = ask(folder, "stop", before["id"], prefix=prefix)
    assert stopped.returncode == 0, stopped.stderr
    assert "has stopped; its newest checkpoint: step 7, in " in stopped.stdout
    last = status(folder)
    assert (last["state"], last["step"], last["checkpoint_step"]) == ("stopped", 7, 7)
    _clean_a_copy(folder, last, prefix)


def _clean_a_copy(folder, run, prefix):
    """Of a stopped run, which is left as it is, to be continued."""
    originals, checkpoint = contents(folder), Path(run["checkpoint"]).relative_to(folder)
    with tempfile.TemporaryDirectory() as scratch:
        copy = shutil.copytree(folder, Path(scratch, "copy"), symlinks=True)
        assert "freed nothing" in ask(copy, "clean", prefix=prefix).stdout
        assert any((copy / checkpoint).iterdir())
        named = ask(copy, "clean", run["id"], prefix=prefix)
        assert (named.returncode, "  removed " in named.stdout) == (0, True), named
        assert not (copy / checkpoint).exists()
    assert contents(folder) == originals
