"""What safelaunch costs a healthy run, and how soon it launches again after a rank's death."""

import statistics
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.verdicts import conclude
from safelaunch.sizes import KIB, MIB
from tests import harness
from tests.e2e.support import DIRECT

PAIRS = 11
KILLS = 3
MOST_ADDED_S = 0.3
MOST_RELAUNCH_S = 1
MOST_RSS_BYTES = 40 * MIB


def trainer_job():
    return [*harness.ddp_flags(2), harness.JOBS / "trainer_job.py", harness.tiny_model()]


def empty_job():
    return ["--num_processes", "1", "empty.py"]


def bare_python(args, folder):
    return harness.run(["python", *args[len(DIRECT) :]], folder)


def wall_s(launch, job):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "empty.py").touch()
        return launch(job(), folder).ok().wall_s


def added_time(label, job, plain=harness.plain):
    wall_s(harness.safelaunch, job)  # fills the flag table's cache, and the page cache
    pairs = []
    for pair in range(PAIRS):
        order = (plain, harness.safelaunch)[:: 1 if pair % 2 else -1]
        times = {launch: wall_s(launch, job) for launch in order}
        pairs.append((times[plain], times[harness.safelaunch]))
    plain_s = statistics.median(theirs for theirs, _ in pairs)
    low_s, added_s, high_s = statistics.quantiles((ours - theirs for theirs, ours in pairs), n=4)
    return added_s <= MOST_ADDED_S, (
        f"{label}: plain {plain_s:.2f} s; safelaunch adds {added_s:+.2f} s (at most "
        f"{MOST_ADDED_S}; quartiles {low_s:+.2f} to {high_s:+.2f}), x{1 + added_s / plain_s:.3f}"
    )


def held_job(start, folder):
    """The two-rank job, waiting between two steps, and its rank 1."""
    job = start(trainer_job(), folder, env={"HOLD": "step-10"})
    for rank in (0, 1):
        job.wait_for(Path(folder, f"held-{rank}"))
    return job, next(each for each in job.processes() if each.environ().get("RANK") == "1")


def peak_rss_bytes(pid):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("VmHWM")) * KIB


def kill_under_safelaunch():
    """Seconds until a new launcher exists, and the supervisor's peak RSS by then."""
    with tempfile.TemporaryDirectory() as folder:
        job, rank = held_job(harness.start_safelaunch, folder)
        supervisor = psutil.Process(job.process.pid)
        before = set(supervisor.children(recursive=True))
        killed_s = time.monotonic()
        rank.kill()
        harness.wait_until(lambda: set(supervisor.children()) - before, "the next launch")
        delay_s = time.monotonic() - killed_s
        rss_bytes = peak_rss_bytes(supervisor.pid)
        job.finish().ok()
    return delay_s, rss_bytes


def kill_under_accelerate():
    """Seconds until the launcher exits, which is when a shell loop could launch again."""

    def start(args, folder, **options):
        return harness.Running(["accelerate", "launch", *args], folder, **options)

    with tempfile.TemporaryDirectory() as folder:
        job, rank = held_job(start, folder)
        rss_bytes = peak_rss_bytes(job.process.pid)
        killed_s = time.monotonic()
        rank.kill()
        job.process.wait()
        delay_s = time.monotonic() - killed_s
        job.close()
    return delay_s, rss_bytes


def after_a_kill():
    ours_s, ours_bytes = zip(*(kill_under_safelaunch() for _ in range(KILLS)), strict=True)
    plain_s, plain_bytes = zip(*(kill_under_accelerate() for _ in range(KILLS)), strict=True)
    relaunch = (
        f"from a rank's death to the next launch: {statistics.median(ours_s):.2f} s "
        f"(worst {max(ours_s):.2f}); a shell loop waits {statistics.median(plain_s):.2f} s, "
        f"x{statistics.median(ours_s) / statistics.median(plain_s):.2f}"
    )
    rss = (
        f"peak RSS: supervisor {max(ours_bytes) / MIB:.1f} MiB; accelerate's own launcher "
        f"{max(plain_bytes) / MIB:.0f} MiB, x{max(ours_bytes) / max(plain_bytes):.2f}"
    )
    return [(max(ours_s) <= MOST_RELAUNCH_S, relaunch), (max(ours_bytes) <= MOST_RSS_BYTES, rss)]


def main():
    return conclude(
        [
            added_time("an empty script", empty_job),
            added_time("two ranks, 12 steps, 3 saves", trainer_job),
            added_time("an empty script, no launcher", lambda: [*DIRECT, "empty.py"], bare_python),
            *after_a_kill(),
        ]
    )


if __name__ == "__main__":
    sys.exit(main())
