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
TIMED_SAVES = 3
MOST_ABOVE_LEVEL = 1.05
MOST_TIME = 1.2
MOST_GROWTH = 1.02
# The engine, the model, a smaller one for the many saves, and the job's other arguments.
CASES = {
    "zero2-lora": ("deepspeed-2", "250M", "50M", ["--lora"], {}),
    "zero3-offload": ("deepspeed-3", "50M", "10M", [], {"zero": OFFLOAD | FEW_LIVE_WEIGHTS}),
    "fsdp2-full": ("fsdp-full", "50M", "10M", [], {"dtype": "float32"}),
}
LAUNCHERS = {"plain": ["accelerate", "launch"], "light": ["safelaunch", "--light-engine", "on"]}
Verdict = tuple[bool, str]


def run(case: str, way: str, folder: Path, output: str, env: dict, **options: object) -> Watched:
    engine, _, _, flags, settings = CASES[case]
    options |= settings | {"arguments": {"save_total_limit": 1, "lr_scheduler_type": "constant"}}
    job = words(engine, output, *flags, **{"save_every": 1} | options)
    watched = watch([*LAUNCHERS[way], *harness.ddp_flags(2), TRAIN, *job], folder, env)
    watched.result.ok()
    return watched


def level_bytes(watched: Watched) -> float:
    """After a step, and before its save."""
    return statistics.median(save.start_bytes for save in watched.of("save"))


def save_s(watched: Watched) -> float:
    return statistics.median(save.duration_s for save in watched.of("save"))


def against_plain(case: str, folder: Path) -> list[Verdict]:
    model = llama(CASES[case][1])
    fresh = run(case, "light", folder, "fresh", EXACT_MALLOC, model=model, steps=2, save_every=2)
    options = {"model": model, "steps": 2 + TIMED_SAVES, "start": "fresh/checkpoint-2"}
    runs = {way: run(case, way, folder, way, EXACT_MALLOC, **options) for way in LAUNCHERS}
    for way, each in runs.items():
        figures = [level_bytes(each), each.peak_bytes("save"), each.peak_bytes("resume")]
        sizes = "".join(f"{figure / MIB:>12,.0f}" for figure in figures)
        print(f"{case:<14}{way:<6}{sizes}{save_s(each):>8.2f}", flush=True)
    verdicts = []
    for phase in ("save", "resume"):
        plain, light = (each.peak_bytes(phase) / level_bytes(each) for each in runs.values())
        text = f"{phase}: {light:.3f} of the level (at most {MOST_ABOVE_LEVEL}); plain {plain:.3f}"
        verdicts.append((light <= MOST_ABOVE_LEVEL, text))
    resumed = level_bytes(runs["light"]) / level_bytes(fresh)
    slowdown = save_s(runs["light"]) / save_s(runs["plain"])
    is_same = model_files(folder / "plain/final") == model_files(folder / "light/final")
    return [
        *verdicts,
        (resumed <= MOST_ABOVE_LEVEL, f"level after a resume: {resumed:.3f} of a fresh run's"),
        (slowdown <= MOST_TIME, f"a save's time: {slowdown:.2f} of plain (at most {MOST_TIME})"),
        (is_same, "the final model files are those of plain"),
    ]


def over_many_saves(case: str, folder: Path) -> Verdict:
    """With malloc as it comes, since its heap is what would grow."""
    watched = run(case, "light", folder, "many", {}, model=llama(CASES[case][2]), steps=MANY_SAVES)
    peaks = [each.peak_bytes for each in watched.of("save")]
    growth = statistics.median(peaks[-5:]) / statistics.median(peaks[2:7])
    text = (
        f"the last five of {MANY_SAVES} saves: {growth:.3f} of saves 3 to 7 (at most {MOST_GROWTH})"
    )
    return growth <= MOST_GROWTH, text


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
    print("case          way      level MiB    save MiB  resume MiB  save s")
    verdicts = [verdict for case in arguments.only or CASES for verdict in measure(case)]
    verdicts.append(verifying())
    for is_met, text in verdicts:
        print(f"{'met   ' if is_met else 'MISSED'} {text}")
    return 0 if all(is_met for is_met, _ in verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
