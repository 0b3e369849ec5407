"""What the watchdog saves a leaking job, and what it costs a healthy one."""

import json
import os
import statistics
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path

import psutil

from benchmarks.verdicts import conclude
from safelaunch.journal.file import Journal
from safelaunch.journal.policy import records
from safelaunch.memory.policy.watchdog import Trend
from safelaunch.sizes import GIB, KIB, MIB
from tests import harness
from tests.e2e.support import DIRECT, in_private_mounts, shell_loop, strain_job

PAIRS = 5
LEAKY_STEPS = 90
SHELL_TRIES = 5
WATCHED_S = 20
DAY_S = 86_400
MOST_SHARE = 0.01  # of a step, and of a core
MOST_JOURNAL_BYTES = 2 * MIB
MOST_GROWTH_BYTES = 256 * KIB  # over the month: under 1% of the supervisor's RSS
CROWD = """
import time, torch
torch.distributed.init_process_group("gloo")
weight = torch.ones(1, requires_grad=True)
optimizer = torch.optim.SGD([weight])
for batch in torch.utils.data.DataLoader(range(10**6), num_workers=8):
    torch.distributed.barrier()
    optimizer.step()
    open("training", "w").close()
    time.sleep(0.5)
"""


def steps_done(folder):
    return len(Path(folder, "steps").read_text().split())


def leak():
    job = strain_job(max_steps=LEAKY_STEPS, save_steps=1000)
    with tempfile.TemporaryDirectory() as folder:
        limit_bytes = harness.run([sys.executable, *job], folder).ok().peak_bytes + 400 * MIB
    options = {"env": {"STRAIN": "leak=12 pause_ms=30"}, "limit_bytes": limit_bytes}
    ways = {
        "safelaunch": ["safelaunch", *DIRECT],
        "a shell loop": [*shell_loop(SHELL_TRIES), "python"],
    }
    costs = {}
    for label, command in ways.items():
        with tempfile.TemporaryDirectory() as folder:
            run = harness.run([*command, *job], folder, **options)
            costs[label] = (run.status, steps_done(folder), run.oom_kills)
            ending = "never finishes" if run.status else "finishes"
            print(
                f"a leak of {LEAKY_STEPS} steps under {label}: {ending}, after "
                f"{steps_done(folder)} steps; OOM kills in the allocation: {run.oom_kills}"
            )
    return costs["safelaunch"] == (0, LEAKY_STEPS, 0), "the leak costs no step and no OOM kill"


def fast_step_s(command, env):
    """The fastest decile, which other work on the machine disturbs least."""
    with tempfile.TemporaryDirectory() as folder:
        job = strain_job(max_steps=100, save_strategy="no", logging_steps=1000)
        harness.run([*command, *job], folder, env=env).ok()
        times_s = json.loads(Path(folder, "step-times.json").read_text())
    return statistics.quantiles(times_s, n=10)[0]


def step_time(label, command, strain, env=None):
    """Beside plain Python, in alternating pairs. Returns the ratio of the best runs, and a line."""
    plain = {"STRAIN": f"time {strain}"}
    sides = [(["python"], plain), (command, plain | (env or {}))]
    pairs = []
    for pair in range(PAIRS):
        order = 1 if pair % 2 else -1
        pairs.append([fast_step_s(*side) for side in sides[::order]][::order])
    ratios = sorted(ours / plain for plain, ours in pairs)
    plain_s, ours_s = map(min, zip(*pairs, strict=True))
    return ours_s / plain_s, (
        f"{label}: x{ours_s / plain_s:.3f} of a {1000 * plain_s:.1f} ms step "
        f"(pairs: {ratios[0]:.3f} to {ratios[-1]:.3f})"
    )


def supervisor_share(label, wrap):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "crowd.py").write_text(CROWD)
        job = harness.Running(wrap("safelaunch", *harness.ddp_flags(8), "crowd.py"), folder)
        job.wait_for(Path(folder, "training"))
        time.sleep(5)
        supervisor, count = psutil.Process(job.process.pid), len(job.processes())
        before_s = sum(supervisor.cpu_times()[:2])
        time.sleep(WATCHED_S)
        share = (sum(supervisor.cpu_times()[:2]) - before_s) / WATCHED_S
        job.close()
    text = f"the supervisor, {label}, over {count} processes: {share:.2%} of a core"
    return share <= MOST_SHARE, text


def month():
    """A step each 10 s, a sample each minute, a save each 10 minutes and a stop each 2 hours."""
    files = {f"rng_state_{rank}.pth": (14_000, 1 << 60) for rank in range(8)}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "journal.jsonl")
        journal = Journal(path, os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT), print)
        trend, most_bytes, held_bytes = Trend(), {}, {}
        tracemalloc.start()
        for minute in range(1, 30 * 24 * 60 + 1):
            at, step = {"time_s": minute * 60.0}, minute * 6
            for each in range(step - 5, step + 1):
                trend.add(each, 64 * GIB - each % 720 * MIB)
            journal.append(
                records.Sampled(
                    step % 720 * MIB, 64 * GIB, "train", step, dict.fromkeys(range(8), GIB), **at
                )
            )
            if minute % 10 == 0:
                serial, where = minute // 10, f"{folder}/checkpoint-{step}"
                journal.append(records.SaveBegan(where, False, **at))
                for is_sealed in (False, True):
                    journal.append(
                        records.Saved(serial, where, 0, step, 8, dict(files), "", is_sealed, **at)
                    )
                journal.append(records.Kept(serial, where, **at))
                journal.append(records.Kept(serial - 1, None, **at))
            if minute % 120 == 0:
                journal.append(records.AttemptEnded("rescued", {}, {}, "train", 0, step, **at))
                journal.append(records.AttemptBegan({}, [], folder, **at))
            journal.compact_if_long()
            third = (minute - 1) * 60 // (10 * DAY_S)
            most_bytes[third] = max(most_bytes.get(third, 0), path.stat().st_size)
            held_bytes[third] = max(held_bytes.get(third, 0), tracemalloc.get_traced_memory()[0])
        tracemalloc.stop()
        journal.close()

    def line(label, sizes):
        shown = ", ".join(f"{size // KIB} KiB" for size in sizes.values())
        return f"{label}, at most, in each 10 days of a month: {shown}"

    growth_bytes = held_bytes[2] - held_bytes[0]
    return [
        (max(most_bytes.values()) <= MOST_JOURNAL_BYTES, line("the journal", most_bytes)),
        (growth_bytes <= MOST_GROWTH_BYTES, line("the records in memory", held_bytes)),
    ]


def main():
    leaking = leak()
    allocator = {"MALLOC_MMAP_THRESHOLD_": 128 * KIB}
    print(step_time("the allocator remedy", ["python"], "churn=4", allocator)[1])
    ratio, text = step_time("step time under safelaunch", ["safelaunch", *DIRECT], "pause_ms=20")
    hide = "mount -t tmpfs -o ro none /sys/fs/cgroup"
    return conclude(
        [
            leaking,
            (ratio <= 1 + MOST_SHARE, text),
            supervisor_share("with a cgroup", lambda *command: command),
            supervisor_share("with no cgroup", lambda *command: in_private_mounts(hide, *command)),
            *month(),
        ]
    )


if __name__ == "__main__":
    sys.exit(main())
