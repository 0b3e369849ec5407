"""What safety checkpoints save a job that is killed at random, and what they cost a healthy one.

The steps are mostly sleeps, so that the jobs run side by side. `kills` or `costs` as an argument
runs that half. Needs the right to make memory cgroups.
"""

import os
import random
import signal
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

from benchmarks.recovery import WAYS, Run, steps_in
from benchmarks.verdicts import Verdict, conclude
from safelaunch.sizes import MIB
from tests import harness
from tests.e2e.support import result_in, shell_loop, strain_job

STEPS, SAVE_EVERY, STEP_S = 600, 150, 1
KILLS, SEED = 6, 0
KILLS_AT_S = sorted(random.Random(SEED).sample(range(STEPS * STEP_S), KILLS))  # from the first step
APART_S = 12  # between the jobs' starts, so that their restarts do not all fall together
LAUNCHERS = {
    "--max_restarts": [*WAYS["--max_restarts"][:-1], KILLS],
    "shell loop": [*shell_loop(1 + KILLS), "accelerate", "launch"],
    "safelaunch": ["safelaunch"],
}
SAVES = 3
ROOM_SHARE = 1.35  # of the plain launcher's peak, as a healthy job's limit


def command_of(job: str, pause_s: int) -> tuple[list[object], dict[str, str]]:
    if job == "Trainer":
        words = strain_job(max_steps=STEPS, save_steps=SAVE_EVERY, logging_steps=50)
    else:
        words = [harness.JOBS / "saving_loop.py", "--steps", STEPS, "--save_every", SAVE_EVERY]
        words += ["--pause_s", pause_s]
    return [*harness.ddp_flags(2), *words], {"STRAIN": f"resume clock pause_ms={pause_s * 1000}"}


def kill_at_the_set_times(running: harness.Running, folder: Path) -> None:
    """A kill that falls into a restart comes at the first step after it."""
    running.wait_for(folder / "clock")
    began_s, killed = time.monotonic(), [0]
    for at_s in KILLS_AT_S:
        time.sleep(max(0, began_s + at_s - time.monotonic()))
        harness.wait_until(lambda: steps_in(folder)[-1].pid not in killed, "a step")
        killed.append(steps_in(folder)[-1].pid)
        os.kill(killed[-1], signal.SIGKILL)


def run(job: str, way: str | None, after_s: float = 0) -> Run:
    """With no `way`, it is undisturbed, and does not sleep."""
    time.sleep(after_s)
    words, env = command_of(job, STEP_S * bool(way))
    env["PET_RDZV_ENDPOINT"] = f"127.0.0.1:{harness.free_port()}" * (way == "--max_restarts")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        running = harness.Running(
            [*(LAUNCHERS[way] if way else WAYS["plain"]), *words], folder, env
        )
        if way:
            kill_at_the_set_times(running, folder)
            running.process.wait()
        result = running.finish(expect_clean=False)
        return Run(result, steps_in(folder), result_in(folder)["weights"])


def judge_kills(job: str, runs: dict[str, Run], calm: Run) -> list[Verdict]:
    useful = {way: STEPS * STEP_S / each.result.wall_s for way, each in runs.items()}
    for way, each in runs.items():
        assert len(each.gaps_s(across_attempts=True)) == KILLS, f"{job}, {way}: a kill was missed"
        weights = "same" if each.weights == calm.weights else "other"
        print(
            f"{job:<9}{way:<16}{each.result.wall_s:>7.0f} s{each.steps_lost:>5} steps lost"
            f"{useful[way]:>6.0%} useful, {weights} weights"
        )
    ours, peers = runs["safelaunch"], [way for way in runs if way != "safelaunch"]
    lost = ours.steps_lost / min(runs[way].steps_lost for way in peers)
    gain = useful["safelaunch"] / max(useful[way] for way in peers)
    return [
        (lost <= 0.25, f"{job}: {lost:.2f} of the best peer's lost steps, at most 0.25"),
        (gain >= 1.3, f"{job}: {gain:.2f} times its useful share, at least 1.3"),
        (ours.weights == calm.weights, f"{job}: the undisturbed weights"),
    ]


def safety_saves_in(folder: Path) -> list[dict]:
    saves = harness.journal_records(folder, "saved")
    return [each for each in saves if each.get("is_safety") and each.get("sealed")]


def cost_of(kind: str, model: Path) -> list[Verdict]:
    """Judged right after the last save, which is the worst moment."""
    env = {"STRAIN": f"clock float {kind} pause_ms={STEP_S * 1000}", "WANTS": kind}

    def job(**arguments: object) -> list[object]:
        script, _, words = strain_job(save_strategy="no", **arguments)
        return ["--num_processes", 1, script, model, words]

    with tempfile.TemporaryDirectory() as name:
        plain_bytes = harness.plain(job(max_steps=20), name, env=env).ok().peak_bytes
    limit_bytes = int(plain_bytes * ROOM_SHARE)
    with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor() as pool:
        folder, options = Path(name), {"env": env, "limit_bytes": limit_bytes}
        running = harness.start_safelaunch(job(max_steps=10 * STEPS), folder, **options)
        finishing = pool.submit(running.finish)  # which samples the peak
        while len(saves := safety_saves_in(folder)) < SAVES or (
            steps_in(folder)[-1].number <= saves[-1]["step"]
        ):
            assert not finishing.done(), finishing.result().said
            time.sleep(1)
        steps = steps_in(folder)
        running.process.send_signal(signal.SIGINT)
        result = finishing.result()
    gaps_s = {before.number: after.began_s - before.began_s for before, after in pairwise(steps)}
    saves_s = [gaps_s[each["step"]] - statistics.median(gaps_s.values()) for each in saves]
    share = sum(saves_s) / (steps[-1].began_s - steps[0].began_s)
    print(
        f"{kind:<5} saves of {[round(each, 2) for each in saves_s]} s in {len(steps)} steps; "
        f"peak {result.peak_bytes / MIB:,.0f} MiB, plain {plain_bytes / MIB:,.0f}"
    )
    fits = not result.oom_kills and "attempt 2" not in result.said
    peak = f"a peak of {result.peak_bytes / limit_bytes:.2f} of the limit"
    return [
        (share <= 0.02, f"{kind}: {share:.2%} of the time, at most 2%"),
        (fits, f"{kind}: {peak}"),
    ]


def kills() -> list[Verdict]:
    jobs, verdicts = ("Trainer", "loop"), list[Verdict]()
    print(f"kills at {KILLS_AT_S} s")
    with ThreadPoolExecutor(len(jobs) * len(LAUNCHERS)) as pool:
        calm = dict(zip(jobs, pool.map(lambda job: run(job, None), jobs), strict=True))
        cases = [(job, way) for job in jobs for way in LAUNCHERS]
        runs = {case: pool.submit(run, *case, n * APART_S) for n, case in enumerate(cases)}
        for job in jobs:
            by_way = {way: runs[job, way].result() for way in LAUNCHERS}
            verdicts += judge_kills(job, by_way, calm[job])
    return verdicts


def costs() -> list[Verdict]:
    with tempfile.TemporaryDirectory() as model, ThreadPoolExecutor() as pool:
        harness.run([sys.executable, harness.JOBS / "loading_models.py", "50M", model], model).ok()
        found = pool.map(lambda kind: cost_of(kind, Path(model)), ("lora", "full"))
        return [verdict for verdicts in found for verdict in verdicts]


if __name__ == "__main__":
    parts = [each for each in (kills, costs) if each.__name__ in sys.argv[1:] or not sys.argv[1:]]
    sys.exit(conclude([verdict for part in parts for verdict in part()]))
