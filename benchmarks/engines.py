"""Light saves and resumes beside plain `accelerate launch`, under real DeepSpeed and FSDP2.

Two ranks on the CPU. Needs the right to make memory cgroups, 4 GiB of RAM and 4 GiB of disk.
Exits 1 if a target is missed.
"""

import argparse
import os
import statistics
import sys
import tempfile
from pathlib import Path

from safelaunch.sizes import MIB
from tests import harness
from tests.e2e.engine_support import OFFLOAD, TRAIN, Watched, llama, model_files, watch, words

SAVES = 20
TIMED_SAVES = 5
MOST_ABOVE_LEVEL = 1.05
MOST_TIME = 1.2
MOST_GROWTH = 1.02
CASES = {
    "zero2-lora": ("deepspeed-2", "250M", ["--lora"], {}),
    "zero3-offload": ("deepspeed-3", "50M", [], {"zero": OFFLOAD}),
    "fsdp2-full": ("fsdp-full", "50M", [], {"dtype": "float32"}),
}
LAUNCHERS = {"plain": ["accelerate", "launch"], "light": ["safelaunch", "--light-engine", "on"]}


def run(case: str, way: str, folder: Path, output: str, steps: int, **options: object) -> Watched:
    engine, size, flags, settings = CASES[case]
    options |= settings | {"arguments": {"save_total_limit": 1, "lr_scheduler_type": "constant"}}
    job = words(engine, output, *flags, model=llama(size), steps=steps, save_every=1, **options)
    os.sync()  # or this run would wait for the last one's writes
    watched = watch([*LAUNCHERS[way], *harness.ddp_flags(2), TRAIN, *job], folder)
    watched.result.ok()
    return watched


def level_bytes(watched: Watched) -> float:
    """After a step, and before its save."""
    return statistics.median(save.start_bytes for save in watched.of("save"))


def save_s(watched: Watched) -> float:
    return statistics.median(save.duration_s for save in watched.of("save"))


def print_row(case: str, way: str, watched: Watched) -> None:
    figures = [level_bytes(watched), watched.peak_bytes("save"), watched.peak_bytes("resume")]
    sizes = "".join(f"{figure / MIB:>12,.0f}" for figure in figures)
    print(f"{case:<14}{way:<6}{sizes}{save_s(watched):>8.2f}", flush=True)


def measure(case: str) -> list[tuple[bool, str]]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        fresh = run(case, "light", folder, "fresh", SAVES)
        resumed = {}
        for way in LAUNCHERS:
            start = f"fresh/checkpoint-{SAVES}"
            resumed[way] = run(case, way, folder, way, SAVES + TIMED_SAVES, start=start)
            print_row(case, way, resumed[way])
        is_same = model_files(folder / "plain/final") == model_files(folder / "light/final")
    plain, light = resumed["plain"], resumed["light"]

    def above_level(watched: Watched) -> float:
        return max(save.peak_bytes / save.start_bytes for save in watched.of("save"))

    save = max(above_level(fresh), above_level(light))
    resume = light.peak_bytes("resume") / level_bytes(light)
    after_resume = level_bytes(light) / level_bytes(fresh)
    slowdown = save_s(light) / save_s(plain)
    peaks = [each.peak_bytes for each in fresh.of("save")]
    growth = statistics.median(peaks[-5:]) / statistics.median(peaks[1:6])
    plain_resume = plain.peak_bytes("resume") / level_bytes(plain)
    verdicts = [
        (
            save <= MOST_ABOVE_LEVEL,
            f"worst save: {save:.3f} of the level; plain {above_level(plain):.3f}",
        ),
        (
            resume <= MOST_ABOVE_LEVEL,
            f"resume: {resume:.3f} of the level; plain {plain_resume:.3f}",
        ),
        (
            after_resume <= MOST_ABOVE_LEVEL,
            f"level after a resume: {after_resume:.3f} of a fresh run's",
        ),
        (slowdown <= MOST_TIME, f"a save's time: {slowdown:.2f} of plain (at most {MOST_TIME})"),
        (growth <= MOST_GROWTH, f"the last five of {SAVES} saves: {growth:.3f} of saves 2 to 6"),
        (is_same, "the final model files are those of plain"),
    ]
    return [(is_met, f"{case}: {text}") for is_met, text in verdicts]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=CASES, action="append")
    arguments = parser.parse_args()
    if not harness.can_make_cgroups():
        parser.error("peaks are measured in a memory cgroup, and this user cannot make one")
    print("case          way      level MiB    save MiB  resume MiB  save s")
    verdicts = [verdict for case in arguments.only or CASES for verdict in measure(case)]
    for is_met, text in verdicts:
        print(f"{'met   ' if is_met else 'MISSED'} {text}")
    return 0 if all(is_met for is_met, _ in verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
