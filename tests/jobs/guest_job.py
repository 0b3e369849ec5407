"""A job without torch, which an emulated machine starts in a moment. Sizes are MiB."""

import os
import pickle
import signal
import sys
import time
from pathlib import Path

from safelaunch.agent.link import link
from safelaunch.protocol import Phase


def take(mib):
    return [bytes([1]) * 2**20 for _ in range(int(mib))]


def own_group():
    lines = Path("/proc/self/cgroup").read_text().splitlines()
    return next((each for each in lines if ":memory:" in each), lines[-1]).split(":")[2]


def leak(pause_s="0"):
    """Saves, and then grows without end. Once there is a checkpoint, it finishes."""
    link.claim_rank()
    link.enter(Phase.TRAIN, 1)
    checkpoint = Path("out/step_1.pkl")
    print(f"in {own_group()}", flush=True)
    if checkpoint.exists():
        print("resumed")
        return
    checkpoint.parent.mkdir()
    checkpoint.write_bytes(pickle.dumps(1))
    held = []
    while True:
        held += take(1)
        time.sleep(float(pause_s))


def spike(mib, phase=Phase.SAVE):
    link.claim_rank()
    link.enter(phase, 1)
    held = take(mib)
    print(f"survived {sum(block[-1] for block in held)}")


def wait_then_spike(mib):
    Path("waiting").touch()
    while not Path("go").exists():
        time.sleep(0.1)
    spike(mib)


def churn(mib):
    """Touches all of its memory again and again, as training does."""
    held = take(mib)
    while not Path("go").exists():
        for block in held:
            block[::4096]


def wait():
    Path("waiting").touch()
    signal.pause()


def second_rank_leaks():
    ready = Path("ready")
    if os.environ["RANK"] == "0":
        if not ready.exists():
            ready.touch()
            signal.pause()
        return
    while not ready.exists():
        time.sleep(0.1)
    group = Path("/sys/fs/cgroup" + own_group())
    print(f"group kill {(group / 'memory.oom.group').read_text()}", flush=True)
    leak("0.005")


globals()[sys.argv[1]](*sys.argv[2:])
