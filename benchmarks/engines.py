"""Light saves and resumes beside plain `accelerate launch`, under real DeepSpeed and FSDP2.

Two ranks on the CPU. Needs the right to make memory cgroups, 4 GiB of RAM and 4 GiB of disk.
Exits 1 if a target is missed.
"""

import argparse
import statistics
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.verdicts import Verdict, conclude
from safelaunch.sizes import GIB, MIB
from tests import harness
from tests.e2e.engine_support import (
    EXACT_MALLOC,
    FEW_LIVE_WEIGHTS,
    OFFLOAD,
    TRAIN,
    Watched,
    llama,
    model_files,
    watch,
    words,
)
from tests.unit.engine_files import write_sparse
from tests.unit.fake_checkpoints import TRAINER, write_checkpoint

MANY_SAVES = 20
FRESH_STEPS = 2
TIMED_SAVES = 4
MOST_ABOVE_LEVEL = 1.05
MOST_TIME = 1.2
MOST_GROWTH = 1.02
MOST_AFTER_A_RESUME = 1.01  # "no more", but for what the level varies by from step to step
# The engine, the model, a smaller one for the many saves, and the job's other arguments.
CASES = {
    "zero2-lora": ("deepspeed-2", "250M", "50M", ["--lora"], {}),
    "zero3-offload": ("deepspeed-3", "50M", "10M", [], {"zero": OFFLOAD | FEW_LIVE_WEIGHTS}),
    "fsdp2-full": ("fsdp-full", "50M", "10M", [], {"dtype": "float32"}),
}
LAUNCHERS = {"plain": ["accelerate", "launch"], "light": ["safelaunch", "--light-engine", "on"]}


def run(case: str, way: str, folder: Path, output: str, env: dict, **options: object) -> Watched:
    engine, _, _, flags, settings = CASES[case]
    options |= settings | {"arguments": {"save_total_limit": 1, "lr_scheduler_type": "constant"}}
    job = words(engine, output, *flags, **{"save_every": 1} | options)
    watched = watch([*LAUNCHERS[way], *harness.ddp_flags(2), TRAIN, *job], folder, env)
    watched.result.ok()
    return watched


def level_bytes(watched: Watched, steps: int | None = None) -> float:
    """After a step, and before its save."""
    return statistics.median(save.start_bytes for save in watched.of("save")[:steps])


def save_s(watched: Watched) -> float:
    """The fastest, since other work only adds. The first has no older checkpoint to delete."""
    return min(save.duration_s for save in watched.of("save")[1:])


def save_cpu_s(watched: Watched) -> float:
    return min(save.cpu_s for save in watched.of("save")[1:])


def against_plain(case: str, folder: Path) -> list[Verdict]:
    model = llama(CASES[case][1])
    fresh = run(case, "light", folder, "fresh", EXACT_MALLOC, model=model, steps=FRESH_STEPS)
    options = {
        "model": model,
        "steps": FRESH_STEPS + TIMED_SAVES,
        "start": f"fresh/checkpoint-{FRESH_STEPS}",
    }
    runs = {way: run(case, way, folder, way, EXACT_MALLOC, **options) for way in LAUNCHERS}
    for way, each in runs.items():
        figures = [level_bytes(each), each.peak_bytes("save"), each.peak_bytes("resume")]
        sizes = "".join(f"{figure / MIB:>12,.0f}" for figure in figures)
        print(f"{case:<14}{way:<6}{sizes}{save_s(each):>8.2f}{save_cpu_s(each):>7.2f}", flush=True)
    verdicts = []
    for phase in ("save", "resume"):
        plain, ours = (each.peak_bytes(phase) / level_bytes(each) for each in runs.values())
        text = f"{phase}: {ours:.3f} of the level (at most {MOST_ABOVE_LEVEL}); plain {plain:.3f}"
        verdicts.append((ours <= MOST_ABOVE_LEVEL, text))
    resumed = level_bytes(runs["light"], FRESH_STEPS) / level_bytes(fresh)
    slowdown = save_s(runs["light"]) / save_s(runs["plain"])
    is_same = model_files(folder / "plain/final") == model_files(folder / "light/final")
    return [
        *verdicts,
        (
            resumed <= MOST_AFTER_A_RESUME,
            f"level after a resume: {resumed:.3f} of a fresh run's (at most {MOST_AFTER_A_RESUME})",
        ),
        (slowdown <= MOST_TIME, f"a save's time: {slowdown:.2f} of plain (at most {MOST_TIME})"),
        (is_same, "the final model files are those of plain"),
    ]


def growth(sizes_bytes: list[int]) -> float:
    return statistics.median(sizes_bytes[-5:]) / statistics.median(sizes_bytes[2:7])


def over_many_saves(case: str, folder: Path) -> Verdict:
    """What is held once a save is over, with malloc's thresholds as they come.

    A save's peak would not do. It is its first moment, and so the heap that a step on the CPU has
    left, which wanders by 4% in a run that never saves. There is one arena, since no trim
    reaches the top of a thread's own, where gloo's threads leave a layer's buffer or two by chance.
    """
    env = {"MALLOC_ARENA_MAX": 1}
    watched = run(case, "light", folder, "many", env, model=llama(CASES[case][2]), steps=MANY_SAVES)
    after = growth([each.end_bytes for each in watched.of("save")])
    peaks = growth([each.peak_bytes for each in watched.of("save")])
    return after <= MOST_GROWTH, (
        f"held after the last five of {MANY_SAVES} saves: {after:.3f} of that after saves 3 to 7"
        f" (at most {MOST_GROWTH}); their peaks, with the steps' heap: {peaks:.3f}"
    )


def measure(case: str) -> list[Verdict]:
    with tempfile.TemporaryDirectory() as name:
        verdicts = [*against_plain(case, Path(name)), over_many_saves(case, Path(name))]
    return [(is_met, f"{case}: {text}") for is_met, text in verdicts]


def verifying() -> Verdict:
    with tempfile.TemporaryDirectory() as name:
        folder = write_checkpoint(Path(name, "checkpoint-1"), TRAINER)
        write_sparse(folder / "optimizer.pt", 100 * GIB)
        began_s = time.monotonic()
        listing = harness.run(["safelaunch", "checkpoints", name], name).ok().stdout
        taken_s = time.monotonic() - began_s
    is_met = taken_s < 1 and "not good" not in listing
    return is_met, f"`safelaunch checkpoints` on 100 GiB of sparse files: {taken_s:.2f} s (under 1)"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=CASES, action="append")
    arguments = parser.parse_args()
    if not harness.can_make_cgroups():
        parser.error("peaks are measured in a memory cgroup, and this user cannot make one")
    print("case          way      level MiB    save MiB  resume MiB  save s  CPU s")
    verdicts = [verdict for case in arguments.only or CASES for verdict in measure(case)]
    return conclude([*verdicts, verifying()])


if __name__ == "__main__":
    sys.exit(main())
