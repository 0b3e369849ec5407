"""What we add to a hand-written loop's step, and to its start when it resumes at step 100,000."""

import json
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks.verdicts import conclude
from tests import harness
from tests.e2e.support import DIRECT

PAIRS = 3
MOST_PER_STEP_US = 100
MOST_RESUME_S = 2
LATE_STEP = 100_000
# A model of one weight, so that what we add to a step stands out from the noise of computing.
LOOP = """
import os, signal, statistics, sys, time
import accelerate, torch
accelerator = accelerate.Accelerator(cpu=True)
model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0)
loader = torch.utils.data.DataLoader(range(int(sys.argv[1]) * 8), batch_size=8, shuffle=True)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
stop_at, times_s = int(sys.argv[2]), []
def train():
    for epoch in range(1):
        for step, batch in enumerate(loader, 1):
            accelerator.backward(model.weight.sum())
            optimizer.step()
            optimizer.zero_grad()
            if not stop_at:
                times_s.append(time.perf_counter())
            elif step == stop_at:
                os.kill(os.getppid(), signal.SIGTERM)
            elif step == 1 or step > stop_at:
                if not os.path.exists("stopped"):
                    continue
                sys.exit()
train()
gaps_s = [b - a for a, b in zip(times_s, times_s[1:])]
print(statistics.quantiles(gaps_s, n=10)[0])
"""
ANOTHER = "if not times_s:\n    train()\n"  # never reached, but it has us watch for the loop's end


def run(folder, is_ours, *arguments):
    command = ["safelaunch", *DIRECT] if is_ours else ["python"]
    return harness.run([*command, "train.py", *arguments], folder)


def step_us(text):
    """Plain, and ours."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "train.py").write_text(text)
        pairs = [
            [json.loads(run(folder, is_ours, 4000, 0).ok().stdout) for is_ours in (False, True)]
            for _ in range(PAIRS)
        ]
    return [min(times_s) * 1e6 for times_s in zip(*pairs, strict=True)]


def start_s():
    """Of a launch that takes one step: the first, and the one after a resume."""
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as fresh:
        for each in (folder, fresh):
            Path(each, "train.py").write_text(LOOP)
        arguments = 2 * LATE_STEP, LATE_STEP
        assert "after all ranks saved step 100" in run(folder, True, *arguments).said
        for each in (folder, fresh):
            Path(each, "stopped").touch()
        starts_s = [run(fresh, True, *arguments).ok().wall_s for _ in range(PAIRS)]
        resumed = run(folder, True, *arguments).ok()
        assert ": exact" in resumed.said, resumed.said
    return statistics.median(starts_s), resumed.wall_s


def main():
    verdicts = []
    for name, text in (("a step", LOOP), ("a step with a training to follow", LOOP + ANOTHER)):
        plain_us, ours_us = step_us(text)
        figures = f"{plain_us:.0f} us plain, {ours_us - plain_us:+.0f} us"
        is_met = ours_us - plain_us <= MOST_PER_STEP_US
        verdicts.append((is_met, f"{name}: {figures}; target +{MOST_PER_STEP_US}"))
    fresh_s, resumed_s = start_s()
    figures = f"{fresh_s:.2f} s at step 1, {resumed_s - fresh_s:+.2f} s resumed"
    is_met = resumed_s - fresh_s <= MOST_RESUME_S
    return conclude([*verdicts, (is_met, f"a run of one step: {figures}; target +{MOST_RESUME_S}")])


if __name__ == "__main__":
    sys.exit(main())
