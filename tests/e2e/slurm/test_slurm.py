"""Real jobs, submitted with sbatch to a private cluster."""

import json
import re
import shlex
import shutil
import sys
import time

import pytest

from safelaunch.host.processes import host_oom_kills
from safelaunch.sizes import MIB
from tests import harness
from tests.e2e.nodes import OFFLOAD, training, undisturbed_weights
from tests.e2e.steering import PAUSES, save_and_stop
from tests.e2e.support import DIRECT, result_in, span, steps_in, undisturbed
from tests.jobs.plan_models import LLAMA_2_7B, write_llama
from tests.jobs.plan_reading import write
from tests.rigs import slurm
from tests.rigs.guest import run_in_guest

CONFIGS = harness.ROOT / "configs"
STAND_IN = f"--launcher=none --checkpoint-dir=out python {harness.JOBS / 'cluster_stand_in.py'}"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    if reason := slurm.why_unavailable():
        pytest.skip(reason)
    with slurm.Cluster(tmp_path_factory.mktemp("slurm")) as running:
        yield running


def submit_config(cluster, folder, name, script, flags, args=(), env=None):
    shutil.copy(harness.JOBS / script, folder / "train.py")
    for helper in ("common.py", "process_group.py"):
        shutil.copy(harness.JOBS / helper, folder)
    return cluster.submit(*flags, CONFIGS / name, *args, cwd=folder, env=env)


def train_on_two_nodes(cluster, folder, env, *flags, memory="4G"):
    flags, args = ["--gpus-per-node=1", f"--mem={memory}", *flags], [harness.tiny_model()]
    return submit_config(cluster, folder, "multi-node.sbatch", "cluster_train.py", flags, args, env)


def submit_waiter(cluster, folder, *flags, ours="", before="exec", args=""):
    """It has saved once, and waits until it is requeued."""
    line = f"{before} safelaunch {ours} {STAND_IN} --wait all {args}"
    job = cluster.submit("--time=60", *flags, "--wrap", line, cwd=folder)
    job.wait_for((folder / "out" / "waiting").exists)
    return job


def end_in(cluster, job_id, seconds):
    """Slurm itself looks at time limits only every 30 s."""
    cluster.run("scontrol", "update", f"JobId={job_id}", f"EndTime=now+{seconds}")


def kill_as_told_in(output, oom_kills_before):
    """These jobs have no cgroup, so they see the OOM kills of a test that runs beside them."""
    if "though that count is not this job's alone" not in output:
        return "got a SIGKILL"
    assert host_oom_kills() > oom_kills_before, output
    return "ran out of host RAM"


def test_two_nodes_recover_from_a_kill_in_the_middle_of_a_save(cluster, tmp_path):
    oom_kills_before = host_oom_kills()
    job = train_on_two_nodes(cluster, tmp_path, {"FAULTS": "save-8@1"})
    assert job.finish() == "COMPLETED", job.output
    assert "from Slurm: --num_machines 2 --machine_rank 0 --main_process_ip 127.0.0.1" in job.output
    kill = kill_as_told_in(job.output, oom_kills_before)
    assert job.output.count(f"rank 1 {kill} while saving step 8") == 1
    assert job.output.count("attempt 2 resumes from out/checkpoint-4") == 1
    assert steps_in(tmp_path) == f"{span(1, 8)} {span(5, 12)}"
    assert result_in(tmp_path)["weights"] == undisturbed_weights()


def test_a_job_longer_than_its_time_limit_completes_with_no_step_done_twice(cluster, tmp_path):
    job = train_on_two_nodes(cluster, tmp_path, {"SLOW_UNTIL_REQUEUE": 1})
    job.wait_for((tmp_path / "steps").exists)
    end_in(cluster, job.id, 45)
    assert job.finish() == "COMPLETED", job.output
    assert job.field("RestartCnt") == "1"
    assert re.search(r"stopped by the time limit, after all ranks saved step \d", job.output)
    assert steps_in(tmp_path) == span(1, 12)
    assert result_in(tmp_path)["weights"] == undisturbed_weights()


def test_a_job_is_saved_and_stopped_from_outside_and_is_not_requeued(cluster, tmp_path):
    def submit(env):
        flags = ["--gpus-per-node=1", "--mem=4G"]
        args = [harness.tiny_model(), "--arguments", json.dumps({"save_steps": 8})]
        name, script = "multi-node.sbatch", "cluster_train.py"
        return submit_config(cluster, tmp_path, name, script, flags, args, env)

    shutil.copy(harness.JOBS / "safety_faults.py", tmp_path)
    job = submit(PAUSES)
    # As on a login node, the job's processes and its network are out of sight.
    outside = ["unshare", "--pid", "--net", "--fork", "--mount-proc"]
    save_and_stop(tmp_path, lambda path: job.wait_for(path.exists), prefix=outside)
    assert (job.finish(), job.field("RestartCnt")) == ("FAILED", "0"), job.output
    assert "stopped by `safelaunch stop`, after all ranks saved step 7" in job.output
    again = submit({})
    assert again.finish() == "COMPLETED", again.output
    assert steps_in(tmp_path) == span(1, 12)
    assert result_in(tmp_path)["weights"] == undisturbed_weights()


@pytest.mark.parametrize("saves_loops", ["on", "off"])
def test_a_loop_meets_the_time_limit_at_a_save_of_ours_or_its_own(cluster, tmp_path, saves_loops):
    script = [harness.JOBS / "loop_job.py", "--epochs=12"]
    line = f"exec safelaunch --launcher=none python {shlex.join(map(str, script))}"
    env = {"SLOW_UNTIL_REQUEUE": 1, "SAFELAUNCH_SAVE_LOOPS": saves_loops}
    job = cluster.submit("--time=60", "--mem=3G", "--wrap", line, cwd=tmp_path, env=env)
    job.wait_for((tmp_path / "out/step_4").exists)
    end_in(cluster, job.id, 45)
    assert (job.finish(), job.field("RestartCnt")) == ("COMPLETED", "1"), job.output
    assert re.search(r"stopped by the time limit, after all ranks saved", job.output), job.output
    assert steps_in(tmp_path) == span(1, 72)
    assert ("resumes from the rescue checkpoint" in job.output) == (saves_loops == "on")
    assert result_in(tmp_path) == undisturbed(tmp_path / "reference", script)


def test_preemption_of_two_nodes_that_met_by_rendezvous_costs_no_step(cluster, tmp_path):
    oom_kills_before = host_oom_kills()
    launcher = ["--launcher=torchrun", "--nnodes=2", "--nproc_per_node=1", "--rdzv_backend=c10d"]
    launcher += ["--rdzv_endpoint=127.0.0.1:29400", "--rdzv_id=job"]
    # torchrun orders the nodes by their addresses, and those with the same one by chance.
    on_a_node = 'exec safelaunch --local_addr=127.0.0.$((SLURM_NODEID + 1)) "$@"'
    words = ["sh", "-c", on_a_node, "sh", *launcher, *training()]
    line = f"exec srun {shlex.join(map(str, words))}"
    env = {"SLOW_UNTIL_REQUEUE": 1, "FAULTS": "step-11@1"}
    job = cluster.submit("--time=60", "-N2", "--mem=0", "--wrap", line, cwd=tmp_path, env=env)
    job.wait_for((tmp_path / "steps").exists)
    preempt(cluster, tmp_path, "n2")
    assert (job.finish(), job.field("RestartCnt")) == ("COMPLETED", "1"), job.output
    assert f"Slurm job {job.id} was preempted: requeued" in job.output
    assert f"rank 1 {kill_as_told_in(job.output, oom_kills_before)}" in job.output
    assert steps_in(tmp_path) in [f"{span(1, last)} {span(9, 12)}" for last in (10, 11)]
    assert result_in(tmp_path)["weights"] == undisturbed_weights()


def preempt(cluster, folder, node):
    cluster.submit("--partition=urgent", "--mem=0", f"--nodelist={node}", "--wrap=true", cwd=folder)


def test_scancel_and_preemption_without_grace_cost_the_two_node_script_no_step(cluster, tmp_path):
    slow = {"SLOW_UNTIL_REQUEUE": 1}
    job = train_on_two_nodes(cluster, tmp_path, slow)
    job.wait_for((tmp_path / "steps").exists)
    cluster.run("scancel", job.id)
    assert job.finish() == "CANCELLED"
    done = steps_in(tmp_path)
    assert f"after all ranks saved step {done.split()[-1]}" in job.output, job.output

    job = train_on_two_nodes(cluster, tmp_path, slow, "--partition=abrupt")
    job.wait_for(lambda: len(steps_in(tmp_path).split()) > len(done.split()) + 1)
    preempt(cluster, tmp_path, "n2")
    assert (job.finish(), job.field("RestartCnt")) == ("COMPLETED", "1"), job.output
    assert "DUE TO PREEMPTION" in job.output
    assert job.output.count("stopped by SIGTERM, after all ranks saved step") == 2, job.output
    assert steps_in(tmp_path) == span(1, 12)
    assert result_in(tmp_path)["weights"] == undisturbed_weights()


@pytest.mark.parametrize("ending", ["scancel", "preemption"])
def test_srun_spares_a_save_when_slurm_ends_the_job(cluster, tmp_path, ending):
    """srun answers its own SIGTERM by asking for a SIGKILL, which the controller then refuses."""
    flags = "--partition=abrupt", "--mem=0", "--nodelist=n1", "--no-requeue"
    job = submit_waiter(cluster, tmp_path, *flags, before="exec srun", args="--last_save_s=2")
    if ending == "scancel":
        cluster.run("scancel", job.id)
    else:
        preempt(cluster, tmp_path, "n1")
    assert job.finish() == {"scancel": "CANCELLED", "preemption": "PREEMPTED"}[ending]
    assert "srun: forcing job termination" in job.output
    assert (tmp_path / "out/step-1.pkl").exists(), job.output


def test_a_job_that_asked_for_no_requeue_is_told_of_it_and_of_its_log(cluster, tmp_path):
    line = "safelaunch --launcher=none true"
    lines = f"{line}; echo next; safelaunch --requeue=off --launcher=none true"
    flags = "--parsable", "--time=60", "--output=slurm.out"
    job = slurm.Job(cluster, cluster.run("sbatch", *flags, "--wrap", lines, cwd=tmp_path), tmp_path)
    assert job.finish() == "COMPLETED", job.output
    told, untold = job.output.split("next\n")
    assert "the job requeues itself (0 of at most 20 times so far)" in told
    assert "--open-mode=append" in told and "requeue" not in untold


def test_the_single_node_script(cluster, tmp_path):
    flags = ["--gpus-per-node=2", "--mem=3G"]
    job = submit_config(cluster, tmp_path, "single-node.sbatch", "cluster_stand_in.py", flags)
    assert job.finish() == "COMPLETED", job.output
    assert f"3 GiB of host RAM to use; the limit is Slurm job {job.id}'s allocation" in job.output
    assert len((tmp_path / "out" / "lives").read_text().splitlines()) == 2
    assert "the job requeues itself" in job.output and "--open-mode" not in job.output


def test_only_the_array_task_that_reaches_its_limit_is_requeued(cluster, tmp_path):
    # The last task to start has the array's own number.
    job = submit_config(
        cluster,
        tmp_path,
        "job-array.sbatch",
        "cluster_stand_in.py",
        ["--array=0-1", "--mem-per-gpu=1G"],
        ["--wait", "1"],
        {"SAFELAUNCH_CHECKPOINT_DIR": "out-1"},
    )
    job.wait_for(
        lambda: (tmp_path / "out-1" / "waiting").exists() and "COMPLETED" in job.field("State")
    )
    end_in(cluster, f"{job.id}_1", 9)
    assert job.finish() == "COMPLETED COMPLETED", job.output
    assert "1 GiB of host RAM to use" in job.output
    assert (tmp_path / "out-0" / "lives").read_text() == "0 1e-5\n"
    assert (tmp_path / "out-1" / "lives").read_text() == "0 3e-5\n1 3e-5\n"
    assert "attempt 2 resumes from out-1/step-0.pkl" in job.output


@pytest.mark.parametrize(
    "flags, step, mib",
    [
        (["--mem=0"], "", slurm.NODE_MIB),
        (["--mem-per-cpu=300", "--cpus-per-task=3"], "", 900),
        (["--mem-per-gpu=400", "--gpus=2"], "srun", 800),
        (["--mem=700"], "env -u SLURM_MEM_PER_NODE", 700),  # as under a bare `srun --mem`
        (["--mem=0", "--export=ALL,SLURM_MEM_PER_NODE=400"], "", slurm.NODE_MIB),  # inherited
        (["--mem-per-cpu=900", "-c2", "--export=ALL,SLURM_MEM_PER_NODE=400"], "", 1800),
    ],
)
def test_the_budget_is_the_allocation(cluster, tmp_path, flags, step, mib):
    line = f"{step} safelaunch plan --json --launcher=none {sys.executable} > plan.json"
    job = cluster.submit(*flags, "--wrap", line, cwd=tmp_path)
    assert job.finish() == "COMPLETED", job.output
    budget = json.loads((tmp_path / "plan.json").read_text())["budget"]
    assert (budget["bytes"], budget["source"]) == (mib * MIB, f"Slurm job {job.id}'s allocation")


def test_a_cluster_that_was_told_of_no_memory_sets_no_limit(tmp_path):
    if reason := slurm.why_unavailable():
        pytest.skip(reason)
    with slurm.Cluster(tmp_path / "slurm", nodes=1, node_mib=1) as unset:
        line = f"scontrol --details show job $SLURM_JOB_ID; safelaunch {STAND_IN} --leak_mib 10"
        job = unset.submit("--partition=abrupt", "--wrap", line, cwd=tmp_path)
        assert job.finish() == "COMPLETED", job.output
    assert " Mem=1 " in job.output and "'s allocation" not in job.output


def test_an_allocation_that_slurm_does_not_enforce_is_kept_to_unless_forced(cluster, tmp_path):
    job = f"{STAND_IN} --need_mib 400 --leak_mib 20"
    line = f"safelaunch {job}; echo status $?; safelaunch --force --fresh {job}"
    job = cluster.submit("--mem=200", "--wrap", line, cwd=tmp_path)
    assert job.finish() == "COMPLETED", job.output
    held, forced = job.output.split("status 137")
    assert f"the limit is Slurm job {job.id}'s allocation" in held
    assert "ask Slurm for --mem=" in held
    assert "--force lets the job exceed it" in forced


def test_one_task_for_each_gpu_gets_a_clear_message(cluster, tmp_path):
    (tmp_path / "train.py").write_text("open('ran', 'w')")
    line = "srun safelaunch --multi_gpu --num_processes 2 train.py"
    job = cluster.submit("-N1", "--ntasks-per-node=2", "--wrap", line, cwd=tmp_path)
    assert job.finish() == "FAILED" and not (tmp_path / "ran").exists()
    assert "srun has started 2 tasks on 1 node, and each would start all" in job.output


def test_scancel_means_stop(cluster, tmp_path):
    job = submit_waiter(cluster, tmp_path)
    cluster.run("scancel", job.id)
    assert (job.finish(), job.field("RestartCnt")) == ("CANCELLED", "0")
    assert "stopped by SIGTERM" in job.output and "requeued" not in job.output


def test_a_preempted_job_is_requeued_and_continues(cluster, tmp_path):
    job = submit_waiter(cluster, tmp_path, "--mem=0", "--nodelist=n1", before="srun")
    preempt(cluster, tmp_path, "n1")
    assert (job.finish(), job.field("RestartCnt")) == ("COMPLETED", "1"), job.output
    assert f"Slurm job {job.id} was preempted: requeued" in job.output
    assert "attempt 2 resumes from out/step-0.pkl" in job.output


@pytest.mark.parametrize("case", ["bounded", "refused"])
def test_a_job_that_cannot_be_requeued_says_so_and_stays_resumable(cluster, tmp_path, case):
    if case == "bounded":
        job, said = submit_waiter(cluster, tmp_path, ours="--max-requeues=0"), "are used up"
    else:  # as for a user whom the site does not let requeue
        refusal = '[ "$1" = requeue ] && echo "Access/permission denied" >&2 && exit 1'
        real = shutil.which("scontrol")
        write(tmp_path, {"scontrol": f'#!/bin/sh\n{refusal}\nexec {real} "$@"'})
        (tmp_path / "scontrol").chmod(0o755)
        job = submit_waiter(cluster, tmp_path, before=f"PATH={tmp_path}:$PATH exec")
        said = "permission denied"
    end_in(cluster, job.id, 9)
    job.wait_for(lambda: said in job.output)
    job.finish()
    assert job.field("RestartCnt") == "0"
    again = cluster.submit("--wrap", f"safelaunch {STAND_IN} --wait all", cwd=tmp_path)
    assert again.finish() == "COMPLETED"
    assert "attempt 2 resumes from out/step-0.pkl" in again.output


def in_a_container(folder, left_s):
    """Slurm's variables, and none of its commands."""
    job = {"SLURM_JOB_ID": 7, "SLURM_JOB_NODELIST": "n1", "PATH": f"{folder}:{sys.prefix}/bin"}
    return job | {"SLURM_JOB_END_TIME": int(time.time()) + left_s}


def test_without_scontrol_the_last_seconds_are_left_to_the_batch_scripts_trap(cluster, tmp_path):
    (tmp_path / "squeue").symlink_to(shutil.which("squeue"))
    job = submit_waiter(cluster, tmp_path, before=f"PATH={tmp_path}:{sys.prefix}/bin exec")
    assert "runs until Slurm ends it: scontrol is not on PATH" in job.output
    end_in(cluster, job.id, 9)
    assert job.finish() == "TIMEOUT"
    assert "stopped by SIGTERM" in job.output
    assert "scontrol is not on PATH; submit it again to continue" in job.output
    again = cluster.submit("--wrap", f"safelaunch {STAND_IN} --wait all", cwd=tmp_path)
    assert again.finish() == "COMPLETED"
    assert "attempt 2 resumes from out/step-0.pkl" in again.output


@pytest.mark.parametrize("safety, status", [("1h", 0), ("off", 75)])
def test_without_slurms_commands_a_job_saves_at_its_limit_and_goes_on(tmp_path, safety, status):
    """The limit may have been put off, which only they would show."""
    job = [f"--checkpoint-every={safety}", *DIRECT, harness.JOBS / "loop_job.py", "--epochs=6"]
    env = in_a_container(tmp_path, left_s=5) | {"LEAK_MIB": 1}  # which slows the steps
    run = harness.safelaunch(job, tmp_path, env=env)
    assert run.status == status, run.stderr
    assert "the job cannot requeue itself" in run.said
    saves = harness.journal_records(tmp_path, "saved")
    assert len({each["path"] for each in saves if each.get("is_safety")}) == (status == 0)
    assert (steps_in(tmp_path) == span(1, 36)) == (status == 0)


def test_a_job_that_cannot_fit_is_told_what_to_ask_for(cluster, tmp_path):
    write_llama(tmp_path / "model", LLAMA_2_7B)
    write(tmp_path, {"train.py": "", "ds.json": OFFLOAD})
    launch = "train.py --model_id model --deepspeed ds.json"
    line = f"safelaunch {launch}; safelaunch --requeue-memory=1T {launch}"
    job = cluster.submit("--mem=2G", "--wrap", line, cwd=tmp_path)
    assert (job.finish(), job.field("RestartCnt")) == ("FAILED", "0")
    assert re.search(r"ask Slurm for --mem=\d{3}G; with --requeue-memory", job.output), job.output
    assert "and the nodes of partition main have 7.81 GiB" in job.output


def test_two_nodes_come_back_with_the_memory_that_the_second_lacked(cluster, tmp_path):
    env = {"SPIKE_AT": "step-6@1", "SAFELAUNCH_REQUEUE_MEMORY": "4G"}
    job = train_on_two_nodes(cluster, tmp_path, env, memory="1600M")
    assert (job.finish(), job.field("RestartCnt")) == ("COMPLETED", "1"), job.output
    assert "in place of --mem=1600M" in job.output
    assert result_in(tmp_path)["weights"] == undisturbed_weights()


def test_with_memory_enforced_a_leak_completes_and_a_large_job_comes_back_with_more():
    if reason := slurm.why_unavailable():
        pytest.skip(reason)
    output = run_in_guest(["python", "-m", "tests.jobs.cluster_guest"], memory_mib=1536).ok().output
    share, plain, leaking, large, contained = map(json.loads, output.splitlines()[-5:])
    assert share == 0.99
    assert plain["state"] == "OUT_OF_MEMORY"
    assert (leaking["state"], leaking["restarts"]) == ("COMPLETED", "0"), leaking["output"]
    assert "safelaunch ended the attempt ahead of the kernel" in leaking["output"]
    assert contained["output"].startswith("0::/\n")
    for job in (large, contained):
        assert (job["state"], job["restarts"]) == ("COMPLETED", "1"), job["output"]
        assert "is requeued with --mem=1100M in place of --mem=800M" in job["output"]
