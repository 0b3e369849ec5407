"""One job under fixed schedules of faults, beside the other ways to launch it again.

The script resumes from `get_last_checkpoint` by itself, since the peers need that. Needs the right
to make memory cgroups.
"""

import statistics
import sys
import tempfile
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from benchmarks.verdicts import Verdict, conclude
from safelaunch.sizes import MIB
from tests import harness
from tests.e2e.support import result_in, shell_loop, strain_job

STEPS = 60
SAVE_EVERY = 20
RETRIES = 3
PAUSE_MS = 300  # in each step, as if waiting for a GPU
LEAK_MIB = 12  # in each step and rank
HEADROOM_BYTES = 32 * 2 * LEAK_MIB * MIB
HUNG_AFTER_S = 100  # twice what a run that recovers takes
SCHEDULES = {
    "two kills": {"FAULTS": "step-30@1 step-50@1"},
    "a kill in a save": {"FAULTS": "save-40"},
    "a leak": {"STRAIN": f"leak={LEAK_MIB}"},
}
WAYS = {
    "plain": ["accelerate", "launch"],
    # With the default rendezvous, gloo reads the dead ranks' addresses from the store and hangs.
    "--max_restarts": [
        *("env", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1", "accelerate", "launch"),
        *("--rdzv_backend", "c10d", "--max_restarts", RETRIES),
    ],
    "shell loop": [*shell_loop(1 + RETRIES), "accelerate", "launch"],
    "safelaunch": ["safelaunch", "--retries", RETRIES],
}


@dataclass(frozen=True)
class Step:
    pid: int
    number: int
    began_s: float


@dataclass(frozen=True)
class Run:
    result: harness.Result
    steps: list[Step]
    weights: str | None  # None: it did not finish

    @property
    def steps_lost(self) -> int:
        return len(self.steps) - len({step.number for step in self.steps})

    def gaps_s(self, across_attempts: bool) -> list[float]:
        pairs = (x for x in pairwise(self.steps) if (x[0].pid != x[1].pid) == across_attempts)
        return [after.began_s - before.began_s for before, after in pairs]


def steps_in(folder: Path) -> list[Step]:
    rows = map(str.split, (folder / "clock").read_text().splitlines())
    return [Step(int(pid), int(number), float(time_s)) for pid, number, time_s in rows]


def run(way: str, faults: dict[str, str], limit_bytes: int | None) -> Run:
    env = faults | {"STRAIN": f"resume clock pause_ms={PAUSE_MS} {faults.get('STRAIN', '')}"}
    job = [*harness.ddp_flags(2), *strain_job(max_steps=STEPS, save_steps=SAVE_EVERY)]
    with tempfile.TemporaryDirectory() as name:
        folder, command = Path(name), ["timeout", "--signal=KILL", HUNG_AFTER_S, *WAYS[way], *job]
        result = harness.run(command, folder, env=env, limit_bytes=limit_bytes)
        return Run(
            result, steps_in(folder), None if result.status else result_in(folder)["weights"]
        )


def recovery_s(each: Run, calm: Run) -> float:
    step_s = statistics.median(calm.gaps_s(across_attempts=False))
    return statistics.median(each.gaps_s(across_attempts=True)) - step_s


def show(schedule: str, way: str, each: Run, calm: Run) -> None:
    step_s = statistics.median(calm.gaps_s(across_attempts=False))
    ending = "hangs" if each.result.wall_s >= HUNG_AFTER_S else "fails"
    if each.weights:
        ending = "finishes" if each.weights == calm.weights else "differs"
    recovery = f"{recovery_s(each, calm):.1f}" if each.gaps_s(across_attempts=True) else "-"
    useful = STEPS * step_s / each.result.wall_s if each.weights else 0
    print(
        f"{schedule:<18}{way:<16}{ending:<10}{each.result.wall_s:>6.1f}{recovery:>11}"
        f"{each.steps_lost:>12}{useful:>8.0%}{each.result.peak_bytes / MIB:>10,.0f}"
        f"{each.result.oom_kills:>11}"
    )


def measure(schedule: str, calm: Run) -> list[Verdict]:
    limit_bytes = calm.result.peak_bytes + HEADROOM_BYTES
    runs = {way: run(way, SCHEDULES[schedule], limit_bytes) for way in WAYS}
    for way, each in runs.items():
        show(schedule, way, each, calm)
    assert runs["plain"].weights is None, f"{schedule} did not strike"
    is_same = runs["safelaunch"].weights == calm.weights
    verdicts = [(is_same, f"{schedule}: safelaunch ends with an undisturbed run's weights")]
    if schedule == "two kills":
        ours_s, peers_s = (recovery_s(runs[way], calm) for way in ("safelaunch", "--max_restarts"))
        ratio = ours_s / peers_s
        verdicts.append((ratio <= 1, f"back in {ratio:.2f} of --max_restarts' time, at most 1"))
    return verdicts


def main() -> int:
    print(
        f"{'faults':<18}{'way':<16}{'it':<10}wall s  recover s  steps lost  useful  peak MiB"
        "  OOM kills"
    )
    calm = run("plain", {}, None)
    calm.result.ok()
    show("none", "plain", calm, calm)
    show("none", "safelaunch", run("safelaunch", {}, None), calm)
    return conclude([verdict for schedule in SCHEDULES for verdict in measure(schedule, calm)])


if __name__ == "__main__":
    sys.exit(main())
