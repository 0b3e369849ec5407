"""Loops with no checkpoint code end as if undisturbed, with no step done twice."""

import os
import zipfile

import pytest

from safelaunch.sizes import MIB
from tests import harness
from tests.e2e import nodes
from tests.e2e.engine_support import EXACT_MALLOC
from tests.e2e.loops import support
from tests.e2e.loops.support import check_is_exact, command, launch, left_in, undisturbed
from tests.e2e.support import endings_in

SHAPES = [
    "nested",
    "while_next",
    "epoch_function",
    "imported",
    "accumulation",
    "two_models",
    "no_loader",
    "two_trainings",
    "folds",
    "compiled",
    "lightning_fit",
]
LIMITS_MIB = {"compiled": 1500, "epoch_function": 1400, "lightning_fit": 1500}
PYTHON = os.environ.get("SAFELAUNCH_TEST_LOOPS_PYTHON")  # another than the one that runs the tests


def options_for(shape, **env):
    return {"python": PYTHON, "env": env | ({"DEVICES": 2} if shape == "lightning_fit" else {})}


@pytest.mark.parametrize("shape", SHAPES)
def test_sigterm_in_mid_epoch_and_at_an_epochs_last_step(tmp_path, shape):
    runs = check_is_exact(tmp_path, command(shape), **options_for(shape))
    if shape == "two_trainings":
        assert "training 1 had ended at step 6 and is restored: exact" in runs[1].said


@pytest.mark.parametrize("shape", SHAPES)
def test_a_leak_far_past_the_limit(tmp_path, cgroups, shape):
    typed, limit_mib = command(shape), LIMITS_MIB.get(shape, 1100)
    expected = undisturbed(tmp_path / "reference", typed, **options_for(shape, EPOCHS=12))
    leak_mib = limit_mib // 100  # in 72 steps of two ranks, 1.4 times the limit
    options = options_for(shape, EPOCHS=12, LEAK_MIB=leak_mib)
    run = launch(tmp_path / "ours", typed, limit_bytes=limit_mib * MIB, **options).ok()
    assert left_in(tmp_path / "ours") == expected
    *stops, _ = endings_in(tmp_path / "ours")
    assert (set(stops), run.oom_kills) == ({"rescued"}, 0)
    assert "`leaked` changed and was not restored, since its growth used up the memory" in run.said


@pytest.mark.parametrize("engine", ["deepspeed-2", "deepspeed-3", "fsdp"])
def test_under_a_sharding_engine(tmp_path, engine):
    check_is_exact(tmp_path, command("sharded", 2, engine), (4,), env={"WANTS": engine})


def test_three_ddp_ranks_sum_in_the_same_order(tmp_path):
    check_is_exact(tmp_path, command("no_loader", 3), (4,))


def test_on_the_old_stack(tmp_path, old_python):
    check_is_exact(tmp_path, command("accumulation"), python=old_python)


@pytest.mark.parametrize("disks", ["shared", "own"])
def test_on_two_nodes(tmp_path, disks):
    expected = undisturbed(tmp_path / "reference", command("imported"))
    folders = [tmp_path / "first", tmp_path / ("first" if disks == "shared" else "second")]
    job, env = [support.LOOPS / "imported.py"], {"STOPS": 4}
    stopped = nodes.finish(nodes.start_nodes(folders, job, env=env))
    assert [run.status for run in stopped] == [143, 143], stopped[0].stderr
    first, _ = (run.ok() for run in nodes.finish(nodes.start_nodes(folders, job, env=env)))
    assert "training resumes after step 4: exact" in first.said
    assert left_in(folders[0]) == expected


def test_what_all_ranks_have_alike_is_written_once_and_takes_no_copy(tmp_path, cgroups):
    env = {"WIDTH": 1_000_000, "EPOCHS": 1} | EXACT_MALLOC
    weights_bytes = 19 * 4 * env["WIDTH"]
    plain = harness.run(typed := command("imported"), tmp_path, env=env).ok()
    run = launch(tmp_path / "ours", typed, env=env | {"STOPS": 4})
    assert run.status == 143
    sizes_bytes = [
        sum(member.file_size for member in zipfile.ZipFile(path).infolist())
        for path in sorted(tmp_path.rglob("safelaunch_loop_*.zip"))
    ]
    assert 2 * weights_bytes < sizes_bytes[0] < 2.2 * weights_bytes  # with RMSprop's state
    assert sizes_bytes[1] < 0.2 * weights_bytes  # its own running statistics
    assert run.peak_bytes < plain.peak_bytes + weights_bytes
