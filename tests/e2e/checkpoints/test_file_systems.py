"""Another machine, two mounts of one disk, and an object store."""

import json
import signal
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
    trainer_job,
    undisturbed,
    wait_until_said,
    with_faults,
)
from tests.rigs.file_system import bytes_read, noting_reads, object_store
from tests.rigs.machines import machine

ELSEWHERE = machine("elsewhere")
SAFELAUNCH = [sys.executable, "-m", "safelaunch"]


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def test_after_a_clean_stop_another_machine_reads_under_a_hundredth(tmp_path, cgroups):
    folder, typed, env = tmp_path / "job", loops.command("no_loader", 1), {"WIDTH": 250_000}
    stopped = loops.launch(folder, typed, env=env | {"STOPS": 4, "EPOCHS": 1})
    assert "stopped by SIGTERM, after all ranks saved step 4" in stopped.said
    size_bytes = size_of(next(folder.glob(".safelaunch/runs/*/kept/rescue-*")))
    command = [*ELSEWHERE, *SAFELAUNCH, *loops.our_words(typed)]
    env |= {"STOPS": 4, "EPOCHS": 1} | noting_reads(folder, log := tmp_path / "reads")
    job = harness.Running(command, folder, env=env)
    assert "resumes after step 4: exact" in job.finish().ok().said
    read_bytes = sum(bytes_read(log, job.process.pid, "/rescue-").values())
    print(f"read {read_bytes} of {size_bytes} bytes")
    assert 0 < read_bytes <= size_bytes / 100


# A loop that needs no torch.
CASE = {"saves_with": "save_state", "paths": ["out/step_{n}"], "size_bytes": 4 << 20, "steps": 6}
CASE |= {"state_files": ["model.safetensors", "optimizer.bin", "random_states_0.pkl"]}
CASE |= {"before": [], "after": [], "between": [], "kills": [], "supervisor_dies": []}
CASE |= dict.fromkeys(["draft", "meanwhile", "rotates", "refuses_used_folder"])
STAND_IN = """
import os, signal, sys
sys.path.append({jobs!r})
import saving_stand_in as job

def note(kind, *more, real=job.ledger.note):
    real(kind, *more)
    if (kind, job.step, job.ledger.attempts) == ("step", 5, 1):
        {at_step_5}

job.ledger.note = note
print("offered", os.environ.get("SAFELAUNCH_CHECKPOINT"), flush=True)
job.main()  # it calls save_state and load_state
"""
LOSE_MACHINE = "os.kill(os.getppid(), signal.SIGKILL), signal.pause()"


def stand_in(folder, at_step_5):
    (made(folder) / "case.json").write_text(json.dumps(CASE))
    script = STAND_IN.format(jobs=str(harness.JOBS), at_step_5=at_step_5)
    (folder / "train.py").write_text(script)
    return ["--checkpoint-dir=out", *DIRECT, "train.py"]


def test_after_a_lost_machine_it_is_read_once_and_that_can_be_stopped(tmp_path, cgroups):
    words = stand_in(folder := tmp_path / "job", LOSE_MACHINE)
    lost = [sys.executable, harness.JOBS / "on_shared_disk.py", *words]  # or we would wait 15 s
    run = harness.Running(lost, folder, env={"TEST_BEAT_EVERY_S": 0.2}).finish()
    assert run.status == -signal.SIGKILL
    (stall := tmp_path / "stall").touch()
    env = noting_reads(folder, log := tmp_path / "reads") | {"RIG_STALL": stall}
    first = harness.Running([*ELSEWHERE, *SAFELAUNCH, *words], folder, env=env)
    wait_until_said(first, "reading 12 MiB of out/step_4: the machine that saved it may have")
    first.process.terminate()
    stall.unlink()
    stopped = first.finish()
    assert (stopped.status, stopped.stdout) == (143, "")
    assert "stopped by SIGTERM while the checkpoint was read: the same command" in stopped.said

    with open(folder / "out/step_4/random_states_0.pkl", "r+b") as file:
        file.seek(100_000)  # between two samples
        file.write(bytes(4096))
    second = harness.Running([*ELSEWHERE, *SAFELAUNCH, *words], folder, env=env)
    run = second.finish()
    assert run.status == 0, run.stderr
    assert "out/step_4 is damaged (random_states_0.pkl fails its checksum): moved to" in run.said
    assert run.stdout == f"offered {folder}/out/step_2\n"
    for name in ("out/step_2", "step_4"):
        read = bytes_read(log, second.process.pid, name)
        assert all(4 << 20 <= read[each] < 5 << 20 for each in CASE["state_files"]), read


def test_two_nodes_on_other_machines_read_a_shared_checkpoint_once(tmp_path, cgroups):
    folder, job = made(tmp_path / "job"), nodes.training()
    first = nodes.start_nodes([folder] * 2, job, env={"HOLD": "step-7"})
    for rank in (0, 1):
        first[rank].wait_for(folder / f"held-{rank}")
    first[1].process.kill()  # node 0 still flushes its own part
    assert [run.status for run in nodes.finish(first)] == [75, -9]
    size_bytes = (folder / "out/checkpoint-4/optimizer.pt").stat().st_size
    env, ports = noting_reads(folder, log := tmp_path / "reads"), nodes.free_ports()
    prefixes = [], ELSEWHERE
    second = [
        nodes.start_node(n, 2, folder, job, ports, env=env, prefix=prefixes[n]) for n in (0, 1)
    ]
    said = [run.ok().said for run in nodes.finish(second)]
    assert [each.count("of out/checkpoint-4: the machine that saved it") for each in said] == [1, 0]
    assert bytes_read(log, second[0].process.pid, "checkpoint-4")["optimizer.pt"] > size_bytes
    assert result_in(folder)["weights"] == nodes.undisturbed_weights()


@pytest.mark.parametrize("mount", ["scratch", "scratch/out"])
def test_with_two_mounts_of_one_disk_what_we_keep_lies_with_the_output(tmp_path, cgroups, mount):
    code, disk = made(tmp_path / "code"), made(tmp_path / "disk")
    look = "print(*Path('..').glob('*/**/step_4/optimizer.bin'), flush=True)"
    rotate = "from pathlib import Path; " + look + "; job.remove('out/step_4/')"
    words = stand_in(code, f"{rotate}; os.kill(os.getpid(), signal.SIGKILL)")
    (tmp_path / mount).mkdir(parents=True)
    (code / "out").symlink_to(made(tmp_path / "scratch/out"))
    made(disk / "out")
    command = in_private_mounts(f"mount --bind {disk} {tmp_path / mount}", *SAFELAUNCH, *words)
    run = harness.Running(command, code).finish()
    assert run.status == 0, run.stderr
    assert f"../{mount}/{'out' * (mount == 'scratch')}.set-aside/.kept-" in run.stdout
    assert "cannot hard-link" not in run.said
    assert "step_4 had been deleted or overwritten: put back" in run.said
    assert not [*tmp_path.rglob(".safelaunch-probe*"), *tmp_path.rglob("*set-aside")]


def test_on_an_object_store_the_trainer_survives_kills(tmp_path):
    job = trainer_job(save_total_limit=1)
    reference = undisturbed(tmp_path / "reference", job)
    env = object_store(folder := made(tmp_path / "store"))
    refusals = "import fcntl, os, pytest, shutil; os.mkdir('a'); f = open('a/b', 'w')\n"
    for call in ("os.link('a/b', 'c')", "os.rename('a', 'c')", "fcntl.flock(f, 2)"):
        refusals += f"pytest.raises(OSError, lambda: {call})\n"
    refusals += "pytest.raises(OSError, fcntl.lockf, f, 2); assert not shutil.disk_usage('.').free"
    harness.run([sys.executable, "-c", refusals], folder, env=env).ok()
    run = with_faults(folder, job, "save-8", env=env)
    assert "cannot hard-link checkpoints in out" in run.said
    assert "out/checkpoint-8 was still being saved: moved to" in run.said
    assert "resumes after step 4 from out/checkpoint-4: exact" in run.said
    assert result_in(folder) == reference


def test_on_an_object_store_a_loop_survives_a_kill_and_a_stop(tmp_path):
    typed = loops.command("no_loader", 1)
    expected = loops.undisturbed(tmp_path / "reference", typed)
    env = object_store(folder := made(tmp_path / "store"))
    env |= {"SAFETY": "wait=3", "KILLS": 6, "STOPS": 9}
    stopped, last = (loops.launch(folder, typed, ["--checkpoint-every=1s"], env=env) for _ in "12")
    assert "attempt 2 resumes from the safety checkpoint" in stopped.said
    assert "going on without" not in stopped.said
    assert "resumes after step 9: exact" in last.ok().said
    assert endings_in(folder) == ["killed", "terminated", "success"]
    assert steps_in(folder).endswith(span(6, 18))
    assert result_in(folder) == json.loads(expected["result.json"])
