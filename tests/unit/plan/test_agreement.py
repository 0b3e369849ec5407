"""The verdict, the rows, the warning and the memory to ask for agree, for any job and budget."""

import os
import random
import re

import pytest

from safelaunch.cli.plan import plan_document
from safelaunch.host.policy import Budget
from safelaunch.job.policy import Engine, Evaluation, Job, Loading, Lora, Model, Training
from safelaunch.plan.planner import Planner
from safelaunch.plan.policy.forecast import PHASES, Measured, forecast
from safelaunch.plan.policy.plan import make_plan
from safelaunch.plan.text import plan_lines
from safelaunch.sizes import MIB, format_size, parse_size

# 244 has a measured evaluation that needed less than the estimate with a mapped file.
SEEDS = [*range(int(os.environ.get("PLAN_SEEDS", 40))), 244]


def random_case(seed):
    chance = random.Random(seed)

    def one_of(*values):
        return chance.choice(values)

    stage, offload = one_of(1, 2, 3), one_of(None, "cpu")
    engine = one_of(
        Engine(),
        Engine("deepspeed", zero_stage=stage, optimizer_offload=offload, loads_sharded=stage == 3),
        Engine("fsdp", fsdp_version=one_of(1, 2), gathers_on_save=one_of(True, False)),
    )
    evaluation = Evaluation(one_of(1, 32), one_of(None, 50, 5000), None, one_of(True, False))
    training = Training(
        on_cpu=one_of(True, False),
        lora=one_of(None, Lora()),
        uses_trainer=True,
        saves=one_of(True, True, False),
        resumes=one_of(False, False, True),
        sequence_length=one_of(None, 64, 2048),
        length_is_known=one_of(True, True, False),
        loader_workers=one_of(0, 4),
        evaluation=one_of(None, evaluation),
    )
    is_unread = chance.random() < 0.15
    job = Job(
        "train.py",
        local_ranks=one_of(1, 2, 8),
        nodes=one_of(1, 1, 4),
        guesses=("the engine",) * is_unread,
        may_need_more=is_unread,
        model=Model(int(10 ** chance.uniform(7, 11)), "a test", stored_dtype="bfloat16"),
        loading=Loading(one_of("float32", "bfloat16"), one_of(True, True, False)),
        engine=engine,
        training=training,
        devices_here=8,
    )
    peak_bytes = forecast(job, {}).peak.likely
    measured = [
        Measured(phase, int(peak_bytes * chance.uniform(0.3, 1.2)), chance.random() < 0.15, {})
        for phase in PHASES * (chance.random() < 0.25)
        if chance.random() < 0.7
    ]
    budget_bytes = int(peak_bytes * 2 ** chance.uniform(-1.5, 1.5))
    return job, Budget(budget_bytes, "a test's"), measured


def as_the_user_sees_it(job, budget, measured):
    plan, said = make_plan(job, budget, measured), []
    Planner(job, budget, measured, share_weights="auto", force=True, say=said.append).check()
    return plan_document(plan), "\n".join(plan_lines(plan, unicode=False)), "\n".join(said)


@pytest.mark.parametrize("seed", SEEDS)
def test_one_estimate(seed):
    job, budget, measured = random_case(seed)
    document, text, said = as_the_user_sees_it(job, budget, measured)
    verdict, rows = document["adjusted"]["verdict"], document["adjusted"]["phases"]
    title, table = re.findall(r"(?m)^(A[sd].*)\n((?:  .*\n)+)", text)[-1]
    over = re.findall(r"(?m)^  (\w+) .* over\b", table)
    over_in_this_run = [name for name in over if rows[name]["counts_towards_peak"]]
    request_bytes = parse_size(re.search(r"--mem=(\w+)", text)[1])

    assert title.endswith(f": {verdict}") and request_bytes == document["request_bytes"]
    assert (verdict == "exceeds") == bool(over_in_this_run) == ("may run out" in said)
    assert bool(over) == bool(said)
    assert all(rows[name]["peak_bytes"] > budget.bytes for name in over)
    if over:
        assert format_size(rows[(over_in_this_run or over)[0]]["peak_bytes"]) in said
    if document["refused"]:
        assert verdict == "exceeds"
    if verdict == "fits":
        assert request_bytes <= budget.bytes and not over
        assert not job.may_need_more or measured
    elif verdict == "unknown":
        assert document["not_found"]
    else:
        assert request_bytes > budget.bytes

    granted, _, said = as_the_user_sees_it(job, Budget(request_bytes, "a test's"), measured)
    assert granted["adjusted"]["verdict"] in ("fits", "unknown") and not said
    assert granted["request_bytes"] <= request_bytes
    rows = granted["adjusted"]["phases"].items()
    likely = max(
        x["peak_bytes"] for name, x in rows if x["counts_towards_peak"] or name == "resume"
    )
    assert likely * 1.09 <= request_bytes <= likely * 1.25 * 1.07 + 50 * MIB


def test_the_seeds_reach_every_verdict():
    plans = [make_plan(*random_case(seed)) for seed in SEEDS]
    assert {plan.verdict for plan in plans} == {"fits", "tight", "unknown", "exceeds"}
    assert any(plan.maps_predictions for plan in plans) and any(plan.refuses for plan in plans)
