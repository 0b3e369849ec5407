"""Hand-written loops, resumed through their own flag."""

import json

import pytest

from tests import harness
from tests.e2e.support import DIRECT, made, result_in, span, steps_in, undisturbed, with_faults

LOOP = harness.JOBS / "loop_job.py"


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    return undisturbed(tmp_path_factory.mktemp("reference"), [LOOP])


def test_two_ranks_killed_in_the_load_between_steps_and_in_a_save(tmp_path):
    expected = undisturbed(tmp_path / "reference", [LOOP], ranks=2)
    assert expected["ranks"] == 2
    folder = tmp_path / "ours"
    run = with_faults(folder, [LOOP], "load@1 step-10 save-12", ranks=2)
    assert result_in(folder) == expected
    assert steps_in(folder) == f"{span(1, 9)} {span(9, 12)} {span(9, 12)}"
    assert "out/step_12 was still being saved: moved to out.set-aside/step_12" in run.said

    (folder / "out/step_12/random_states_1.pkl").unlink()
    listing = json.loads(harness.safelaunch(["checkpoints", "--json", "out"], folder).ok().stdout)
    assert [(row["step"], row["reason"]) for row in listing["checkpoints"]] == [
        (4, None),
        (8, None),
        (12, "random_states_1.pkl is missing"),
    ]


def test_save_state_deletes_the_only_checkpoint_before_it_saves(tmp_path, expected):
    job = [LOOP, "--shape", "rotating"]
    plain = made(tmp_path / "plain")
    assert harness.run(["python", *job], plain, env={"FAULTS": "save-8"}).status == -9
    listing = harness.safelaunch(["checkpoints", "out"], plain).ok().stdout
    assert listing.count("\n") == listing.count("not good") == 1

    folder = tmp_path / "ours"
    run = with_faults(folder, job, "save-8 save-12")
    assert "out/checkpoints/checkpoint_0 had been deleted or overwritten: put back" in run.said
    assert steps_in(folder) == f"{span(1, 8)} {span(5, 12)} {span(9, 12)}"
    assert result_in(folder) == expected
    assert [path.name for path in (folder / "out/checkpoints.set-aside").iterdir()] == [
        "checkpoint_2"
    ]


def test_a_save_cut_short_over_the_last_one_leaves_whole_files_that_do_not_match(
    tmp_path, expected
):
    job = [LOOP, "--shape", "one-folder"]
    plain = made(tmp_path / "plain")
    assert harness.run(["python", *job], plain, env={"FAULTS": "whole-optimizer-8"}).status == -9
    assert undisturbed(plain, [*job, "--resume_from_checkpoint", "out/last"]) != expected

    # The second kill falls between save_state and the script's own note of its position.
    with_faults(tmp_path / "ours", job, "whole-optimizer-8 after-save-12")
    assert steps_in(tmp_path / "ours") == f"{span(1, 8)} {span(5, 12)} {span(9, 12)}"
    assert result_in(tmp_path / "ours") == expected


def test_a_no_trainer_style_loop_is_said_to_be_inexact(tmp_path):
    job = [LOOP, "--shape", "careless"]
    expected = undisturbed(tmp_path / "reference", job)
    run = with_faults(tmp_path / "ours", job, "step-10")
    assert result_in(tmp_path / "ours") != expected
    assert "from out/step_8: may not be exact: the script's own resume code" in run.said


def test_a_script_that_loads_another_checkpoint_than_ours_is_stopped(tmp_path):
    other = made(tmp_path / "other")
    undisturbed(other, [LOOP])
    env = {"FAULTS": "step-10", "LOAD_INSTEAD": other / "out/step_4"}
    run = harness.safelaunch([*DIRECT, LOOP], tmp_path, env=env)
    assert run.status == 2
    assert "where this run's last good one is out/step_8" in run.said
    assert not (tmp_path / "result.json").exists()


def test_a_loop_that_saves_from_its_main_process_alone(tmp_path):
    run = with_faults(tmp_path, [LOOP, "--shape", "main-only"], "step-10", ranks=2)
    assert steps_in(tmp_path) == f"{span(1, 9)} {span(9, 12)}"
    assert "only some ranks called save_state" in run.said
    assert not (tmp_path / "out.set-aside").exists()


BARE_LOOP = """
import os, signal, sys, torch
weight = torch.nn.Parameter(torch.zeros(1))
optimizer = torch.optim.SGD([weight], lr=1)
first = torch.load(sys.argv[2])["step"] if sys.argv[1:2] == ["--from"] else 0
os.makedirs("saves", exist_ok=True)
for step in range(first + 1, 5):
    optimizer.step()
    print(step, flush=True)
    torch.save({"step": step}, f"saves/state_{step}.pt")
    if step == 3 and not os.path.exists("fired"):
        open("fired", "w")
        os.truncate("saves/state_3.pt", 100)
        os.kill(os.getpid(), signal.SIGKILL)
"""


def test_a_loop_that_we_cannot_resume_is_told_so_and_is_not_restarted(tmp_path):
    (tmp_path / "bare.py").write_text(BARE_LOOP)
    run = harness.safelaunch([*DIRECT, "bare.py"], tmp_path)
    assert (run.status, run.stdout.split()) == (137, ["1", "2", "3"])
    assert run.said.index("a retry could not resume") < run.said.index("got a SIGKILL")
    assert "not retrying" in run.said


def test_saves_that_we_cannot_see_go_by_the_checkpoint_dir_and_a_named_flag(tmp_path):
    (tmp_path / "bare.py").write_text(BARE_LOOP)
    (tmp_path / "safelaunch.yaml").write_text("resume_flag: --from\ncheckpoint_dir: saves\n")
    run = harness.safelaunch([*DIRECT, "bare.py"], tmp_path).ok()
    assert run.stdout.split() == ["1", "2", "3", "3", "4"]
    assert (tmp_path / "saves.set-aside/state_3.pt").stat().st_size == 100


def test_ranks_that_each_run_under_a_safelaunch_of_their_own_are_left_alone(tmp_path):
    """As under `srun` with one task a rank: neither supervisor sees every rank's save."""
    env = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": harness.free_port()}
    env |= {"FAULTS": "step-10"}
    jobs = [
        harness.start_safelaunch([*DIRECT, LOOP], tmp_path, env=env | {"RANK": n, "LOCAL_RANK": n})
        for n in (0, 1)
    ]
    first, second = (job.finish() for job in jobs)
    assert (first.status, second.status) == (137, 1)
    assert "some of the job's ranks do not run under this safelaunch" in first.said
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["step_4", "step_8"]


def test_on_the_old_stack(tmp_path, old_python):
    expected = undisturbed(tmp_path / "reference", [LOOP], python=old_python)
    with_faults(tmp_path / "ours", [LOOP], "step-10 save-12", python=old_python)
    assert steps_in(tmp_path / "ours") == f"{span(1, 9)} {span(9, 12)} {span(9, 12)}"
    assert result_in(tmp_path / "ours") == expected
