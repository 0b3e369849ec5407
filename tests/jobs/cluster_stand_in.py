"""Stands in for a trainer where importing torch would take too long. It saves by itself."""

import argparse
import os
import pickle
import signal
import time
from pathlib import Path

parser = argparse.ArgumentParser()
parser.add_argument("--output_dir", type=Path, default=Path("out"))
parser.add_argument("--learning_rate")
parser.add_argument("--steps", type=int, default=1)
parser.add_argument("--need_mib", type=int, default=0)
parser.add_argument("--leak_mib", type=int, default=0, help="at each step")
parser.add_argument("--wait", help="unless it resumes; only this array task, or `all`")
parser.add_argument("--last_save_s", type=float, help="how long it takes, after SIGTERM")
options = parser.parse_args()
held = []


def save(step):
    (options.output_dir / f"step-{step}.pkl").write_bytes(pickle.dumps(step))


def save_and_exit(number, _):
    signal.signal(number, signal.SIG_IGN)
    time.sleep(options.last_save_s)
    save(1)
    raise SystemExit(128 + number)


def leak(mib):
    for _ in range(mib):
        held.append(b"x" * (1 << 20))
        time.sleep(0.05)


options.output_dir.mkdir(exist_ok=True)
with open(options.output_dir / "lives", "a") as lives:
    print(os.environ.get("SLURM_RESTART_COUNT", 0), options.learning_rate, file=lives)
checkpoint = os.environ.get("SAFELAUNCH_CHECKPOINT")
if not checkpoint and options.wait in ("all", os.environ.get("SLURM_ARRAY_TASK_ID", "all")):
    save(0)
    if options.last_save_s:
        signal.signal(signal.SIGTERM, save_and_exit)
    (options.output_dir / "waiting").touch()
    signal.pause()
held.append(b"x" * (options.need_mib << 20))
os.nice(19)  # on one starved CPU, a leak would otherwise outrun any watcher
done = pickle.loads(Path(checkpoint).read_bytes()) if checkpoint else 0
for step in range(done + 1, options.steps + 1):
    leak(options.leak_mib)
    save(step)
