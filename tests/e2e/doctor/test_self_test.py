"""`safelaunch doctor --self-test` where it must not pass. tests/gpu has the run that does."""

import os
import re
import signal

import pytest

from safelaunch.doctor.self_test.policy import (
    JOBS,
    Case,
    Outcome,
    judge_fault,
    plan_leak,
    why_unfinished,
)
from safelaunch.doctor.self_test.trial import Trial
from safelaunch.doctor.self_test.workspace import open_workspace
from safelaunch.sizes import MIB
from tests import harness
from tests.e2e.support import made

HIDE_TRANSFORMERS = """
import os, sys
sys.modules["transformers"] = None
is_rank = sys.orig_argv[1:2] == ["train.py"]
"""
LOSE_THE_OPTIMIZERS_STATE_IN_A_RESUME = """
if is_rank and os.path.exists("steps-0"):
    from torch.optim.optimizer import register_optimizer_step_pre_hook
    register_optimizer_step_pre_hook(lambda optimizer, *_: optimizer.state.clear())
"""
VARY_FROM_RUN_TO_RUN = """
if is_rank:
    import torch
    from torch.optim.optimizer import register_optimizer_step_pre_hook
    def vary(optimizer, *_):
        optimizer.param_groups[0]["params"][0].data.add_(os.getpid() * 1e-6)
    register_optimizer_step_pre_hook(vary)
"""


def start(tmp_path, sabotage="", **options):
    (made(tmp_path / "site") / "sitecustomize.py").write_text(HIDE_TRANSFORMERS + sabotage)
    env = {"PYTHONPATH": "../site", "CUDA_VISIBLE_DEVICES": ""}
    command = ["doctor", "--self-test"]
    return harness.start_safelaunch(command, made(tmp_path / "project"), env=env, **options)


def finish(job, tmp_path):
    job.process.wait(harness.TIMEOUT_S)
    assert sorted(os.listdir(job.temp)) == ["stderr", "stdout"]
    run = job.finish()
    assert os.listdir(tmp_path / "project") == []
    return run, dict(re.findall(r"(?m)^\S\S  loop +(\w+) +(.*)", run.stdout))


def test_it_fails_when_a_resume_is_sabotaged_and_skips_what_is_missing(tmp_path):
    run, verdicts = finish(start(tmp_path, LOSE_THE_OPTIMIZERS_STATE_IN_A_RESUME), tmp_path)
    assert run.status == 1
    assert run.stdout.count("skipped: transformers is not installed") == 4
    assert verdicts.pop("undisturbed").startswith("passed")
    assert list(verdicts) == ["kill", "sigterm", "leak"]
    for text in verdicts.values():
        assert re.fullmatch(r"failed: .*, resumed after step \d+; the weights differ .*", text)
    assert "      safelaunch: rank 0 got a SIGKILL" in run.stdout
    assert "1 passed, 3 failed, 4 skipped" in run.stdout


def test_runs_that_differ_by_themselves_are_not_blamed_on_the_resume(tmp_path):
    run, verdicts = finish(start(tmp_path, VARY_FROM_RUN_TO_RUN), tmp_path)
    assert "two runs without safelaunch end with different weights" in verdicts["undisturbed"]
    assert "resumed after step" in verdicts["kill"]
    assert (run.status, "4 inconclusive, 4 skipped" in run.stdout) == (0, True)


def test_the_leak_is_left_out_where_ram_could_not_hold_it(tmp_path, cgroups):
    run, verdicts = finish(start(tmp_path, limit_bytes=800 * MIB), tmp_path)
    assert verdicts["leak"].startswith("skipped: it needs")
    assert (run.status, run.oom_kills) == (0, 0)


@pytest.mark.parametrize(
    ("number", "when"),
    [(signal.SIGINT, "loop-*/.safelaunch/../steps-0"), (signal.SIGTERM, "loop-*/steps-0")],
    ids=["ctrl-c-under-safelaunch", "sigterm-under-the-plain-launcher"],
)
def test_a_stop_in_training_leaves_nothing(number, when, tmp_path):
    hold = """
if is_rank and ("SAFELAUNCH_ATTEMPT" in os.environ) == {}:
    import time
    time.sleep = lambda _, sleep=time.sleep: sleep(600)
"""
    job = start(tmp_path, hold.format(number == signal.SIGINT))
    harness.wait_until(lambda: list(tmp_path.glob(f"project/*/{when}")), "the first step")
    job.process.send_signal(number)
    job.process.send_signal(number)
    run, _ = finish(job, tmp_path)
    assert run.status == 128 + number
    assert run.stderr == f"safelaunch: the self-test was stopped by {number.name}\n"


@pytest.mark.parametrize(
    ("job", "case"), [(JOBS[0], Case.KILL), (JOBS[1], Case.LEAK)], ids=["trainer", "loop"]
)
def test_several_ranks_as_on_several_gpus(job, case, tmp_path, monkeypatch):
    """From three on, the order of the gradients' sum shows in the weights."""
    monkeypatch.chdir(tmp_path)
    environ = os.environ | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    with open_workspace(environ) as workspace:
        trial = Trial(workspace, job, Case.UNDISTURBED, ranks=3)
        # The leak's limit comes from a supervised run, whose peak includes the launcher.
        reference = trial.supervised() if case is Case.LEAK else trial.plain()
        assert why_unfinished(reference) is None, reference.output
        leak = plan_leak(reference.peak_bytes)
        seen = Trial(workspace, job, case, ranks=3).supervised(leak if case is Case.LEAK else None)
    verdict = judge_fault(case, seen, leak, reference.weights)
    assert verdict.outcome is Outcome.PASSED, "\n".join([verdict.text, *verdict.output])
