"""`safelaunch doctor --self-test`: a verdict on each case, as it ends."""

import json
import os
import sys
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import asdict

from safelaunch.cli.console import show
from safelaunch.doctor.self_test import policy
from safelaunch.doctor.self_test.cases import run_cases
from safelaunch.doctor.self_test.policy import Case, Job, Outcome, Verdict
from safelaunch.doctor.self_test.setup import Setup, read_setup
from safelaunch.doctor.self_test.workspace import open_workspace
from safelaunch.wording import plural, printable

_MARKS = {
    Outcome.PASSED: "ok",
    Outcome.FAILED: "!!",
    Outcome.INCONCLUSIVE: "??",
    Outcome.SKIPPED: "--",
}


def _setup_lines(setup: Setup) -> Iterator[str]:
    gpus = ", ".join(f"{count} x {name}" for name, count in Counter(setup.gpus or ()).items())
    devices = "unknown, since torch failed" if setup.gpus is None else gpus or "the CPU"
    yield f"versions     {', '.join(map(' '.join, setup.versions.items()))}"
    yield f"system       {setup.system}"
    yield f"devices      {devices}; {plural(setup.ranks, 'rank')}"
    yield f"file system  {setup.file_system}"
    yield ""


def _verdict_lines(job: Job, case: Case, verdict: Verdict) -> Iterator[str]:
    outcome = verdict.outcome
    yield f"{_MARKS[outcome]}  {job.name:<9}{case.value:<13}{outcome.value}: {verdict.text}"
    yield from (f"      {line}" for line in verdict.output)


def show_self_test(*, as_json: bool) -> int:
    def tell(lines: Iterable[str]) -> None:
        if not as_json:
            show("\n".join(map(printable, lines)))
            sys.stdout.flush()

    began_s = time.monotonic()
    cases, outcomes = [], []
    with open_workspace(os.environ) as workspace:
        tell(["safelaunch self-test: this takes about two minutes"])
        setup = read_setup(workspace)
        tell(_setup_lines(setup))
        for job in policy.JOBS:
            for case, verdict in run_cases(workspace, job, setup):
                tell(_verdict_lines(job, case, verdict))
                cases.append({"job": job.name, "case": case, **asdict(verdict)})
                outcomes.append(verdict.outcome)
    wall_s = round(time.monotonic() - began_s)
    tell(["", f"{policy.summary(outcomes)}, in {wall_s} s"])
    if as_json:
        document = {"schema": 1, **asdict(setup), "cases": cases, "wall_s": wall_s}
        print(json.dumps(document, indent=2))
    return policy.exit_status(outcomes)
