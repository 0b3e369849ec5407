"""Evaluations under a real limit: they fit, or a checkpoint is left and their setting is named."""

import json
import sys

import pytest

from safelaunch.sizes import MIB
from tests import harness
from tests.e2e import nodes
from tests.e2e.support import (
    DIRECT,
    endings_in,
    in_private_mounts,
    made,
    result_in,
    span,
    steps_in,
    undisturbed,
)

TO_A_FILE = "its predictions go to a temporary file in"
LIMITS_BYTES = {1: 1100 * MIB, 2: 1900 * MIB}  # by ranks; the logits are 404 MiB on each


def evaluation_job(*flags, **arguments):
    return [harness.JOBS / "evaluation_job.py", *flags, "--arguments", json.dumps(arguments)]


def launcher_flags(ranks):
    return harness.ddp_flags(ranks) if ranks > 1 else ["--num_processes", 1]


def safety_steps(folder):
    saves = harness.journal_records(folder, "saved")
    return [each["step"] for each in saves if each.get("is_safety") and each.get("sealed")]


def check_it_fits_only_with_us(tmp_path, job, ranks, more_bytes=0, **options):
    reference = undisturbed(tmp_path / "reference", job, ranks, **options)
    options["limit_bytes"] = LIMITS_BYTES[ranks] + more_bytes
    dead = harness.plain([*launcher_flags(ranks), *job], made(tmp_path / "dead"), **options)
    assert (dead.status, dead.oom_kills > 0) == (1, True)
    assert steps_in(tmp_path / "dead") == span(1, 2) and not list(tmp_path.glob("dead/out/check*"))

    folder = made(tmp_path / "ours")
    run = harness.safelaunch([*launcher_flags(ranks), *job], folder, **options).ok()
    assert (endings_in(folder), run.oom_kills) == (["success"], 0)
    assert run.said.count(TO_A_FILE) == 1
    assert result_in(folder) == reference


def test_logits_that_kill_a_plain_launch_fit_on_two_ranks(tmp_path, cgroups):
    check_it_fits_only_with_us(tmp_path, evaluation_job(), ranks=2)


@pytest.mark.parametrize(
    "job",
    [
        evaluation_job("--predict"),
        evaluation_job(eval_accumulation_steps=3, bf16_full_eval=True, bf16=True),
        evaluation_job("--rows", 251, eval_do_concat_batches=False),
    ],
    ids=["predict", "accumulation", "unjoined"],
)
def test_they_fit_on_one_rank(tmp_path, cgroups, job):
    check_it_fits_only_with_us(tmp_path, job, ranks=1)


@pytest.mark.parametrize("engine", ["deepspeed", "fsdp"])
def test_they_fit_when_the_model_is_sharded(tmp_path, cgroups, engine):
    job = evaluation_job("--engine", engine, "--rows", 151)
    check_it_fits_only_with_us(tmp_path, job, ranks=2, more_bytes=400 * MIB)


def test_they_fit_on_transformers_4(tmp_path, cgroups, old_python):
    check_it_fits_only_with_us(tmp_path, evaluation_job("--predict"), ranks=1, python=old_python)


def test_an_evaluation_that_fits_is_left_alone(tmp_path):
    run = harness.safelaunch([*DIRECT, *evaluation_job("--rows", 16)], tmp_path).ok()
    assert "evaluation" not in run.said
    assert safety_steps(tmp_path) == []


def test_with_no_disk_they_fit_in_one_copy(tmp_path, cgroups):
    job = evaluation_job()
    reference = undisturbed(tmp_path / "reference", job)
    folder = made(tmp_path / "ours")
    only_ram = f"mount -t tmpfs none {folder} && cd {folder}"
    launch = ["sh", "-c", '"$@" >&2 && cat result.json', "sh", "safelaunch", *DIRECT, *job]
    command = in_private_mounts(only_ram, *launch)
    env = {"SAFELAUNCH_SCRATCH_DIRS": folder}
    run = harness.Running(command, folder, env, LIMITS_BYTES[1]).finish().ok()
    assert "no disk has room for" in run.said and "attempt 2" not in run.said
    assert json.loads(run.stdout) == reference


@pytest.mark.parametrize(
    "arguments",
    [{"eval_steps": 4, "save_steps": 4}, {"eval_strategy": "epoch", "save_strategy": "epoch"}],
    ids=["steps", "epoch"],
)
def test_a_death_in_the_first_evaluation_costs_one_step(tmp_path, cgroups, arguments):
    job = evaluation_job("--rows", 61, max_steps=8, **arguments)
    step = arguments.get("eval_steps", 6)
    reference = undisturbed(tmp_path / "reference", job)
    folder, options = made(tmp_path / "ours"), {"limit_bytes": LIMITS_BYTES[1]}
    run = harness.safelaunch([*DIRECT, *job], folder, env={"HOG_AT": step}, **options).ok()
    assert endings_in(folder) == ["out_of_memory", "success"]
    assert f"attempt 2 resumes from the safety checkpoint of step {step - 1}" in run.said
    assert ": exact" in run.said
    assert steps_in(folder) == f"{span(1, step)} {span(step, 8)}"
    assert result_in(folder) == reference


def test_beams_that_never_fit_leave_a_checkpoint(tmp_path, cgroups):
    steps = {"max_steps": 8, "eval_steps": 4, "save_steps": 4, "per_device_eval_batch_size": 16}
    job = evaluation_job("--beams", 256, "--rows", 16, "--tokens", 8, **steps)
    run = harness.safelaunch([*DIRECT, *job], tmp_path, limit_bytes=LIMITS_BYTES[1])
    endings = endings_in(tmp_path)
    assert run.status == 137 and set(endings) == {"out_of_memory"}
    assert steps_in(tmp_path) == span(1, 3) + " 4" * len(endings)
    assert list(tmp_path.rglob("safety-*/checkpoint-3/optimizer.pt"))
    assert "lower generation_num_beams from 256" in run.said and "logits" not in run.said


def test_a_retry_saves_before_the_evaluation_that_was_fatal(tmp_path, cgroups):
    job = evaluation_job("--rows", 4, max_steps=8, eval_steps=3, save_steps=2)
    options = {"env": {"HOG_AT": 6}, "limit_bytes": 2 * LIMITS_BYTES[1]}
    run = harness.safelaunch([*DIRECT, *job], tmp_path, **options).ok()
    assert "attempt 2 resumes from out/checkpoint-4" in run.said
    assert safety_steps(tmp_path) == [5]


def test_two_nodes_save_before_it_together(tmp_path, cgroups):
    job, ports = evaluation_job(max_steps=4, eval_steps=4, save_steps=4), nodes.free_ports()
    limits_bytes = (None, LIMITS_BYTES[1])  # only the second is short of RAM
    started = [
        nodes.start_node(node, 2, tmp_path, job, ports, limit_bytes=limit_bytes)
        for node, limit_bytes in enumerate(limits_bytes)
    ]
    first, second = (each.ok() for each in nodes.finish(started))
    assert (TO_A_FILE in first.said, TO_A_FILE in second.said) == (False, True)
    assert set(safety_steps(tmp_path)) == {3}


ON_A_SMALL_DISK = """
import contextlib, os, numpy
from safelaunch.agent.evaluation.rows import Rows

def joined(widths):
    rows = Rows("disk", numpy.dtype("int32"), -100)
    for width in widths:
        rows.append(numpy.full((1, width, 2**18), width, "int32"))
    array = rows.joined()
    for row, width in zip(array, widths, strict=True):
        assert (row[:width] == width).all() and (row[width:] == -100).all()
    print(rows.is_in_file)
    return array

joined([8] * 10)
joined([1] * 10 + [8])  # it is the padding that does not fit
array = joined([1, 4, 2])
with contextlib.suppress(OSError), open("disk/ballast", "wb", 0) as file:
    while True:
        file.write(bytes(4096))
array[...] = 7
print(array.min(), os.statvfs("disk").f_bavail)
"""


def test_a_disk_that_fills_ends_nothing(tmp_path, cgroups):
    mount = "mkdir disk && mount -t tmpfs -o size=64m none disk"
    run = harness.run(in_private_mounts(mount, sys.executable, "-c", ON_A_SMALL_DISK), tmp_path)
    assert run.ok().stdout.split() == ["False", "False", "True", "7", "0"]
