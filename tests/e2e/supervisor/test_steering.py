"""`status`, `save`, `stop` and `clean` on real jobs."""

import os
import shutil
import sys
from pathlib import Path

import pytest

from tests import harness
from tests.e2e import nodes
from tests.e2e.loops import support as loops
from tests.e2e.steering import PAUSES, ask, save_and_stop, status, status_once
from tests.e2e.support import (
    DIRECT,
    endings_in,
    in_private_mounts,
    made,
    result_in,
    span,
    steps_in,
    wait_until_said,
)

STOPPED = "stopped by `safelaunch stop`, after all ranks saved step 7"
WAITER = "import signal, sys; open(sys.argv[1], 'a').close(); signal.pause()"


def start_waiter(folder, name):
    job = harness.start_safelaunch([f"--run-id={name}", *DIRECT, "-c", WAITER, name], folder)
    job.wait_for(folder / name)
    return job


def one_line(done):
    assert (done.stdout, done.stderr.count("\n")) == ("", 1), done
    return done.returncode, done.stderr


def test_two_ranks_of_a_trainer_save_stop_and_continue(tmp_path):
    words = [*harness.ddp_flags(2), *nodes.training(save_steps=8)]
    job = harness.start_safelaunch(words, tmp_path, env=PAUSES)
    save_and_stop(tmp_path, job.wait_for, run=["out"])
    first = job.finish()
    assert (first.status, STOPPED in first.said) == (75, True), first.said
    assert "the same command continues" in first.said

    harness.safelaunch(words, tmp_path).ok()
    assert steps_in(tmp_path) == span(1, 12)
    assert result_in(tmp_path)["weights"] == nodes.undisturbed_weights()
    run = status(tmp_path.parent, tmp_path / "out")
    assert (run["state"], run["step"], run["attempts"]) == ("finished", 12, 2)
    for command in ("save", "stop"):
        line = f"safelaunch: nothing to {command}: run {run['id']} has finished\n"
        assert one_line(ask(tmp_path, command)) == (1, line)


def test_two_ranks_of_a_loop_save_stop_and_continue(tmp_path):
    typed, folder = loops.command("epoch_function"), made(tmp_path / "ours")
    job = harness.start_safelaunch(loops.our_words(typed), folder, env=PAUSES)
    save_and_stop(folder, job.wait_for, total_steps=None)
    assert STOPPED in job.finish().said
    assert "resumes after step 7: exact" in loops.launch(folder, typed).ok().said
    assert loops.left_in(folder) == loops.undisturbed(tmp_path / "reference", typed)


@pytest.mark.parametrize("shape", ["nested", "lightning_fit"])
def test_a_loop_has_a_total_of_steps_also_after_a_resume(tmp_path, shape):
    words = loops.our_words(loops.command(shape, ranks=1))
    env = PAUSES | {"SAFETY": "stop=9 stop=21", "EPOCHS": 4}
    for step in (9, 21):
        job = harness.start_safelaunch(words, tmp_path, env=env)
        job.wait_for(tmp_path / f"waited-stop={step}-0")
        status_once(tmp_path, step=step - 1, total_steps=24)
        assert ask(tmp_path, "stop").returncode == 0
        assert "going on without" not in job.finish().said


def test_two_nodes_save_stop_and_continue(tmp_path):
    training = nodes.training(save_steps=8)
    both = nodes.start_nodes([tmp_path] * 2, training, env=PAUSES)
    save_and_stop(tmp_path, both[0].wait_for)
    for run in nodes.finish(both):
        assert (run.status, STOPPED in run.said) == (75, True), run.said
    assert status(tmp_path, "--all")["nodes"] == 2
    for run in nodes.finish(nodes.start_nodes([tmp_path] * 2, training)):
        run.ok()
    assert steps_in(tmp_path) == span(1, 12)
    assert result_in(tmp_path)["weights"] == nodes.undisturbed_weights()


def test_two_nodes_stop_before_their_first_step(tmp_path):
    both = nodes.start_nodes([tmp_path] * 2, ["-c", WAITER, "waiting"])
    both[0].wait_for(tmp_path / "waiting")
    assert ask(tmp_path, "stop").returncode == 0
    for run in nodes.finish(both):
        assert (run.status, "stopped by `safelaunch stop`" in run.said) == (75, True), run.said


def test_one_of_several_runs_must_be_named_and_a_dead_one_gets_one_line(tmp_path):
    first, second = start_waiter(tmp_path, "first"), start_waiter(tmp_path, "second")
    ids = [status(tmp_path, name)["id"] for name in ("first", "second")]
    for command in ("save", "stop"):
        refused = ask(tmp_path, command)
        assert refused.returncode == 2
        assert all(f"{each}  python on " in refused.stderr for each in ids)
    code, line = one_line(ask(tmp_path, "stop", "third"))
    assert (code, "no run named 'third'" in line) == (2, True)

    assert ask(tmp_path, "stop", "first").returncode == 0
    assert (first.finish().status, endings_in(tmp_path)) == (75, ["stopped"])
    assert status(tmp_path)["id"] == ids[1]

    second.process.kill()
    second.finish()
    code, line = one_line(ask(tmp_path, "stop", "second"))
    assert (code, f"nothing to stop: run {ids[1]} is dead" in line) == (1, True)


def test_a_stop_ends_the_wait_between_two_attempts(tmp_path):
    words = ["--retries=9", *DIRECT, "-c", "raise ConnectionResetError"]
    job = harness.start_safelaunch(words, tmp_path)
    wait_until_said(job, "waiting 15 s")
    assert ask(tmp_path, "stop").returncode == 0
    assert job.finish().status == 75
    assert status(tmp_path)["outcome"] == "stopped"


def test_a_job_that_cannot_be_saved_goes_on(tmp_path):
    text = "\n".join(
        [
            "import time",
            "optimizer = torch.optim.SGD(parts.Net().parameters(), lr=0.1)",
            "while True:",
            "    optimizer.step()",
            "    open('stepping', 'a').close()",
            "    time.sleep(0.05)",
        ]
    )
    words = ["--save-loops=off", *loops.our_words(loops.script(tmp_path, text))]
    job = harness.start_safelaunch(words, tmp_path)
    job.wait_for(tmp_path / "stepping")
    for command in ("save", "stop"):
        refused = ask(tmp_path, command)
        assert (refused.returncode, "cannot save this training" in refused.stderr) == (1, True)
    assert f"`kill {job.process.pid}` on " in refused.stderr
    status_once(tmp_path, state="running", is_stopping=False)
    job.process.terminate()
    assert job.finish().status == 143


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to give files to another user")
def test_another_users_run_gets_one_line(tmp_path):
    harness.safelaunch([*DIRECT, "-c", "pass"], tmp_path).ok()
    for path in (tmp_path / ".safelaunch").rglob("*"):
        os.chown(path, 54321, 54321)
    for command in ("status", "save", "stop"):
        code, line = one_line(ask(tmp_path, command))
        assert (code, "belongs to user 54321" in line) == (2, True)


def test_a_script_with_a_commands_name_still_launches(tmp_path):
    (tmp_path / "status").write_text("print('the script')")
    (tmp_path / "save").mkdir()
    assert "no run in .safelaunch" in ask(tmp_path, "save").stderr
    run = harness.safelaunch(["status"], tmp_path).ok()
    assert run.stdout == "the script\n"

    shutil.copy(shutil.which("echo"), made(tmp_path / "bin") / "stop")
    env = {"PATH": f"{tmp_path / 'bin'}:{os.environ['PATH']}"}
    assert "nothing to stop" in harness.safelaunch(["stop"], tmp_path, env=env).said
    env["SAFELAUNCH_LAUNCHER"] = "none"
    assert harness.safelaunch(["stop", "it"], tmp_path, env=env).ok().stdout == "it\n"


def test_each_request_makes_one_save_and_a_full_disk_refuses_without_harm(tmp_path):
    text = "\n".join(
        [
            "import time",
            "model = torch.nn.Linear(512, 512)",
            "optimizer = torch.optim.SGD(model.parameters(), lr=0.1)",
            "for step in range(10**6):",
            "    model(torch.ones(512)).sum().backward()",
            "    optimizer.step()",
            "    open('stepping', 'a').close()",
            "    time.sleep(0.01)",
        ]
    )
    words = ["--checkpoint-every=off", *loops.our_words(loops.script(tmp_path, text))]
    command = [sys.executable, "-m", "safelaunch", *words]
    mount = "mount -t tmpfs -o size=32m tmpfs small && cd small"
    made(tmp_path / "small")
    job = harness.Running(in_private_mounts(mount, *command), tmp_path)
    inside = ["nsenter", f"--target={job.process.pid}", "--mount", "--wd"]
    small = Path(f"/proc/{job.process.pid}/cwd")
    job.wait_for(small / "stepping")

    with open(small / "filler", "wb") as filler:
        os.posix_fallocate(filler.fileno(), 0, shutil.disk_usage(small).free - 500_000)
    for name in ("save", "stop"):
        refused = ask(tmp_path, name, prefix=inside)
        assert (refused.returncode, "0 MiB free" in refused.stderr) == (1, True), refused.stderr
    (small / "filler").unlink()

    for _ in range(2):
        assert ask(tmp_path, "save", prefix=inside).returncode == 0
    saves = harness.journal_records(small, "save_began")
    assert len(saves) == 2
    assert ask(tmp_path, "stop", prefix=inside).returncode == 0
    assert job.finish().status == 75
