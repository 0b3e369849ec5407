import json
import shlex
from dataclasses import replace
from itertools import accumulate

import pytest

from safelaunch.errors import UsageError
from safelaunch.host.policy import Budget
from safelaunch.job.command import Command
from safelaunch.job.read import read_job
from safelaunch.memory.policy.swap import (
    PagingSample,
    Spike,
    SwapSituation,
    SwapSupply,
    hint_lines,
    lives_in_swap,
    spike_of_kill,
)
from safelaunch.memory.swap_file import check_place
from safelaunch.plan.policy.plan import foreseen_spike, make_plan, pinned_bytes
from safelaunch.protocol import Phase
from safelaunch.remedies.row import SwapUsage, Usage
from safelaunch.remedies.tuning import SWAP_REMEDIES
from safelaunch.sizes import GIB, MIB
from tests.jobs import plan_models as models

SAVE_SPIKE = Spike(Phase.SAVE, 16 * GIB, limit_bytes=64 * GIB)
PLENTY = SwapSupply(32 * GIB, 32 * GIB)
SCRIPT = """
arguments = TrainingArguments("out", bf16=True, deepspeed="ds.json")
Trainer(AutoModel.from_pretrained("llama"), arguments).train()
"""


@pytest.fixture
def offloading_job(tmp_path):
    models.write_llama(tmp_path / "llama", models.LLAMA_2_7B)
    config = {"zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}}}
    (tmp_path / "ds.json").write_text(json.dumps(config))
    (tmp_path / "train.py").write_text(SCRIPT)
    command = Command("none", (), {}, "python", ("train.py",))
    job = read_job(command, environ={}, cwd=tmp_path, parameters=None)
    return replace(job, local_ranks=8)


def test_offload_pins_what_was_measured_unless_told_not_to(offloading_job):
    job = offloading_job
    assert 10 <= pinned_bytes(job, {}) / job.model.parameters <= 16
    assert pinned_bytes(job, {"unpinned": 1}) == 0


def test_swap_is_sized_for_the_largest_spike_and_never_for_training(offloading_job):
    def spike_with(budget_bytes):
        budget = Budget(int(budget_bytes), "the test's")
        plan = make_plan(offloading_job, budget, disabled=("light_engine", "unpinned"))
        return plan.adjusted, foreseen_spike(plan)

    roomy, nothing = spike_with(2000 * GIB)
    assert nothing is None
    training_bytes = roomy.counted[Phase.TRAIN].likely

    forecast, spike = spike_with(training_bytes + GIB)
    excess_bytes = forecast.peak.likely - training_bytes - GIB
    assert spike.phase != Phase.TRAIN
    assert excess_bytes < spike.swap_bytes < 1.25 * excess_bytes + GIB

    for budget_bytes, words in {
        training_bytes - 10 * GIB: "steady training would live in it",
        pinned_bytes(offloading_job, {}): "is pinned, and cannot be swapped out",
    }.items():
        spike = spike_with(budget_bytes)[1]
        assert spike.swap_bytes == 0
        assert words in hint_lines(spike, SwapSituation(PLENTY))[0]


def test_the_commands_keep_an_odd_path_whole():
    path = "/mnt/a b; $(c)/swapfile-1"
    first, commands = hint_lines(SAVE_SPIKE, SwapSituation(SwapSupply(), new_file=path))
    assert first == "about 20 GiB of swap would carry the job over its save phase"
    steps = [shlex.split(step) for step in commands.removeprefix("add it with: ").split(" && ")]
    assert steps[0] == ["sudo", "fallocate", "-l", "20G", path]
    assert [(step[1], step[-1]) for step in steps[1:]] == [
        (name, path) for name in ("chmod", "mkswap", "swapon")
    ]


@pytest.mark.parametrize(
    "situation, words",
    [
        (SwapSituation(PLENTY), "that much is to be had"),
        (SwapSituation(SwapSupply()), "no local disk here has room"),
        (SwapSituation(PLENTY, setting=GIB), "allow it with --swap 20G"),
        (SwapSituation(PLENTY, swaps_at_its_limit=False), "sysctl vm.swappiness=10"),
        (
            SwapSituation(replace(PLENTY, allowed_bytes=0, limit_file="/pod/memory.swap.max")),
            "echo max | sudo tee /pod/memory.swap.max",
        ),
    ],
)
def test_a_hint_names_what_stands_in_the_way(situation, words):
    assert words in hint_lines(SAVE_SPIKE, situation)[-1]


def test_after_a_kill_the_estimate_stands_only_while_it_exceeds_what_failed():
    def spike_after(allowed_gib):
        return spike_of_kill(Phase.SAVE, 0, SwapUsage(allowed_gib * GIB, 0, 64 * GIB), SAVE_SPIKE)

    assert spike_after(0) == SAVE_SPIKE
    assert spike_after(20).is_guess and spike_after(20).swap_bytes > 20 * GIB


@pytest.mark.parametrize(
    "allowed_gib, reachable_gib, shortfall_gib, next_gib",
    [
        (0, 100, 0, 8),
        (16, 100, 0, 32),
        (0, 100, 16, 20),
        (0, 3, 0, 3),
        (3, 3, 1, None),
        (0, 0, 1, None),
    ],
)
def test_the_remedy_doubles_up_to_what_there_is(
    allowed_gib, reachable_gib, shortfall_gib, next_gib
):
    swap = SwapUsage(allowed_gib * GIB, reachable_gib * GIB, limit_bytes=8 * GIB)
    value = SWAP_REMEDIES[0].next_value(Usage(shortfall_bytes=shortfall_gib * GIB, swap=swap))
    assert value == (next_gib and next_gib * GIB)


@pytest.mark.parametrize(
    "swapped_mib, pages_by_second, is_living_there",
    [
        (500, [5000] * 22, True),
        (500, [5000] * 10, False),  # too brief to tell
        (500, [0] * 19 + [10**6] * 3, False),  # a spike
        (500, [0] * 22, False),  # cold pages
        (1, [5000] * 22, False),  # reading a mapped data set
    ],
)
def test_only_steady_paging_counts(swapped_mib, pages_by_second, is_living_there):
    totals = enumerate(accumulate(pages_by_second))
    samples = [PagingSample(second, swapped_mib * MIB, total) for second, total in totals]
    assert lives_in_swap(samples) == is_living_there


def test_only_root_may_ask_for_a_swap_file(tmp_path, monkeypatch):
    monkeypatch.setattr("os.geteuid", lambda: 1000)
    with pytest.raises(UsageError, match="only root may add swap"):
        check_place(tmp_path / "swap", GIB)
