"""How close `safelaunch plan` comes to real runs and to public reports, and how fast it is.

python -m benchmarks.estimate              compare with the recorded runs
python -m benchmarks.estimate --measure    run the grid again first (40 minutes, 8 GiB, two
                                           small models from the Hub, and a memory cgroup)
python -m benchmarks.estimate --measure W  only the runs with W in their names
"""

import argparse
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

MEDIAN_GRID_ERROR, WORST_GRID_ERROR, MEDIAN_REPORT_ERROR = 0.05, 0.15, 0.15
MOST_ASKED_FOR = 1.4  # times the real peak
TIMED_MODELS = (("7B, 1 shard", LLAMA_2_7B, 1, 0.5), ("405B, 200 shards", LLAMA_3_405B, 200, 1.0))


def measure_grid(work: Path, part_of_name: str) -> None:
    runs = grid.read_runs()
    for point in grid.GRID:
        if part_of_name in point.name:
            print(f"running {point.name}", file=sys.stderr)
            runs[point.name] = grid.measure(point, work)
            grid.write_runs(runs)


def _summarise(label: str, estimates: list[grid.Estimate]) -> bool:
    errors, ratios = [abs(x.error) for x in estimates], [x.request_ratio for x in estimates]
    print(
        f"{label}: {len(errors)} runs, median {median(errors):.1%}, worst {max(errors):.1%};"
        f" --mem is {min(ratios):.2f} to {max(ratios):.2f} times the peak"
    )
    is_close = median(errors) <= MEDIAN_GRID_ERROR and max(errors) <= WORST_GRID_ERROR
    return is_close and min(ratios) >= 1 and max(ratios) <= MOST_ASKED_FOR


def compare_with_grid(work: Path) -> list[tuple[bool, str]]:
    runs = grid.read_runs()
    scores = {point: grid.score(point, runs[point.name], work) for point in grid.GRID}
    print(f"{'run (* held out)':<68}{'MiB':>6}{'before':>8}{'--mem':>6}{'running':>9}{'--mem':>6}")
    for point, x in scores.items():
        print(
            f"{point.name + ' *' * point.held_out:<68}{x.peak_bytes / MIB:>6.0f}"
            f"{x.before.error:>+8.1%}{x.before.request_ratio:>6.2f}"
            f"{x.running.error:>+9.1%}{x.running.request_ratio:>6.2f}"
        )
    held_out = [x for point, x in scores.items() if point.held_out]
    modelled_on = [x.running for point, x in scores.items() if not point.held_out]
    _summarise("modelled on, once running", modelled_on)
    running = _summarise("held out, once running", [x.running for x in held_out])
    stated = [x.before for x in held_out if x.is_length_stated]
    before = _summarise("held out, before the launch, the rows' length stated", stated)
    guessed = [x.before for x in held_out if not x.is_length_stated]
    _summarise("held out, before the launch, the rows' length a guess", guessed)
    warned = [point.name for point, x in scores.items() if x.warnings]
    print(f"warned at 80% of their limit: {', '.join(warned) or 'none'}")
    return [
        (running, "the estimate once a job is running"),
        (before, "the estimate before the launch"),
        (not warned, "no warning for a job that has room"),
    ]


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
    parser.add_argument("--measure", nargs="?", const="", metavar="WORD")
    if (part_of_name := parser.parse_args().measure) is not None:
        with tempfile.TemporaryDirectory() as work:
            measure_grid(Path(work), part_of_name)
    with tempfile.TemporaryDirectory() as work:
        verdicts = [
            *compare_with_grid(Path(work)),
            (compare_with_reports(), "the error on public reports"),
            (time_plan(Path(work)), "the time that plan takes"),
        ]
    return conclude(verdicts)


if __name__ == "__main__":
    sys.exit(main())
