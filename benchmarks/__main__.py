"""Every benchmark in turn, and then the targets that were missed. Exits 1 if there are any."""

import compileall
import os
import subprocess
import sys
import time

from benchmarks.verdicts import MISSED
from tests import harness

PARTS = (
    "recovery", "safety", "overhead", "watchdog", "census", "loops", "loading", "evaluation",
    "engines", "nodes", "estimate", "scale",
)  # fmt: skip


def misses_of(part: str) -> list[str]:
    print(f"\n== {part}, at load {os.getloadavg()[0]:.1f}", flush=True)
    began_s, misses = time.monotonic(), []
    command = [sys.executable, "-u", "-m", f"benchmarks.{part}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=harness.ROOT) as process:
        for line in process.stdout:
            print(line, end="", flush=True)
            if line.startswith(MISSED):
                misses.append(line.removeprefix(MISSED).strip())
    print(f"{part} took {time.monotonic() - began_s:.0f} s")
    if process.returncode and not misses:
        misses.append(f"it failed with status {process.returncode}")
    return [f"{part}: {miss}" for miss in misses]


if __name__ == "__main__":
    compileall.compile_dir(harness.ROOT / "safelaunch", quiet=1)  # as an install would
    missed = [miss for part in PARTS for miss in misses_of(part)]
    print("\n== missed" if missed else "\nevery target is met", *missed, sep="\n")
    sys.exit(bool(missed))
