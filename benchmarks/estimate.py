"""How close `safelaunch plan` comes to real runs and to public reports, and how fast it is.

python -m benchmarks.estimate              compare with the recorded runs
python -m benchmarks.estimate --measure    run the grid again first (20 minutes, 8 GiB,
                                           and the right to make a memory cgroup)
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from benchmarks import estimate_grid as grid
from benchmarks.estimate_reports import GB, read_reports
from benchmarks.verdicts import conclude
from safelaunch.sizes import MIB
from tests.jobs.plan_models import LLAMA_2_7B, LLAMA_3_405B, write_llama

MEDIAN_GRID_ERROR, WORST_GRID_ERROR, MEDIAN_REPORT_ERROR = 0.10, 0.25, 0.15
TIMED_MODELS = (("7B, 1 shard", LLAMA_2_7B, 1, 0.5), ("405B, 200 shards", LLAMA_3_405B, 200, 1.0))


def measure_grid(work: Path) -> None:
    peaks = {}
    for point in grid.GRID:
        print(f"running {point.name}", file=sys.stderr)
        peaks[point.name] = grid.measure(point, work)
    grid.RECORDED.write_text(json.dumps(peaks, indent=1) + "\n")


def compare_with_grid(work: Path) -> bool:
    recorded = json.loads(grid.RECORDED.read_text())
    errors = {}
    print(f"{'run (* held out)':<56}{'MiB':>6}{'ours':>7}{'error':>7}{'low':>7}{'high':>7}")
    for point in grid.GRID:
        actual, peak = max(recorded[point.name].values()), grid.estimate(point, work).peak
        errors[point] = peak.likely / actual - 1
        print(
            f"{point.name + ' *' * point.held_out:<56}{actual / MIB:>6.0f}{peak.likely / MIB:>7.0f}"
            f"{errors[point]:>+7.0%}{peak.low / MIB:>7.0f}{peak.high / MIB:>7.0f}"
        )
    met = True
    for label, held_out in (("modelled on", {False}), ("held out", {True}), ("all", {False, True})):
        sizes = [abs(error) for point, error in errors.items() if point.held_out in held_out]
        print(f"{label}: {len(sizes)} runs, median {median(sizes):.1%}, worst {max(sizes):.1%}")
        met &= median(sizes) <= MEDIAN_GRID_ERROR and max(sizes) <= WORST_GRID_ERROR
    return met


def compare_with_reports() -> bool:
    reports = read_reports()
    measured = [report for report in reports if report.used_gb]
    print(
        f"\n{'report (? vague)':<24}{'GB':>6}{'ours':>7}{'error':>7}{'DeepSpeed':>11}{'error':>7}"
    )
    for r in measured:
        print(
            f"{r.id + ' ?' * r.vague:<24}{r.used_gb:>6.0f}{r.estimate_gb:>7.0f}"
            f"{r.estimate_gb / r.used_gb - 1:>+7.0%}{r.deepspeed_gb:>11.0f}"
            f"{r.deepspeed_gb / r.used_gb - 1:>+7.0%}"
        )
    met = True
    deepspeed_jobs = [r for r in measured if r.engine.startswith("zero")]
    for label, chosen, is_target in (
        ("all with a figure", measured, True),
        ("not vague", [r for r in measured if not r.vague], True),
        ("DeepSpeed jobs", deepspeed_jobs, False),
        ("DeepSpeed jobs, not vague", [r for r in deepspeed_jobs if not r.vague], False),
    ):
        ours = median(abs(r.estimate_gb / r.used_gb - 1) for r in chosen)
        theirs = median(abs(r.deepspeed_gb / r.used_gb - 1) for r in chosen)
        print(f"{label}: {len(chosen)} reports, median {ours:.1%}; DeepSpeed's {theirs:.1%}")
        met &= not is_target or (ours <= MEDIAN_REPORT_ERROR and ours < theirs)

    print(f"\n{'killed run':<24}{'RAM':>6}{'ours':>7}")
    for r in (report for report in reports if report.outcome == "killed"):
        outcome = "foreseen" if r.estimate_gb > r.ram_gb else "missed"
        print(f"{r.id:<24}{r.ram_gb:>6.0f}{r.estimate_gb:>7.0f}  {outcome}")
    fitted = [report for report in reports if report.outcome == "fit"]
    refused = [report.id for report in fitted if report.is_refused]
    print(f"of {len(fitted)} runs that fitted, refused: {', '.join(refused) or 'none'}")
    too_high = [r.id for r in measured if r.estimate.low / GB > r.used_gb]
    print(f"low bound above the reported figure: {', '.join(too_high) or 'none'}")
    warned = [r.id for r in fitted if r.ram_gb and r.estimate_gb > r.ram_gb]
    print(f"wrongly expected to exceed their RAM: {', '.join(warned) or 'none'}\n")
    return met and not refused


def time_plan(work: Path) -> bool:
    met = True
    # An installed package has its bytecode, whatever this shell says.
    bytecode = {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(work / "bytecode")}
    for label, size, shards, limit_s in TIMED_MODELS:
        model = write_llama(work / f"timed-{shards}", size, shards=shards)
        command = [sys.executable, "-m", "safelaunch", "plan", "--assume-memory", "64T"]
        command += ["--multi_gpu", "--num_processes", "8", str(grid.SCRIPT)]
        command += ["--model_name_or_path", str(model)]
        seconds = []
        for _ in range(6):  # the first warms the caches
            start = time.perf_counter()
            subprocess.run(
                command, check=True, stdout=subprocess.DEVNULL, cwd=work, env=os.environ | bytecode
            )
            seconds.append(time.perf_counter() - start)
        print(f"plan for {label}: {median(seconds[1:]):.2f} s, at load {os.getloadavg()[0]:.1f}")
        met &= median(seconds[1:]) <= limit_s
    return met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--measure", action="store_true")
    if parser.parse_args().measure:
        with tempfile.TemporaryDirectory() as work:
            measure_grid(Path(work))
    with tempfile.TemporaryDirectory() as work:
        verdicts = [
            (compare_with_grid(Path(work)), "the error on real runs"),
            (compare_with_reports(), "the error on public reports"),
            (time_plan(Path(work)), "the time that plan takes"),
        ]
    return conclude(verdicts)


if __name__ == "__main__":
    sys.exit(main())
