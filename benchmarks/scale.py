"""The commands in a project with 1,000 runs of one command, the last with 1,000 checkpoints.

The last run is real. The others are copies of a real run of 12 steps, each in another Slurm job.
"""

import os
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from msgspec.structs import replace

from benchmarks.overhead import peak_rss_bytes
from benchmarks.verdicts import conclude
from safelaunch.journal.file import JOURNAL_NAME, encode, read_records
from safelaunch.journal.policy.records import Launched
from safelaunch.journal.policy.rewriting import relocated
from safelaunch.sizes import KIB, MIB
from tests import harness

RUNS = 1000
CHECKPOINTS = 1000
REPEATS = 3
FIRST_JOB = 8543000
MOST_RSS_BYTES = 100 * MIB
ARGUMENTS = f'{{"save_steps": 1, "max_steps": {CHECKPOINTS + 1}, "logging_steps": 1000}}'


def start(project, slurm_job, restarts=0, **env):
    job = ["--num_processes", 1, harness.JOBS / "trainer_job.py", harness.tiny_model()]
    env |= {"SLURM_JOB_ID": FIRST_JOB + slurm_job, "SLURM_RESTART_COUNT": restarts}
    env |= {"PATH": Path(sys.executable).parent}  # with no scontrol to ask about that job
    return harness.start_safelaunch([*job, "--arguments", ARGUMENTS], project, env=env)


def run_until(project, slurm_job, step, stop_signal):
    job = start(project, slurm_job, HOLD=f"step-{step + 1}")
    job.wait_for(project / "held-0")
    job.process.send_signal(stop_signal)
    job.finish(expect_clean=False)
    (project / "held-0").unlink()


def fill(project):
    run_until(project, 1, 12, signal.SIGINT)
    (first,) = (project / ".safelaunch/runs").glob("*-1")
    past = read_records(first / JOURNAL_NAME)
    for serial in range(2, RUNS):
        copy = shutil.copytree(first, first.with_name(f"{first.name[:-1]}{serial}"))
        records = (
            replace(each, slurm_job=str(FIRST_JOB + serial)) if isinstance(each, Launched) else each
            for each in relocated(past, first, copy)
        )
        (copy / JOURNAL_NAME).write_bytes(b"".join(map(encode, records)))
    shutil.rmtree(project / "out")
    run_until(project, RUNS, CHECKPOINTS, signal.SIGKILL)


def command(project, *args):
    began_s = time.monotonic()
    argv = [sys.executable, "-m", "safelaunch", *args]
    process = subprocess.Popen(argv, cwd=project, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    assert process.returncode == 0
    return time.monotonic() - began_s, usage.ru_maxrss * KIB


def requeued_launch(project, restarts):
    """Until the launcher exists."""
    began_s = time.monotonic()
    job = start(project, RUNS, restarts, HOLD=f"step-{CHECKPOINTS + 1}")
    supervisor = psutil.Process(job.process.pid)

    def has_launcher():
        return any("accelerate" in " ".join(each.cmdline()[:3]) for each in supervisor.children())

    harness.wait_until(has_launcher, "the launcher")
    figures = time.monotonic() - began_s, peak_rss_bytes(supervisor.pid)
    job.process.kill()
    assert f"resumes from out/checkpoint-{CHECKPOINTS}" in job.finish().said
    return figures


def verdict(label, most_s, measure):
    times_s, sizes_bytes = zip(*map(measure, range(1, REPEATS + 1)), strict=True)
    time_s, rss_bytes = statistics.median(times_s), max(sizes_bytes)
    return time_s <= most_s and rss_bytes <= MOST_RSS_BYTES, (
        f"{label}: {time_s:.2f} s (at most {most_s}), {rss_bytes / MIB:.0f} MiB (at most 100)"
    )


def main():
    with tempfile.TemporaryDirectory() as folder:
        project = Path(folder)
        fill(project)
        return conclude(
            [
                verdict("status", 0.5, lambda _: command(project, "status")),
                verdict("checkpoints", 3, lambda _: command(project, "checkpoints", "out")),
                verdict("a requeued launch", 1, lambda n: requeued_launch(project, n)),
            ]
        )


if __name__ == "__main__":
    sys.exit(main())
