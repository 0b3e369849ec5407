"""A stopped run's output folder, copied elsewhere with the script, is enough to continue it."""

import json
import os
import shutil
import subprocess

import pytest

from tests import harness
from tests.e2e.loops import support as loops
from tests.e2e.support import (
    contents,
    made,
    result_in,
    span,
    steps_in,
    strain_job,
    undisturbed,
    wait_until_said,
)
from tests.rigs.file_system import object_store

# No seed, no resume code, and files large enough to be hard-linked. SAVES_AT is its own save.
LOOP = """
import os
accelerator = parts.accelerator(project_dir=os.environ.get("OUT", "out") or None)
parts.log(sorted(os.listdir("out")) if os.path.isdir("out") else [], "listings")
model = parts.Net()
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
model, optimizer, loader = accelerator.prepare(model, optimizer, parts.loader())
step = 0
for epoch in range(parts.EPOCHS):
    for batch in loader:
        parts.begins(step := step + 1)
        accelerator.backward(parts.loss_of(model, batch))
        optimizer.step()
        optimizer.zero_grad()
parts.finish(model)
"""
TYPED, ENV, RESUME = ["python", "train.py"], {"WIDTH": 10_000}, ["--resume"]


def copied(source, target, *names):
    """With new times, and without hard links or hidden files."""
    hidden = shutil.ignore_patterns(".*")
    shutil.copytree(source / "out", target / "out", copy_function=shutil.copy, ignore=hidden)
    for name in names:
        shutil.copy(source / name, target)
    return target


def launch(folder, flags=(), **env):
    return loops.launch(folder, TYPED, flags, env=ENV | env)


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stopped")
    loops.script(folder, LOOP)
    run = launch(folder, STOPS=4)
    assert "continues from the rescue checkpoint of step 4, in .safelaunch/runs/" in run.said
    assert "it is linked as out/safelaunch-4: a copy of out continues with --resume" in run.said
    return folder


def test_a_loop_goes_on_in_a_copy_as_it_does_at_home(tmp_path, stopped):
    before = contents(stopped)
    home = shutil.copytree(stopped, tmp_path / "home")
    away = copied(stopped, tmp_path / "away", "train.py")
    (away / "out/safelaunch-4/notes.md").write_text("mine")
    assert "training resumes after step 4: exact" in launch(home, RESUME).ok().said
    run = launch(away, RESUME).ok()
    assert "training resumes after step 4: exact" in run.said
    assert "starting it again" not in run.said
    assert (steps_in(away), result_in(away)) == (span(5, 18), result_in(home))
    assert (home / "listings").read_text().splitlines()[-1] == "[]"
    assert [str(x.relative_to(away)) for x in contents(away / "out")] == [
        "out/safelaunch-4/notes.md"
    ]
    assert not list(tmp_path.rglob("safelaunch_loop_*"))
    assert contents(stopped) == before


def test_the_report_lists_it(stopped):
    report = json.loads(harness.safelaunch(["report", "--json"], stopped).ok().stdout)
    (ours,) = report["checkpoints"]
    assert (ours["kind"], ours["step"]) == ("rescue", 4)
    assert ours["link"] == str(stopped / "out/safelaunch-4")
    (linked,) = stopped.glob("out/safelaunch-4/*/safelaunch_loop_0.zip")
    assert linked.samefile(f"{ours['path']}/{linked.name}")
    assert "linked as out/safelaunch-4" in harness.safelaunch(["report"], stopped).ok().stdout
    harness.safelaunch(["report", "--html", "page.html"], stopped).ok()
    assert "linked as out/safelaunch-4" in (stopped / "page.html").read_text()


def flip_a_byte(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 30] ^= 1  # between two samples
    path.write_bytes(data)


DAMAGE = {
    "safelaunch_loop_0.zip has changed": ("*/*.zip", lambda path: os.truncate(path, 5000)),
    "safelaunch_loop_0.json is missing": ("*/*.json", os.unlink),
    "safelaunch_loop_0.zip ": ("*/*.zip", flip_a_byte),
    "safelaunch-record.json is missing": ("*.json", os.unlink),
    "safelaunch-record.json is damaged": ("*.json", flip_a_byte),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_damaged_copy_is_refused_and_left_alone(tmp_path, stopped, cause):
    pattern, damage = DAMAGE[cause]
    damage(*copied(stopped, tmp_path, "train.py").glob(f"out/safelaunch-4/{pattern}"))
    before = contents(tmp_path / "out")
    run = launch(tmp_path, ["--checkpoint-dir=out", *RESUME])
    assert run.status == 2
    assert f"not resuming from out/safelaunch-4: {cause}" in run.said
    assert not (tmp_path / "steps").exists()
    assert contents(tmp_path / "out") == before


def test_a_renamed_copy_is_found_once_the_script_names_it(tmp_path, stopped):
    copied(stopped, tmp_path, "train.py").joinpath("out").rename(tmp_path / "other")
    run = launch(tmp_path, RESUME, OUT="other").ok()
    assert "the script saves beside other/safelaunch-4: starting it again" in run.said
    assert steps_in(tmp_path) == span(5, 18)


def test_without_resume_a_copy_is_named_and_stays(tmp_path, stopped):
    before = contents(copied(stopped, tmp_path, "train.py") / "out")
    run = launch(tmp_path).ok()
    assert "this launch does not continue that run: --resume does" in run.said
    assert contents(tmp_path / "out") == before


def test_a_run_that_has_gone_on_elsewhere_comes_back(tmp_path):
    loops.script(home := made(tmp_path / "home"), LOOP)
    launch(home, STOPS=4)
    away = copied(home, tmp_path / "away", "train.py")
    assert launch(away, RESUME, STOPS=9).status == 143
    shutil.copytree(away / "out", home / "out", dirs_exist_ok=True)
    refused = launch(home)
    assert refused.status == 2
    assert "this run has gone on elsewhere, to out/safelaunch-9" in refused.said
    assert "resumes after step 9: exact" in launch(home, RESUME).ok().said
    assert steps_in(home) == f"{span(1, 4)} {span(10, 18)}"
    assert not os.listdir(home / "out")


def test_fresh_takes_the_link_away_and_keeps_the_checkpoint(tmp_path):
    loops.script(tmp_path, LOOP)
    launch(tmp_path, STOPS=4)
    run = launch(tmp_path, ["--fresh"]).ok()
    assert "the last run's rescue checkpoint is left in .safelaunch" in run.said
    assert (tmp_path / "listings").read_text() == "[]\n[]\n"


def test_without_hard_links_it_is_copied(tmp_path):
    loops.script(store := made(tmp_path / "store"), LOOP)
    assert "it is linked as" in launch(store, STOPS=4, **object_store(store)).said
    away = copied(store, tmp_path / "store/away", "train.py")
    assert "after step 4: exact" in launch(away, RESUME, **object_store(store)).ok().said


def test_a_loop_that_names_no_folder_gets_no_link(tmp_path):
    loops.script(tmp_path, LOOP)
    said = launch(tmp_path, STOPS=4, OUT="").said
    assert "we know of no output folder to link it into" in said
    assert not list(tmp_path.glob("safelaunch-*"))
    copy = shutil.copytree(tmp_path, tmp_path / "copy")
    assert "after step 4: exact" in launch(copy, said.split()[-2:], OUT="").ok().said


def test_a_second_training_takes_the_end_of_the_first_along(tmp_path):
    typed, flags = loops.command("two_trainings", 1), ["--checkpoint-dir=out"]
    loops.undisturbed(tmp_path / "reference", typed)
    loops.launch(tmp_path / "home", typed, flags, env={"STOPS": 9})
    away = copied(tmp_path / "home", tmp_path / "away")
    loops.launch(away, typed, [*flags, *RESUME]).ok()
    assert (steps_in(away), result_in(away)) == (span(10, 18), result_in(tmp_path / "reference"))


@pytest.mark.parametrize("step", [6, 8], ids=["ours", "its-own"])
def test_two_trainer_ranks_go_on_from_a_copy(tmp_path, step):
    def command():
        return [*harness.ddp_flags(2), *strain_job(save_total_limit=1)]

    reference = undisturbed(tmp_path / "reference", strain_job(), ranks=2)
    home, away = made(tmp_path / "home"), made(tmp_path / "away")
    job = harness.start_safelaunch(command(), home, env={"STRAIN": f"hold={step}"})
    job.wait_for(home / "held-0")
    job.wait_for(home / "held-1")
    job.process.terminate()
    wait_until_said(job, "SIGTERM: saving")
    (home / "go").touch()
    assert job.finish().status == 143
    assert sorted(os.listdir(home / "out")) == [f"checkpoint-{step // 4 * 4}", f"safelaunch-{step}"]
    subprocess.run(["cp", "-r", home / "out", away], check=True)
    shutil.rmtree(home)
    (away / "go").touch()
    run = harness.safelaunch([*RESUME, *command()], away, env={"STRAIN": f"hold={step}"}).ok()
    assert f"resumes after step {step}" in run.said
    assert "may not be exact" not in run.said
    assert (steps_in(away), result_in(away)) == (span(step + 1, 12), reference)
    assert [path.name for path in away.glob("out/*/")] == ["checkpoint-12"]
