"""Shared weights beside plain `accelerate launch` and a lock around `from_pretrained`.

LoRA on a Llama stored in bf16 and loaded as fp32. Needs the right to make memory cgroups, 11 GiB
of RAM and 25 GiB of disk. Exits 1 if a target is missed.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from benchmarks.verdicts import Verdict, conclude
from safelaunch.sizes import GIB, MIB, format_size
from tests import harness

TRAIN = harness.JOBS / "loading_train.py"
PARTS = ("peak", "ranks", "large")


@dataclass(frozen=True)
class Measurement:
    peak_bytes: int  # unreclaimable, of the whole tree, launcher and supervisor included
    first_step_s: float  # from the command's start, on the slowest rank
    after_imports_s: float  # from the last rank's end of imports
    copy_bytes: int
    weights: frozenset[str]


def model_folder(size: str) -> Path:
    folder = harness.CACHE / f"loading-llama-{size}"
    if not (folder / "config.json").exists():  # written last
        harness.CACHE.mkdir(parents=True, exist_ok=True)
        harness.run([sys.executable, harness.JOBS / "loading_models.py", size, folder], ".").ok()
    return folder


def measure(way: str, size: str, ranks: int, limit_bytes: int | None = None) -> Measurement:
    launcher_flags = harness.ddp_flags(ranks) if ranks > 1 else ["--num_processes", 1]
    job = [*launcher_flags, TRAIN, model_folder(size), "out", "--steps", 1]
    with tempfile.TemporaryDirectory() as folder:
        started_at_s = time.time()
        if way == "safelaunch":
            # Under a limit it has to decide by itself.
            flags = [] if limit_bytes else ["--share-weights", "on"]
            result = harness.safelaunch([*flags, *job], folder, limit_bytes=limit_bytes).ok()
            assert "attempt 2" not in result.said, result.said
        else:
            result = harness.plain([*job, *(["--lock"] if way == "lock" else [])], folder).ok()
        reports = [json.loads(path.read_text()) for path in Path(folder).glob("out/rank*.json")]
    assert len(reports) == ranks
    first_step_at_s = max(report["first_step_at_s"] for report in reports)
    measured = Measurement(
        peak_bytes=result.peak_bytes,
        first_step_s=first_step_at_s - started_at_s,
        after_imports_s=first_step_at_s - max(report["imported_at_s"] for report in reports),
        copy_bytes=reports[0]["copy_bytes"],
        weights=frozenset(report["weights"] for report in reports),
    )
    print(
        f"{way:<10} {size:>5} {ranks:>5} {measured.peak_bytes / MIB:>9,.0f}"
        f" {measured.first_step_s:>12.1f} {measured.after_imports_s:>15.1f}",
        flush=True,
    )
    return measured


def against_peers(repeats: int) -> list[Verdict]:
    ways = ("safelaunch", "plain", "lock")
    rounds = [{way: measure(way, "250M", 4) for way in ways} for _ in range(repeats)]

    def ratio(way: str, figure: str) -> float:
        return statistics.median(
            getattr(each[way], figure) / getattr(each["plain"], figure) for each in rounds
        )

    peak, first_step = ratio("safelaunch", "peak_bytes"), ratio("safelaunch", "first_step_s")
    digests = {digest for each in rounds for run in each.values() for digest in run.weights}
    return [
        (
            peak <= 0.25,
            f"peak: {peak:.3f} of plain (at most 0.25); lock {ratio('lock', 'peak_bytes'):.3f}",
        ),
        (len(digests) == 1, f"distinct sets of trained weights: {len(digests)} (exactly 1)"),
        (
            first_step <= 1.1,
            f"time to the first step: {first_step:.2f} of plain (at most 1.1);"
            f" lock {ratio('lock', 'first_step_s'):.2f}",
        ),
    ]


def cost_of_a_rank() -> list[Verdict]:
    """Libraries import more as training starts, so a rank's imports are measured by training 1M."""
    one, eight = measure("safelaunch", "250M", 1), measure("safelaunch", "250M", 8)
    tiny_one, tiny_eight = measure("plain", "1M", 1), measure("plain", "1M", 8)
    imports_bytes = (tiny_eight.peak_bytes - tiny_one.peak_bytes) / 7
    extra_bytes = (eight.peak_bytes - one.peak_bytes) / 7 - imports_bytes
    share = extra_bytes / one.copy_bytes
    text = (
        f"each added rank: {format_size(imports_bytes)} of imports and {format_size(extra_bytes)},"
        f" {share:.1%} of a copy (at most 5%)"
    )
    return [(share <= 0.05, text)]


def large_model() -> list[Verdict]:
    limit_bytes = 16 * GIB
    measured = measure("safelaunch", "2.5B", 4, limit_bytes)
    text = (
        f"2.5B: {format_size(4 * measured.copy_bytes)} of copies took a step with a peak of"
        f" {format_size(measured.peak_bytes)}, inside a limit of {format_size(limit_bytes)}"
    )
    return [(measured.peak_bytes <= limit_bytes, text)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=PARTS, action="append")
    parser.add_argument("--repeats", type=int, default=1, help="of the comparison with the peers")
    arguments = parser.parse_args()
    if not harness.can_make_cgroups():
        parser.error("peaks are measured in a memory cgroup, and this user cannot make one")
    parts = arguments.only or PARTS
    # Fills the page cache and safelaunch's table of flags, so that no contender pays for them.
    with tempfile.TemporaryDirectory() as folder:
        harness.safelaunch(["--num_processes", 1, TRAIN, model_folder("1M"), "out"], folder).ok()
    print("way        model ranks  peak MiB first step s after imports s")
    verdicts = [
        *(against_peers(arguments.repeats) if "peak" in parts else []),
        *(cost_of_a_rank() if "ranks" in parts else []),
        *(large_model() if "large" in parts else []),
    ]
    return conclude(verdicts)


if __name__ == "__main__":
    sys.exit(main())
