"""An evaluation that gathers 1.2 GiB of logits on each rank, beside plain `accelerate launch`.

Plain runs with no limit. safelaunch runs with default settings, under a limit of 0.6 of plain's
peak. Needs the right to make memory cgroups, 7 GiB of RAM and 3 GiB of disk. Exits 1 on a miss.
"""

import argparse
import json
import statistics
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from benchmarks.verdicts import Verdict, conclude
from safelaunch.sizes import MIB
from tests import harness

CASES = {  # the ranks, and the training arguments
    "one-rank": (1, {}),
    "two-ranks": (2, {}),
    "unjoined": (1, {"eval_do_concat_batches": False}),
}
JOB = [harness.JOBS / "evaluation_job.py", "--rows", 301, "--width", 256]
LIMIT_SHARE = 0.6


@dataclass(frozen=True)
class Measurement:
    peak_bytes: int  # unreclaimable, of the whole tree, launcher and supervisor included
    evaluation_s: float  # the Trainer's `eval_runtime`, which includes `compute_metrics`
    result: str


def measure(case: str, limit_bytes: int | None) -> Measurement:
    ranks, arguments = CASES[case]
    flags = harness.ddp_flags(ranks) if ranks > 1 else ["--num_processes", 1]
    # Plain holds unjoined batches once and unpadded, so it takes more of them to come to as much.
    rows = ["--rows", 701] * (case == "unjoined")
    job = [*flags, *JOB, *rows, "--arguments", json.dumps(arguments)]
    with tempfile.TemporaryDirectory() as folder:
        if limit_bytes:
            run = harness.safelaunch(job, folder, limit_bytes=limit_bytes).ok()
            assert "attempt 2" not in run.said, run.said
        else:
            run = harness.plain(job, folder).ok()
        seconds, result = (Path(folder, x).read_text() for x in ("evaluation_s", "result.json"))
    way = "safelaunch" if limit_bytes else "plain"
    print(f"{case:<10} {way:<10} {run.peak_bytes / MIB:>8,.0f} {float(seconds):>12.1f}", flush=True)
    return Measurement(run.peak_bytes, float(seconds), result)


def verdicts_of(case: str, repeats: int) -> list[Verdict]:
    pairs = []
    for _ in range(repeats):
        plain = measure(case, None)
        pairs.append((measure(case, int(plain.peak_bytes * LIMIT_SHARE)), plain))
    peak = statistics.median(ours.peak_bytes / plain.peak_bytes for ours, plain in pairs)
    time = statistics.median(ours.evaluation_s / plain.evaluation_s for ours, plain in pairs)
    results = {each.result for pair in pairs for each in pair}
    return [
        (peak <= 0.4, f"{case}: peak {peak:.2f} of plain (at most 0.4)"),
        (time <= 1.3, f"{case}: evaluation time {time:.2f} of plain (at most 1.3)"),
        (len(results) == 1, f"{case}: distinct metrics and weights: {len(results)} (exactly 1)"),
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=CASES, action="append")
    parser.add_argument("--repeats", type=int, default=1)
    arguments = parser.parse_args()
    if not harness.can_make_cgroups():
        parser.error("peaks are measured in a memory cgroup, and this user cannot make one")
    print("case       way        peak MiB evaluation s")
    cases = arguments.only or CASES
    return conclude([each for case in cases for each in verdicts_of(case, arguments.repeats)])


if __name__ == "__main__":
    sys.exit(main())
