import signal
from dataclasses import replace
from types import SimpleNamespace

import pytest

from safelaunch.errors import UsageError
from safelaunch.job.command import Command
from safelaunch.multinode.placement import NoPlacementError, place_by_srun, read_placement
from safelaunch.multinode.policy.placement import Placement, port_of_step
from safelaunch.settings import Settings
from safelaunch.sizes import GIB, MIB
from safelaunch.slurm import policy as slurm
from safelaunch.slurm import time_limit
from safelaunch.slurm.controller import Controller, SlurmError, first_host, own_step, parse_job
from safelaunch.slurm.policy import Step

JOB = parse_job("RUNNING 1000 9000 1 1 0 N/A gpu 2 cpu=8,mem=125.50G,node=2 None")
STEP = Step(job_id=7, number=0, tasks=2, nodes=2, node=1, first_node="gpu07")
PORT = str(port_of_step(STEP))


def test_squeues_answer_is_read():
    assert (JOB.end_s, JOB.node_bytes, JOB.is_preempted) == (9000, int(62.75 * GIB), False)
    assert parse_job("RUNNING 1000 NONE 0 0 3 1500 gpu 1 cpu=1 None").end_s is None
    assert parse_job("RUNNING 1000 9000 1 1 1 1500 gpu 1 cpu=1 None").is_preempted
    assert not parse_job("RUNNING 2000 9000 1 1 1 1500 gpu 1 cpu=1 None").is_preempted
    with pytest.raises(SlurmError, match="squeue answered 'slurm_load_jobs error'"):
        parse_job("slurm_load_jobs error")


@pytest.mark.parametrize(
    "names, first",
    [("a", "a"), ("gpu[07-09,12],big1", "gpu07"), ("b1,a[1-2]", "b1"), ("r[1,3]n[05-6]", "r1n05")],
)
def test_the_first_host_of_a_list(names, first):
    assert first_host(names) == first


def test_an_array_task_never_stands_for_its_whole_array():
    environ = {"SLURM_JOB_ID": "70", "SLURM_ARRAY_JOB_ID": "70", "SLURM_ARRAY_TASK_ID": "2"}
    assert Controller(environ).job_id == "70_2"


def test_a_shell_from_srun_is_no_step_of_several_nodes_but_what_it_submits_is(monkeypatch):
    environ = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NUM_NODES": "2", "SLURM_PTY_PORT": "1"}
    monkeypatch.setattr("os.isatty", lambda _: False)
    assert own_step(environ | {"SLURM_JOB_NUM_NODES": "2"}).nodes == 2
    assert own_step(environ | {"SLURM_JOB_NUM_NODES": "1"}) is None
    monkeypatch.setattr("os.isatty", lambda _: True)
    assert own_step(environ | {"SLURM_JOB_NUM_NODES": "2"}) is None


@pytest.mark.parametrize(
    "changes, number, why",
    [
        ({}, signal.SIGTERM, None),
        ({"end_s": 2060}, signal.SIGTERM, None),
        ({}, signal.SIGUSR1, None),
        ({"end_s": 2300}, signal.SIGUSR1, "is near its time limit"),
        ({"is_preempted": True}, signal.SIGTERM, "was preempted"),
        ({"state": "COMPLETING", "reason": "TimeLimit"}, signal.SIGTERM, "reached its time limit"),
    ],
)
def test_a_signal_is_slurms_doing_or_a_persons(changes, number, why):
    assert slurm.why_it_was_stopped(replace(JOB, **changes), number, now_s=2000) == why


@pytest.mark.parametrize(
    "changes, obstacle",
    [
        ({"state": "COMPLETING", "is_preempted": True}, "already ending"),
        ({"is_batch": False}, "sbatch"),
        ({"allows_requeue": False}, "without --requeue"),
        ({"restarts": 20}, "used up"),
    ],
)
def test_what_forbids_a_requeue(changes, obstacle):
    assert slurm.obstacle_to_requeue(JOB, 20) is None
    assert obstacle in slurm.obstacle_to_requeue(replace(JOB, **changes), 20)


def test_the_notice_follows_the_measured_save_and_a_guess_spares_a_short_job():
    assert slurm.notice_s(600, 10, 86_400) > 2 * 600 > slurm.notice_s(None, 10, 86_400)
    assert slurm.notice_s(None, 0, 120) < 90


def test_a_job_that_was_told_its_end_asks_seldom_and_still_sees_it_put_off(monkeypatch):
    now_s, asked_s = 0, []

    def answer():
        asked_s.append(now_s)
        return f"RUNNING 1 {1000 if now_s < 670 else 2000} 1 1 0 N/A gpu 1 cpu=1 None"

    def start_query():
        line = answer()
        return SimpleNamespace(poll=lambda: 0, communicate=lambda: (line, ""))

    monkeypatch.setattr(time_limit, "time", SimpleNamespace(time=lambda: now_s))
    controller = SimpleNamespace(
        has=lambda _: True, job=lambda: parse_job(answer()), start_job_query=start_query
    )
    limit = time_limit.TimeLimit(controller, Settings(), {"SLURM_JOB_END_TIME": "1000"}, print)
    while not limit.must_save(None, 0):
        now_s += 1
        limit.tick([])
    assert now_s == pytest.approx(2000 - 320, abs=2)
    assert sum(each < 600 for each in asked_s) == 10


@pytest.mark.parametrize("changes", [{"end_s": None}, {"allows_requeue": False}, {"restarts": 20}])
def test_only_a_requeue_that_can_come_is_announced(changes):
    assert "--open-mode=append" in slurm.requeue_notice(JOB, 20, appends_to_log=False)
    assert slurm.requeue_notice(replace(JOB, **changes), 20, appends_to_log=False) is None


@pytest.mark.parametrize(
    "details, mib",
    [
        ("  Nodes=a CPU_IDs=0 Mem=512\n  MinMemoryNode=0", 512),
        ("  Nodes=a CPU_IDs=0 Mem=0\n  MinMemoryNode=0", 0),
        ("  Nodes=a CPU_IDs=0 Mem=0\n  MinMemoryNode=4G", None),  # so the variable stands
    ],
)
def test_the_controller_may_keep_no_count_of_memory(monkeypatch, details, mib):
    monkeypatch.setattr(Controller, "_run", lambda *_: details)
    assert Controller({"SLURM_JOB_ID": "7"}).allocated_bytes() == (mib and mib * MIB)


def test_a_training_that_ends_in_time_is_not_stopped():
    assert slurm.finishes_in_time(steps_s=80, longest_step_s=5, save_s=10, left_s=320)
    assert not slurm.finishes_in_time(steps_s=280, longest_step_s=5, save_s=10, left_s=320)


def test_memory_grows_with_the_need_up_to_what_enough_nodes_have():
    assert slurm.mem_flag(slurm.memory_to_ask_for(64 * GIB, GIB)) == "--mem=96G"
    assert slurm.mem_flag(slurm.memory_to_ask_for(64 * GIB, 136 * GIB)) == "--mem=250G"
    assert slurm.mem_flag(slurm.memory_to_ask_for(300 * MIB, 0)) == "--mem=512M"
    sizes = [128 * GIB, 1024 * GIB, 256 * GIB]
    most = slurm.largest_request(512 * GIB, sizes, None, JOB)
    assert most.bytes == 256 * GIB  # the job needs two such nodes
    assert slurm.largest_request(512 * GIB, sizes, 200 * GIB, JOB).bytes == 200 * GIB
    assert slurm.largest_request(100 * GIB, sizes, None, JOB).bytes == 100 * GIB
    assert slurm.obstacle_to_growth(JOB, 64 * GIB, 136 * GIB, most) is None
    assert "partition gpu have 256 GiB" in slurm.obstacle_to_growth(JOB, 256 * GIB, 0, most)
    assert "this step's own" in slurm.obstacle_to_growth(JOB, 8 * GIB, 0, most)


def command(launcher="accelerate", script="train.py", **options):
    return Command(launcher, (), options, script, ())


@pytest.fixture
def placed(tmp_path):
    def place(given, step=STEP, force=False, **environ):
        environ |= {"HF_HOME": str(tmp_path), "CUDA_VISIBLE_DEVICES": "0,1,2,3"}
        return place_by_srun(
            given, step, environ, tmp_path, force=force, address_of=lambda name: f"{name}.net"
        )

    return place


def test_srun_fills_in_only_what_the_user_left_out(placed):
    assert " ".join(placed(command(multi_gpu=True)).command.launcher_args) == (
        "--num_machines 2 --machine_rank 1 --main_process_ip gpu07.net "
        f"--main_process_port {PORT} --num_processes 8"
    )
    given = command(multi_gpu=True, num_processes="4", main_process_ip="ib7", num_machines="2")
    assert placed(given).command.launcher_args == (
        "--machine_rank",
        "1",
        "--main_process_port",
        PORT,
    )
    assert placed(command("torchrun", master_port="5")).command.options == {
        "nnodes": "2",
        "node_rank": "1",
        "master_addr": "gpu07.net",
        "master_port": "5",
    }
    assert placed(command("none"), NNODES="2").variables == {
        "NODE_RANK": "1",
        "MASTER_ADDR": "gpu07.net",
        "MASTER_PORT": PORT,
    }


def test_a_config_files_stock_node_settings_give_way_to_srun(placed, tmp_path):
    config = "distributed_type: DEEPSPEED\nnum_machines: 1\nmachine_rank: 0\nnum_processes: 8\n"
    (tmp_path / "zero.yaml").write_text(config)
    result = placed(command(config_file="zero.yaml")).command
    assert result.options["deepspeed_multinode_launcher"] == "standard"
    assert read_placement(result, {}, tmp_path) == Placement(1, 2, "gpu07.net", int(PORT))


@pytest.mark.parametrize(
    "given",
    [
        command(multi_gpu=True, num_machines="1"),
        command(num_processes="1"),
        command("torchrun", standalone=True),
        command("none"),
    ],
)
def test_separate_jobs_under_one_srun_stay_separate(placed, given):
    assert placed(given).command == given
    assert placed(given, replace(STEP, tasks=8)).command == given


def test_a_task_for_each_gpu_is_refused(placed):
    for given in (command(multi_gpu=True), command(multi_gpu=True, num_machines="2")):
        with pytest.raises(UsageError, match=r"8 tasks on 2 nodes.*\n.*--ntasks-per-node=1"):
            placed(given, replace(STEP, tasks=8))
        assert placed(given, replace(STEP, tasks=8), force=True).command == given
    with pytest.raises(UsageError, match="2 nodes cannot share equally"):
        placed(command(multi_gpu=True, num_processes="3"))


@pytest.mark.parametrize(
    "given, reason",
    [
        (command("deepspeed", num_nodes="2"), r"pdsh starts .*\n.*on each node.*--no_ssh"),
        (command(use_deepspeed=True, num_machines="2"), r"pdsh .*\n.*launcher standard"),
        (command("none", "mpirun"), r"mpirun starts .*no memory limit.*\n.*on each node"),
        (command("torchrun", nnodes="2:4"), "may change"),
        (command("torchrun", nnodes="2", rdzv_endpoint="a:1"), "--node_rank from 0 to 1"),
        (command("torchrun", nnodes="2", node_rank="1"), "need --master_addr"),
    ],
)
def test_launch_forms_without_a_supervisor_that_we_can_find(tmp_path, given, reason):
    with pytest.raises(NoPlacementError, match=reason):
        read_placement(given, {"HF_HOME": str(tmp_path)}, tmp_path)


def test_a_rendezvous_endpoint_is_where_the_nodes_meet(tmp_path):
    given = command("torchrun", nnodes="2", rdzv_endpoint="[fd00::1]:400", rdzv_backend="c10d")
    environ = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_NODEID": "1"}
    assert read_placement(given, environ, tmp_path) == Placement(1, 2, "fd00::1", 400)
