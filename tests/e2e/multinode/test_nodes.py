"""Two nodes without Slurm, each with its own supervisor."""

import os
import shutil
import signal
import sys

import pytest

from tests import harness
from tests.e2e.nodes import (
    OFFLOAD,
    SECRET,
    finish,
    free_ports,
    start_node,
    start_nodes,
    training,
    undisturbed_weights,
)
from tests.e2e.support import result_in, span, steps_in
from tests.jobs.plan_models import LLAMA_2_7B, write_llama
from tests.jobs.plan_reading import write

# It needs no torch. Node 1 does what it is told, while node 0 would wait for ever.
STAND_IN = """
import os, signal, sys
node = os.environ["RANK"]
open(f"running-{node}", "a").write("+")
exec(sys.argv[1] if node == "1" else "")
signal.pause()
"""


def stand_in(on_node_1=""):
    return ["-c", STAND_IN, on_node_1]


def causes(folder, node):
    state = folder / ".safelaunch" / (f"nodes/{node}" if node else "")
    lines = next(state.glob("runs/*/journal.jsonl")).read_text().splitlines()
    return [line.split('"cause":"')[1].split('"')[0] for line in lines if "attempt_ended" in line]


def test_a_kill_on_either_node_and_a_lost_supervisor_cost_only_the_steps_since_a_save(tmp_path):
    job = training(save_total_limit=1)
    env = {"FAULTS": "step-6@0 save-8@1", "AFTER_ROTATION": "checkpoint-4", "HOLD": "step-11"}
    nodes = start_nodes([tmp_path] * 2, job, env=env)
    for rank in (0, 1):
        nodes[rank].wait_for(tmp_path / f"held-{rank}")
    nodes[1].process.kill()
    first, second = finish(nodes)
    assert (first.status, second.status) == (75, -9)
    assert "node 1 is lost: its supervisor has gone" in first.said
    for run in (first, second):
        assert "rank 0 got a SIGKILL while training, after step 5" in run.said
        assert "rank 1 got a SIGKILL while saving step 8" in run.said
        assert "attempt 3 resumes from out/checkpoint-4" in run.said
    assert "checkpoint-4 had been deleted or overwritten: put back" in first.said
    assert "moved to" in first.said and "moved to" not in second.said
    assert "put back" not in second.said

    alone = start_node(1, 2, tmp_path, job, free_ports(), ["--node-timeout=0"]).finish()
    assert (alone.status, "not launching" in alone.said) == (75, True)
    for run in finish(start_nodes([tmp_path] * 2, job)):
        assert "attempt 4 resumes from out/checkpoint-8" in run.ok().said
    assert steps_in(tmp_path) == f"{span(1, 5)} {span(5, 8)} {span(5, 10)} {span(9, 12)}"
    assert result_in(tmp_path)["weights"] == undisturbed_weights()
    assert causes(tmp_path, 0) == ["killed", "killed", "node_lost", "success"]
    assert causes(tmp_path, 1) == ["killed", "killed", "supervisor_lost", "success"]
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["checkpoint-12"]


def test_the_loss_of_the_supervisor_that_hosts_the_store(tmp_path):
    nodes = start_nodes([tmp_path] * 2, training(), env={"HOLD": "step-7"})
    for rank in (0, 1):
        nodes[rank].wait_for(tmp_path / f"held-{rank}")
    nodes[0].process.kill()
    first, second = finish(nodes)
    assert (first.status, second.status, "node 0 is lost" in second.said) == (-9, 75, True)
    for run in finish(start_nodes([tmp_path] * 2, training())):
        assert "attempt 2 resumes from out/checkpoint-4" in run.ok().said
    assert result_in(tmp_path)["weights"] == undisturbed_weights()


def test_a_remedy_for_one_nodes_failure_reaches_the_other(tmp_path):
    script = """
import os, signal
if "SMALL" not in os.environ:
    signal.pause() if os.environ["RANK"] == "0" else bytearray(1 << 60)
print("small")
"""
    env = {"SAFELAUNCH_OWN_REMEDIES": '[{"name": "small", "env": {"SMALL": "1"}}]'}
    for run in finish(start_nodes([tmp_path] * 2, ["-c", script], ["--retries=1"], env)):
        assert run.ok().stdout == "small\n"
    assert causes(tmp_path, 0) == ["out_of_memory", "success"]


def test_on_local_disks_a_checkpoint_that_one_node_lacks_is_passed_over_by_all(tmp_path):
    folders = [tmp_path / "a", tmp_path / "b"]
    nodes = start_nodes(folders, training(save_on_each_node=True), env={"HOLD": "step-10"})
    for rank in (0, 1):
        nodes[rank].wait_for(folders[rank] / f"held-{rank}")
    backups = "*/*/.kept-*/*/checkpoint-*"
    harness.wait_until(
        lambda: [x.name for x in tmp_path.glob(backups)] == ["checkpoint-8"] * 2, backups
    )
    copies = list(folders[1].glob("**/checkpoint-8/optimizer.pt"))
    assert len(copies) == 2
    for path in copies:
        path.write_bytes(b"")
    next(each for each in nodes[0].processes() if "--calls" in each.cmdline()[2:5]).kill()
    first, second = (run.ok() for run in finish(nodes))
    assert "out/checkpoint-8 is passed over: node 1 has no good copy" in first.said
    assert "out/checkpoint-8 is damaged (optimizer.pt is empty)" in second.said
    assert "training resumes after step 4 from out/checkpoint-4: exact" in first.said
    assert result_in(folders[0])["weights"] == undisturbed_weights()

    shutil.rmtree(folders[1] / "out")
    for run in finish(start_nodes(folders, training(save_on_each_node=True), ["--resume"])):
        assert run.status == 2
        assert "no checkpoint of this run is good on every node" in run.said


def test_a_leak_on_one_node_has_all_ranks_save_at_one_step(tmp_path, cgroups):
    ports, job = free_ports(), training(save_strategy="no")
    nodes = [
        start_node(0, 2, tmp_path, job, ports),
        start_node(1, 2, tmp_path, job, ports, ["--memory-limit=1500M"], {"LEAK_MIB": 130}),
    ]
    first, second = (run.ok() for run in finish(nodes))
    assert "on node 1: host RAM was about to run out: all ranks saved step" in first.said
    assert "resumes from the rescue checkpoint" in second.said
    assert steps_in(tmp_path) == span(1, 12)
    assert result_in(tmp_path)["weights"] == undisturbed_weights()
    assert not (tmp_path / "out.set-aside").exists()


def test_a_finished_call_is_restored_on_both_nodes_and_sigterm_to_one_stops_both(tmp_path):
    job = training(calls=2, save_steps=5, num_train_epochs=1)
    env = {"FAULTS": "step-8@1", "SIGTERM_AT": "step-9@1"}
    for run in finish(start_nodes([tmp_path] * 2, job, env=env)):
        assert run.status == 143, run.stderr[-3000:]
        assert (
            "train() call 1 had ended at step 6 and is restored from out/checkpoint-6: exact"
            in run.said
        )
        assert "stopped by SIGTERM, after all ranks saved step" in run.said
    for run in finish(start_nodes([tmp_path] * 2, job, env={"LEARNING_RATE": 0.5})):
        assert run.status == 2
        assert "learning_rate was 0.001 and is now 0.5" in run.said
    assert steps_in(tmp_path).startswith(f"{span(1, 8)} {span(7, 9)}")


def test_two_ranks_a_node_under_torchrun_in_a_loop_that_saves_over_one_folder(tmp_path):
    port, peer_port = free_ports()
    job = ["--launcher=torchrun", "--nnodes=2", "--nproc_per_node=2", f"--peer-port={peer_port}"]
    job += ["--master_addr=127.0.0.1", f"--master_port={port}"]
    job += [harness.JOBS / "loop_job.py", "--shape", "one-folder"]
    env = SECRET | {"FAULTS": "save-8"}
    nodes = [
        harness.start_safelaunch([f"--node_rank={n}", *job], tmp_path, env=env) for n in (0, 1)
    ]
    first, second = (run.ok() for run in finish(nodes))
    assert "on node 0: rank 0 got a SIGKILL while saving step 8" in second.said
    assert "out/last had been deleted or overwritten: put back" in first.said
    assert steps_in(tmp_path) == f"{span(1, 8)} {span(5, 12)}"
    assert result_in(tmp_path)["ranks"] == 4


def test_accelerates_own_rotation_finds_nothing_of_ours_among_its_checkpoints(tmp_path):
    job = [harness.JOBS / "loop_job.py", "--shape", "rotating"]
    for run in finish(start_nodes([tmp_path] * 2, job)):
        run.ok()
    assert [path.name for path in (tmp_path / "out").glob("*/*")] == ["checkpoint_2"]


def test_a_save_that_node_0_renames_is_followed_on_the_other_node(tmp_path):
    job = [harness.JOBS / "loop_job.py", "--shape", "renamed"]
    for run in finish(start_nodes([tmp_path] * 2, job, env={"FAULTS": "step-11@1"})):
        assert "rank 1 got a SIGKILL" in run.ok().said
        assert "training resumes from out/step_8" in run.said
    assert steps_in(tmp_path) == f"{span(1, 10)} {span(9, 12)}"


def test_a_save_that_only_the_main_process_makes_is_not_resumed(tmp_path):
    job = [harness.JOBS / "loop_job.py", "--shape", "main-only"]
    for run in finish(start_nodes([tmp_path] * 2, job, env={"FAULTS": "step-10@1"})):
        assert run.status == 137
        assert "not retrying: its checkpoints cannot be resumed" in run.said
        assert "every rank must call save_state" in run.said


@pytest.mark.parametrize(
    "code, status, verdict, attempts",
    [
        ("raise KeyError", 1, "rank 1 failed while starting or preparing data (KeyError)", 1),
        ("os.kill(os.getpid(), 9)", 137, "not retrying: the 1 allowed in a row", 2),
    ],
    ids=["error", "retries"],
)
def test_one_node_ends_all_with_the_same_verdict(tmp_path, code, status, verdict, attempts):
    for run in finish(start_nodes([tmp_path] * 2, stand_in(code), ["--retries=1"])):
        assert (run.status, verdict in run.said) == (status, True), run.said
    assert len(harness.journal_records(tmp_path, "attempt_began")) == attempts


def test_one_nodes_refusal_keeps_all_from_launching(tmp_path):
    write_llama(tmp_path / "model", LLAMA_2_7B)
    write(tmp_path, {"train.py": "", "ds.json": OFFLOAD})
    port, peer_port = free_ports()
    job = ["--multi_gpu", "--num_processes=2", "--num_machines=2", f"--peer-port={peer_port}"]
    job += ["--main_process_ip=127.0.0.1", f"--main_process_port={port}"]
    job += ["train.py", "--model_id", "model", "--deepspeed", "ds.json"]
    # With no variable set, they find a secret in the state folder that they share.
    first, second = finish(
        [
            harness.start_safelaunch(
                [f"--machine_rank={node}", f"--assume-memory={size}", *job],
                tmp_path,
                env={"XDG_STATE_HOME": tmp_path / f"home-{node}"},
            )
            for node, size in enumerate(("1T", "8G"))
        ]
    )
    assert (first.status, second.status) == (78, 78)
    assert "on node 1: not launching: this job needs" in first.said
    assert harness.journal_records(tmp_path, "launched") == []


def test_a_node_that_falls_silent_ends_the_other(tmp_path):
    ports = free_ports()
    second = start_node(1, 2, tmp_path, stand_in(), ports)
    first = start_node(0, 2, tmp_path, stand_in(), ports, ["--node-timeout=10"])
    for node in (0, 1):
        first.wait_for(tmp_path / f"running-{node}")
    second.process.send_signal(signal.SIGSTOP)
    run = first.finish()
    assert run.status == 75
    assert "node 1 is lost: nothing has been heard from it for 10 s" in run.said
    second.process.send_signal(signal.SIGCONT)
    assert second.finish().status == 75


# Each node works in turn, for longer than the timeout. Then node 1 hangs, once.
TAKING_TURNS = f"""
import os, pathlib, signal, sys, time
sys.path.append({str(harness.JOBS)!r})
import process_group
import torch.distributed as dist
dist.init_process_group("gloo")
if os.environ["SAFELAUNCH_ATTEMPT"] == "1":
    for worker in (0, 1):
        for _ in range(80 * (dist.get_rank() == worker)):
            pathlib.Path("download").write_bytes(bytes(50_000))
            time.sleep(0.1)
        dist.barrier()
    open("worked", "w")
    while dist.get_rank() == 1:
        signal.pause()
process_group.leave()
"""


def test_waiting_for_another_nodes_work_is_no_hang(tmp_path):
    flags = ["--stall-timeout=1", "--retries=1"]
    for run in finish(start_nodes([tmp_path] * 2, ["-c", TAKING_TURNS], flags)):
        assert "rank 1 hung" in run.ok().said
    assert (tmp_path / "worked").exists()
    assert causes(tmp_path, 0) == ["stalled", "success"]


def test_a_caller_without_the_secret_cannot_take_a_nodes_place(tmp_path):
    ports, job = free_ports(), ["-c", "print('trained')"]
    first = start_node(0, 2, tmp_path, job, ports)
    env = {"SAFELAUNCH_PEER_SECRET": "another"}
    stranger = start_node(1, 2, tmp_path / "elsewhere", job, ports, env=env)
    for each in (first, stranger):
        harness.wait_until(
            lambda x=each: "does not have this node's secret" in x.stderr(), "a line"
        )
    stranger.process.terminate()
    assert stranger.finish().stdout == ""
    for run in finish([start_node(1, 2, tmp_path, job, ports), first]):
        assert (run.ok().stdout, "no retry" in run.said) == ("trained\n", False)


def test_nodes_that_cannot_meet_still_launch(tmp_path):
    job = ["-c", "import os; os.kill(os.getpid(), 9)"]
    run = start_node(1, 2, tmp_path, job, free_ports(), ["--node-timeout=0.5"]).finish()
    assert run.status == 137
    assert "there will be no retry or resume: we have not met node 0 at 127.0.0.1:" in run.said
    assert "attempt 2" not in run.said


def test_deepspeed_through_pdsh_launches_with_a_line_on_what_it_lacks(tmp_path):
    write(
        tmp_path, {"train.py": "", "hosts": "a slots=1\nb slots=1\n", "pdsh": "#!/bin/sh\necho $@"}
    )
    (tmp_path / "pdsh").chmod(0o755)
    job = ["--launcher=deepspeed", "--hostfile=hosts", "--no_ssh_check", "--master_addr=127.0.0.1"]
    env = {"PATH": f"{tmp_path}:{sys.prefix}/bin:{os.environ['PATH']}"}
    run = harness.safelaunch([*job, "train.py"], tmp_path, env=env).ok()
    assert "-w a,b" in run.stdout
    assert "no retry or resume: pdsh starts the job's nodes, so the other nodes have no" in run.said
    assert "one safelaunch on each node has all of these" in run.said
