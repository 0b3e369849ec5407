"""Each way to die, produced for real where a CPU can, named, and answered."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import closing, contextmanager

import pytest

from safelaunch.protocol.step_state import STEP_STATE_NAME, SharedStepState
from safelaunch.sizes import MIB
from tests import harness
from tests.e2e.support import (
    DIRECT,
    endings_in,
    in_private_mounts,
    result_in,
    span,
    steps_in,
    strain_job,
    undisturbed,
    wait_until_said,
)


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return undisturbed(tmp_path_factory.mktemp("reference"), strain_job())


def strained(folder, strain, *flags, ranks=1, **arguments):
    launcher = harness.ddp_flags(ranks) if ranks > 1 else DIRECT
    return harness.safelaunch(
        [*flags, *launcher, *strain_job(**arguments)], folder, env={"STRAIN": strain}
    )


def test_a_segfault_and_a_hang_are_blamed_on_their_rank_and_not_on_its_peer(tmp_path):
    run = strained(tmp_path, "crash=6@1 hang=10@1", "--stall-timeout", 8, ranks=2).ok()
    assert endings_in(tmp_path) == ["crash", "stalled", "success"]
    assert "rank 1 died of SIGSEGV while training, after step 5" in run.said
    assert "in string_at" in run.said
    assert "rank 1 is the odd one out" in run.said
    assert "in stuck_on_a_lock" in run.said
    assert "rank 0, innermost call first" in run.said
    assert "rank 1 hung while training, after step 9" in run.said


DIES_BEFORE_PYTHON = """
if [ "$SAFELAUNCH_ATTEMPT $RANK" = "1 1" ]; then read -r _ < started; kill -$1 $$; fi
exec python -c "
import os, signal
if os.environ['SAFELAUNCH_ATTEMPT'] == '1':
    open('started', 'w').close()
    signal.pause()"
"""


@pytest.mark.parametrize(
    "name, endings, said",
    [("KILL", ["killed", "success"], "got a SIGKILL"), ("SEGV", ["crash"], "died of SIGSEGV")],
)
def test_a_rank_that_dies_before_it_can_report_in_is_still_the_one_blamed(
    tmp_path, name, endings, said
):
    os.mkfifo(tmp_path / "started")
    (tmp_path / "rank.sh").write_text(DIES_BEFORE_PYTHON)
    launcher = ["--launcher=torchrun", "--nproc-per-node=2", f"--master-port={harness.free_port()}"]
    run = harness.safelaunch([*launcher, "--no-python", "sh", "rank.sh", name], tmp_path)
    assert endings_in(tmp_path) == endings
    assert f"rank 1 {said} while starting" in run.said


def test_without_a_stall_timeout_a_hang_is_reported_and_left_running(tmp_path):
    command = ["--grace-period", 0, *DIRECT, *strain_job()]
    # Steps slow enough to be seen one by one: with no history, the report takes five minutes.
    job = harness.start_safelaunch(command, tmp_path, env={"STRAIN": "hang=4 pause_ms=700"})
    harness.wait_until(lambda: "leaving it running" in job.stderr(), "the report")
    assert "in stuck_on_a_lock" in job.stderr()
    job.process.terminate()
    assert job.finish().status == 143
    assert endings_in(tmp_path) == ["terminated"]


def test_work_is_no_hang_and_a_refused_allocation_is_running_out(tmp_path, reference):
    run = strained(tmp_path, "work=2 allocate=6", "--stall-timeout", 1.5).ok()
    assert (tmp_path / "fired-work").exists()
    assert endings_in(tmp_path) == ["out_of_memory", "success"]
    assert "an allocation of 65,536 GiB was refused" in run.said
    assert result_in(tmp_path) == reference


def test_a_collective_timeout_is_no_oom_and_gets_more_time(tmp_path):
    run = strained(tmp_path, "timeout=4 slow=2@1", ranks=2).ok()
    assert endings_in(tmp_path) == ["collective_timeout", "success"]
    assert "rank 0 timed out waiting for the other ranks" in run.said
    assert "rank 1 did not come within 4 s" in run.said
    assert "letting collectives wait for 10 minutes" in run.said


def test_gpu_memory_has_remedies_of_its_own_and_one_needs_consent(tmp_path):
    """With no GPU here, the script raises torch's own exception."""
    arguments = {"eval_strategy": "steps", "eval_steps": 3}
    refused = strained(tmp_path, "gpu_eval gpu=6", **arguments)
    assert refused.status == 1
    assert "rank 0 ran out of GPU memory while evaluating at step 3" in refused.said
    assert "moving predictions off the GPU" in refused.said
    assert "--allow-remedies micro_batch would retry using 1/2 of the micro-batch" in refused.said

    run = strained(tmp_path, "gpu_eval gpu=6", "--allow-remedies", "micro_batch", **arguments).ok()
    assert "may not be exact: a smaller micro-batch" in run.said
    assert (result_in(tmp_path)["step"], result_in(tmp_path)["epoch"]) == (12, 2)
    state = json.loads((tmp_path / "out/checkpoint-12/trainer_state.json").read_text())
    assert state["train_batch_size"] == 2


def test_an_oom_daemons_sigterm_costs_no_step(tmp_path, reference, cgroups):
    """The daemon and the shortage are stand-ins here. The real earlyoom runs in the guest."""
    (tmp_path / "meminfo").write_text("MemTotal: 64000000 kB\nMemAvailable: 4000000 kB\n")
    (tmp_path / "earlyoom").symlink_to(shutil.which("cat"))
    mount = "mount --bind meminfo /proc/meminfo"
    command = in_private_mounts(mount, "safelaunch", *DIRECT, *strain_job())
    with subprocess.Popen([tmp_path / "earlyoom"], stdin=subprocess.PIPE):
        job = harness.Running(command, tmp_path, {"STRAIN": "hold=6"})
        job.wait_for(tmp_path / "held-0")
        (rank,) = (each for each in job.processes() if each.cmdline()[1].endswith("strain_job.py"))
        rank.terminate()
        with closing(SharedStepState(*job.temp.glob(f"safelaunch-*/{STEP_STATE_NAME}"))) as board:
            harness.wait_until(lambda: board.target, "the order to save", timeout_s=60)
        (tmp_path / "go").touch()
        run = job.finish().ok()
    assert endings_in(tmp_path) == ["rescued", "success"]
    assert "all ranks saved step 6 and stopped" in run.said
    assert "probably came from earlyoom" in run.said
    assert steps_in(tmp_path) == span(1, 12)
    assert result_in(tmp_path) == reference


def test_a_checkpoint_that_will_not_load_gives_way_to_the_one_before(tmp_path, reference):
    run = strained(tmp_path, "unloadable=8 crash=10").ok()
    assert "rank 0 could not load the checkpoint" in run.said
    assert "attempt 3 resumes from out/checkpoint-4" in run.said
    assert steps_in(tmp_path) == f"{span(1, 9)} {span(5, 12)}"
    assert result_in(tmp_path) == reference


def test_a_full_disk_is_named_and_not_retried(tmp_path, cgroups):
    script = """
import accelerate, torch
accelerator = accelerate.Accelerator(cpu=True)
model = torch.nn.Linear(500, 500)
model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
for step in range(1, 9):
    model(torch.ones(500)).sum().backward()
    optimizer.step()
    accelerator.save_state(f"disk/step_{step}")
"""
    mount = "mkdir disk && mount -t tmpfs -o size=8m none disk"
    run = harness.Running(
        in_private_mounts(mount, "safelaunch", *DIRECT, "-c", script), tmp_path
    ).finish()
    assert (run.status, endings_in(tmp_path)) == (1, ["disk_full"])
    assert "ran out of disk space while saving step 3" in run.said
    assert "free of 8 MiB" in run.said
    assert "the same command continues from disk/step_2" in run.said


def test_the_journal_goes_on_when_something_else_has_filled_its_disk(tmp_path):
    script = """
import os
from pathlib import Path
from safelaunch.journal.file import Journal, read_history
from safelaunch.journal.policy.records import LaunchEnded
path = Path("disk/journal.jsonl")
journal = Journal(path, os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT), exit)
journal.append(LaunchEnded("before"))
assert os.system("cat /dev/zero > disk/filler")
for number in range(200):
    journal.append(LaunchEnded(str(number)))
print(read_history(path).outcome)
"""
    mount = "mkdir disk && mount -t tmpfs -o size=1m none disk"
    run = harness.run(in_private_mounts(mount, "python", "-c", script), tmp_path).ok()
    assert "No space left on device" in run.stderr
    assert run.stdout == "199\n"


def test_a_checkpoint_that_the_journal_could_not_record_is_not_promised(tmp_path):
    script = """
import accelerate, glob, os, resource, torch
accelerator = accelerate.Accelerator(cpu=True)
accelerator.prepare(torch.nn.Linear(1, 1))
accelerator.save_state("step_1")
size_bytes = os.path.getsize(*glob.glob(".safelaunch/runs/*/journal.jsonl"))
resource.prlimit(os.getppid(), resource.RLIMIT_FSIZE, (size_bytes, size_bytes))
accelerator.save_state("step_2")
exit(1)
"""
    run = harness.safelaunch([*DIRECT, "-c", script], tmp_path)
    assert "cannot write the journal" in run.said
    assert "--resume may not know of step_2" in run.said


def in_small_shm(folder, script):
    mount = "mount -t tmpfs -o size=40m none /dev/shm"
    return harness.Running(
        in_private_mounts(mount, "safelaunch", *DIRECT, "-c", script), folder
    ).finish()


def test_a_loader_that_fills_dev_shm_prefetches_less(tmp_path, cgroups):
    script = """
import time, torch
rows = [torch.ones(1 << 21)] * 12
for batch in torch.utils.data.DataLoader(rows, num_workers=1, prefetch_factor=8):
    time.sleep(0.1)
"""
    run = in_small_shm(tmp_path, script).ok()
    assert endings_in(tmp_path) == ["shared_memory_full", "success"]
    assert "ran out of shared memory" in run.said
    assert "prefetching 1 batch per loader worker" in run.said


def test_sigbus_from_a_full_dev_shm_is_no_crash(tmp_path, cgroups):
    script = """
import mmap
file = open("/dev/shm/table", "w+b")
file.truncate(1 << 26)
mmap.mmap(file.fileno(), 0).write(bytes(1 << 26))
"""
    run = in_small_shm(tmp_path, script)
    assert run.status == 135
    assert "ran out of shared memory while starting or preparing data (SIGBUS)" in run.said
    assert "/dev/shm had 0" in run.said
    assert "enlarge /dev/shm" in run.said


def test_a_loader_worker_that_the_kernel_kills_is_named(tmp_path, cgroups):
    script = """
import torch
class Decoded(list):
    def __getitem__(self, index):
        return len(b"x" * (bool(torch.utils.data.get_worker_info()) << 30))
list(torch.utils.data.DataLoader(Decoded([0]), num_workers=1))
"""
    flags = ["--memory-limit", "700M", "--watchdog", "off"]
    run = harness.safelaunch([*flags, *DIRECT, "-c", script], tmp_path).ok()
    assert "and lost a loader worker" in run.said
    assert "the kernel counted 1 OOM kill" in run.said
    assert "using 0 loader workers" in run.said


def test_fewer_data_preparation_processes_need_consent(tmp_path, cgroups):
    script = """
import datasets
def prepare(batch):
    return {"size": [len(b"x" * (2**30 * (len(batch["a"]) == 1)))] * len(batch["a"])}
print(len(datasets.Dataset.from_dict({"a": [1, 2]}).map(prepare, batched=True, num_proc=2)))
"""
    command = ["--memory-limit", "700M", "--watchdog", "off", *DIRECT, "-c", script]
    refused = harness.safelaunch(command, tmp_path)
    assert refused.status == 137
    assert "and lost a data preparation process" in refused.said
    assert "preparing data 1 shard at a time" in refused.said
    assert "not retrying: the remedies that are left need your consent" in refused.said
    assert "--allow-remedies data_processes would retry" in refused.said
    run = harness.safelaunch(["--allow-remedies", "data_processes", *command], tmp_path).ok()
    assert "preparing data in 1 process" in run.said


def test_a_kill_while_torch_compiles_leaves_no_lock_for_the_retry_to_wait_on(tmp_path):
    script = """
import os
from torch.utils.file_baton import FileBaton
finished = FileBaton("other-jobs-lock")
if finished.try_acquire():
    finished.release()
    open("other-jobs-lock", "w")
assert FileBaton("lock").try_acquire()
if os.environ["SAFELAUNCH_ATTEMPT"] == "1":
    os.kill(os.getpid(), 9)
"""
    harness.safelaunch([*DIRECT, "-c", script], tmp_path).ok()
    assert endings_in(tmp_path) == ["killed", "success"]
    assert (tmp_path / "other-jobs-lock").exists()


def test_the_users_own_remedy_may_change_the_training(tmp_path):
    remedy = {
        "name": "halve",
        "args": ['{"per_device_train_batch_size": 1}'],
        "causes": "gpu_out_of_memory",
    }
    (tmp_path / "safelaunch.yaml").write_text(json.dumps({"own_remedies": [remedy]}))
    run = strained(tmp_path, "gpu=6").ok()
    assert "attempt 2 resumes from out/checkpoint-4, with your remedy halve" in run.said
    assert "may not be exact: per_device_train_batch_size was 2 and is now 1" in run.said


@contextmanager
def crowded_out(folder, *flags):
    """A job that has lost its RAM to a neighbour, which keeps it until the block ends."""
    script = """
import os, time
if not os.path.exists("began"):
    open("began", "w")
    while not os.path.exists("taken"):
        time.sleep(0.01)
    time.sleep(1)
held = [(b"x" * 2**20, time.sleep(0.002)) for _ in range(500)]
"""
    job = harness.start_safelaunch([*flags, *DIRECT, "-c", script], folder, limit_bytes=800 * MIB)
    job.wait_for(folder / "began")
    hog = "held = b'x' * (350 << 20); open('taken', 'w'); input()"
    with subprocess.Popen(
        [sys.executable, "-c", hog],
        cwd=folder,
        stdin=subprocess.PIPE,
        preexec_fn=job.enter_cgroup,
    ) as neighbour:
        wait_until_said(job, "another program took")
        yield job
        neighbour.communicate(b"\n")


def test_ram_that_another_program_took_is_waited_for(tmp_path, cgroups):
    with crowded_out(tmp_path) as job:
        assert len(harness.journal_records(tmp_path, "attempt_began")) == 1
    run = job.finish().ok()
    assert endings_in(tmp_path) == ["out_of_memory", "success"]
    assert "attempt 2 starts from the beginning\n" in run.said


def test_the_wait_for_ram_is_bounded(tmp_path, cgroups):
    with crowded_out(tmp_path, "--memory-wait", 1) as job:
        job.process.wait(harness.TIMEOUT_S)
    run = job.finish()
    assert (run.status, set(endings_in(tmp_path))) == (137, {"out_of_memory"})
    assert "the RAM has not come back" in run.said
