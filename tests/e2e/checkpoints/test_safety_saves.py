"""Safety checkpoints: a sudden death costs few steps, and they never cost the job anything."""

import json
import sys

import pytest

from tests import harness
from tests.e2e import nodes
from tests.e2e.loops import support as loops
from tests.e2e.support import (
    DIRECT,
    endings_in,
    in_private_mounts,
    made,
    result_in,
    span,
    steps_in,
    strain_job,
    trainer_job,
    undisturbed,
)

OFTEN = ["--checkpoint-every", "1s"]
SWITCHED_OFF = "going on without safety checkpoints"


def safety_steps(folder):
    saves = harness.journal_records(folder, "saved")
    good = (x for x in saves if x.get("is_safety") and x.get("sealed") and not x.get("problem"))
    return [each["step"] for each in good]


def check_none_is_left(folder):
    assert not list(folder.rglob("safety-*"))


def test_the_trainer_survives_a_kill_inside_one_and_a_full_disk_on_one_rank(tmp_path):
    job = trainer_job("random-collator", save_steps=100, num_train_epochs=3)
    reference = undisturbed(tmp_path / "reference", job, ranks=2)
    folder, env = made(tmp_path / "ours"), {"SAFETY": "wait=3 kill=5@1 full=9@1"}
    env["FAULTS"] = "step-14"
    run = harness.safelaunch([*OFTEN, *harness.ddp_flags(2), *job], folder, env=env)
    assert run.status == 0, run.stderr[-4000:]
    assert len(list(folder.glob("fired-*"))) == 3
    assert "rank 1 got a SIGKILL while saving step 5" in run.said
    assert run.said.count(SWITCHED_OFF) == 1
    assert "rank 1 could not save" in run.said
    steps = safety_steps(folder)
    assert 3 in steps and 9 not in steps
    before_disk_was_full = max(step for step in steps if step < 9)
    assert (
        f"attempt 3 resumes from the safety checkpoint of step {before_disk_was_full}" in run.said
    )
    assert run.said.count(": exact") == 2
    assert result_in(folder) == reference
    assert {x.name for x in (folder / "out").iterdir()} == {
        x.name for x in (tmp_path / "reference/out").iterdir()
    }
    check_none_is_left(folder)


@pytest.mark.parametrize("shape", ["nested", "while_next", "lightning_fit"])
def test_a_loop_survives_a_kill_inside_one_and_a_full_disk_on_one_rank(tmp_path, shape):
    typed, env = loops.command(shape), {"DEVICES": 2} if shape == "lightning_fit" else {}
    expected = loops.undisturbed(tmp_path / "reference", typed, env=env)
    folder, env = tmp_path / "ours", env | {"SAFETY": "wait=3 kill=5@1 full=9@1", "KILLS": 11}
    run = loops.launch(folder, typed, OFTEN, env=env)
    assert run.status == 0, run.stderr[-4000:]
    assert len(list(folder.glob("fired-*"))) == 3
    assert endings_in(folder) == ["killed", "killed", "success"]
    assert run.said.count(SWITCHED_OFF) == 1
    assert "rank 1 could not save (OSError: [Errno 28] No space left on device)" in run.said
    assert run.said.count(": exact") == 2
    assert result_in(folder) == json.loads(expected["result.json"])
    check_none_is_left(folder)


SUBCLASS = """
import json, os, random, sys
sys.path.append({jobs!r})
import common, torch, transformers

class Events(transformers.TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        common.fault(f"step-{{state.global_step + 1}}")
    def on_save(self, args, state, control, **_):
        seen.append([state.global_step, sorted(os.listdir("out"))])

class Trainer(transformers.Trainer):
    def _save_checkpoint(self, *args, **kwargs):
        torch.rand(1), random.random()
        super()._save_checkpoint(*args, **kwargs)
        if common.RANK == 1 and self.state.global_step == 3:
            raise PermissionError("this is not the output folder")
        self.accelerator.wait_for_everyone()

if os.getenv("IS_A_LIBRARYS"):
    method = Trainer._save_checkpoint
    its_globals = globals() | {{"__name__": "transformers.other"}}
    copy = type(method)(method.__code__, its_globals, closure=method.__closure__)
    Trainer._save_checkpoint = copy
seen = []
arguments = transformers.TrainingArguments(
    "out", use_cpu=True, max_steps=10, save_steps=8, save_total_limit=1, report_to=[]
)
model = transformers.AutoModelForCausalLM.from_pretrained({model!r})
Trainer(model, arguments, train_dataset=common.rows(200), callbacks=[Events()]).train()
common.write_result(weights=common.weights_digest(model), draw=random.random(), seen=seen)
"""


def subclass_job(folder):
    script = folder / "train.py"
    script.write_text(SUBCLASS.format(jobs=str(harness.JOBS), model=str(harness.tiny_model())))
    return [script]


def test_the_script_sees_no_callback_no_rotation_and_no_other_draw(tmp_path):
    job = subclass_job(tmp_path)
    reference = undisturbed(tmp_path / "reference", job)
    folder, env = made(tmp_path / "ours"), {"SAFETY": "wait=2 wait=4 wait=9", "FAULTS": "step-5"}
    run = harness.safelaunch([*OFTEN, *DIRECT, *job], folder, env=env).ok()
    assert {2, 4, 9} <= set(safety_steps(folder))
    assert "attempt 2 resumes from the safety checkpoint of step 4" in run.said
    assert result_in(folder) == reference


@pytest.mark.parametrize("whose", ["script", "library"])
def test_a_rank_that_fails_ahead_of_a_collective_costs_one_restart(tmp_path, whose):
    """Code of the script's that was cut short ends the attempt at once, and a library's in time."""
    job = subclass_job(tmp_path)
    folder, env = made(tmp_path / "ours"), {"SAFETY": "wait=2 wait=3"}
    env["IS_A_LIBRARYS"] = "1" * (whose == "library")
    run = harness.safelaunch([*OFTEN, *harness.ddp_flags(2), *job], folder, env=env).ok()
    assert endings_in(folder) == ["hook_failed", "success"]
    assert "the safety checkpoint of step 2, without safety checkpoints" in run.said
    assert "training resumes after step 2: exact" in run.said
    check_none_is_left(folder)


def test_two_nodes_save_together_and_survive_a_full_disk_on_one(tmp_path):
    job = nodes.training()
    env = {"SAFETY": "wait=2 full=6@1", "FAULTS": "step-11@1"}
    first, second = nodes.finish(nodes.start_nodes([tmp_path] * 2, job, OFTEN, env))
    assert (first.status, second.status) == (0, 0), first.stderr[-3000:] + second.stderr[-3000:]
    assert (tmp_path / "fired-full=6@1").exists()
    assert SWITCHED_OFF in first.said and SWITCHED_OFF in second.said
    assert result_in(tmp_path)["weights"] == nodes.undisturbed_weights()
    check_none_is_left(tmp_path)


def test_a_loop_on_two_nodes_goes_on_from_one(tmp_path):
    script = loops.LOOPS / "epoch_function.py"
    expected = loops.undisturbed(tmp_path / "reference", loops.command("epoch_function"))
    folder, env = tmp_path / "ours", {"SAFETY": "wait=2", "KILLS": 17}
    for run in nodes.finish(nodes.start_nodes([folder] * 2, [script], OFTEN, env)):
        assert "attempt 2 resumes from the safety checkpoint of step" in run.ok().said
    assert result_in(folder) == json.loads(expected["result.json"])
    check_none_is_left(folder)


FILLS_THE_DISK = """
import os, shutil, runpy, sys, transformers
sys.path.append(os.path.dirname(sys.argv[1]))
real = transformers.Trainer.training_step

def step(trainer, *args, **kwargs):
    if trainer.state.global_step == 7:  # half of a checkpoint is left
        half = sum(each.stat().st_size for each in os.scandir("out/checkpoint-4")) // 2
        with open("ballast", "wb") as file:
            os.posix_fallocate(file.fileno(), 0, shutil.disk_usage(".").free - half)
    return real(trainer, *args, **kwargs)

def train(*args, real=transformers.Trainer.train):
    real(*args)
    os.unlink("ballast")  # for the final model

transformers.Trainer.training_step, transformers.Trainer.train = step, train
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def test_ours_gives_way_where_the_scripts_next_save_would_lack_disk(cgroups, tmp_path):
    (tmp_path / "fills.py").write_text(FILLS_THE_DISK)
    disk = made(tmp_path / "disk")
    job = [tmp_path / "fills.py", *strain_job(max_steps=8)]
    command = [sys.executable, "-m", "safelaunch", *OFTEN, *DIRECT, *job]
    mounted = in_private_mounts(f"mount -t tmpfs -o size=64M none {disk} && cd {disk}", *command)
    run = harness.run(mounted, tmp_path, env={"SAFETY": "wait=6"})
    assert run.status == 0, run.stderr[-4000:]
    assert f"{SWITCHED_OFF}: the script's own save needs the disk" in run.said
    assert "attempt 2" not in run.said


QUOTA = """
import errno, glob, os, runpy, sys, torch
sys.path.append(os.path.dirname(sys.argv[1]))

def save(value, path, real=torch.save, **kwargs):
    if "out/checkpoint-8" in str(path) and glob.glob(".safelaunch/runs/*/kept/safety-*"):
        raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))
    real(value, path, **kwargs)

torch.save = save
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def test_a_quota_that_ours_has_used_up_does_not_end_the_run(tmp_path):
    (tmp_path / "quota.py").write_text(QUOTA)
    job = [*OFTEN, *DIRECT, "quota.py", *strain_job()]
    run = harness.safelaunch(job, tmp_path, env={"SAFETY": "wait=6"}).ok()
    assert endings_in(tmp_path) == ["disk_full", "success"]
    assert "without safety checkpoints" in run.said


@pytest.mark.parametrize("engine", ["deepspeed-3", "fsdp"])
def test_a_sharded_loop_survives_a_full_disk_on_one_rank(tmp_path, engine):
    typed, env = loops.command("sharded", 2, engine), {"WANTS": engine}
    expected = loops.undisturbed(tmp_path / "reference", typed, env=env)
    env |= {"SAFETY": "wait=3 full=4@1", "KILLS": 6}
    run = loops.launch(tmp_path / "ours", typed, OFTEN, env=env)
    assert endings_in(tmp_path / "ours") == ["killed", "success"], run.stderr[-4000:]
    assert f"{SWITCHED_OFF}: rank 1 could not save" in run.said
    assert "training resumes after step 3: exact" in run.said
    assert result_in(tmp_path / "ours") == json.loads(expected["result.json"])


PREFETCHES = """
import queue, random, threading, time
drawn, done = [], threading.Event()

def produce():
    while not done.wait(0.001):
        drawn.append(random.random())

threading.Thread(target=produce).start()
model = parts.Net()
optimizer = torch.optim.SGD(model.parameters())
for step in range(1, 5):
    parts.begins(step)
    parts.loss_of(model, torch.ones(2, 2, 8)).backward()
    optimizer.step()
done.set()
assert len(set(drawn)) == len(drawn)
"""


def test_a_thread_of_the_scripts_gets_no_random_number_twice(tmp_path):
    loops.launch(tmp_path, loops.script(tmp_path, PREFETCHES), OFTEN, env={"SAFETY": "wait=2"}).ok()
    assert 2 in safety_steps(tmp_path)


def test_there_is_none_in_a_short_run_and_none_when_they_are_off(tmp_path):
    typed = loops.command("nested", ranks=1)
    for name, flags in {"auto": [], "off": ["--checkpoint-every=off"]}.items():
        loops.launch(tmp_path / name, typed, flags, env={"LEAK_MIB": 1}).ok()
        assert steps_in(tmp_path / name) == span(1, 18)
        assert not safety_steps(tmp_path / name)
