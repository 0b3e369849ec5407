"""What NCCL and CUDA are documented to do to a rank, imitated in real processes.

A CUDA sync spins in native code, where no Python handler runs. NCCL's watchdog is a thread with no
Python state: it notes the error, sleeps, frees the waiting rank, and then aborts the process.
"""

import sys

import pytest

from tests import harness
from tests.e2e.support import DIRECT, endings_in

RANK = """
import _thread, ctypes, datetime, os, pathlib, signal, time
from safelaunch.agent.link import link
from safelaunch.protocol import Phase

rank, libc = int(os.environ.get("RANK", 0)), ctypes.CDLL(None)

def cuda_sync():
    lock = ctypes.create_string_buffer(8)
    libc.pthread_spin_init(lock, 0)
    libc.pthread_spin_lock(lock)
    libc.pthread_spin_lock(lock)

def aborted_by_the_watchdog():
    thread = ctypes.c_ulong()
    libc.pthread_create(ctypes.byref(thread), None, libc.abort, None)
    libc.pthread_join(thread, None)

def stuck_in_a_save():
    link.enter(Phase.SAVE, 1)
    signal.pause()
"""
BOTH_RANKS = "for r in 0 1; do RANK=$r LOCAL_RANK=$r WORLD_SIZE=2 python rank.py & done; wait"


def launch(folder, script, *command):
    (folder / "rank.py").write_text(RANK + script)
    return harness.safelaunch(["--retries=0", "--grace-period=0", *command], folder)


def launch_one(folder, script):
    return launch(folder, script, "--launcher=none", "env", "LOCAL_RANK=0", "python", "rank.py")


def test_peers_that_spin_in_the_next_step_do_not_hide_a_stuck_save(tmp_path):
    script = "link.enter(Phase.TRAIN, 1)\ncuda_sync() if rank else stuck_in_a_save()"
    run = launch(tmp_path, script, "--stall-timeout=3", "--launcher=none", "sh", "-c", BOTH_RANKS)
    assert endings_in(tmp_path) == ["stalled"]
    assert "in stuck_in_a_save" in run.said
    assert "in cuda_sync" in run.said


ONLY_ONE_COMES = """
signal.signal(signal.SIGALRM, lambda *_: link.beat())  # a slow import is not the hang
signal.setitimer(signal.ITIMER_REAL, 0.1, 0.1)
import torch, torch.distributed as dist
dist.init_process_group("gloo", store=dist.FileStore("store", 2), rank=rank, world_size=2)
dist.barrier()
signal.setitimer(signal.ITIMER_REAL, 0)
if rank == 1:
    stuck_in_a_save()
link.enter(Phase.SAVE, 1)
work = dist.all_reduce(torch.ones(1), async_op=True)
cuda_sync()
"""


def test_of_two_ranks_in_no_collective_the_one_that_has_started_fewer_is_blamed(tmp_path):
    flags = ["--stall-timeout=3", "--launcher=none", "sh", "-c", BOTH_RANKS]
    run = launch(tmp_path, ONLY_ONE_COMES, *flags)
    assert endings_in(tmp_path) == ["stalled"]
    assert "rank 1 is the odd one out, with fewer collectives started" in run.said
    assert "rank 1 hung while saving" in run.said


FREED_AND_THEN_ABORTED = """
from safelaunch.protocol import Proceed
from safelaunch.protocol.process import Uses
link.tell(Uses({"collective_timeout_s": 2}))
link.enter(Phase.TRAIN, 1)
time.sleep(4)
link.enter(Phase.EVALUATE, 2)  # a new phase has the supervisor look at the progress at once
link.ask(Proceed(), Proceed)
aborted_by_the_watchdog()
"""


def test_a_late_step_does_not_turn_a_timeout_into_a_crash_and_the_stack_is_shown(tmp_path):
    run = launch_one(tmp_path, FREED_AND_THEN_ABORTED)
    assert endings_in(tmp_path) == ["collective_timeout"]
    assert "rank 0 was aborted, probably for waiting too long" in run.said
    assert "in aborted_by_the_watchdog" in run.said


def test_a_crash_in_a_python_thread_shows_that_thread(tmp_path):
    script = (
        "def decode():\n  ctypes.string_at(0)\n_thread.start_new_thread(decode, ())\ncuda_sync()"
    )
    run = launch_one(tmp_path, script)
    assert endings_in(tmp_path) == ["crash"]
    assert "in decode" in run.said


WATCHDOG_FINDS = """
import torch, torch.distributed as dist
errors = torch._C._distributed_c10d.ErrorType
dist.ProcessGroupGloo.get_error = lambda _: errors.{error}
threads = _thread._count()
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
link.enter(Phase.TRAIN, 1)
for count in (threads + 1, threads):  # ours ends once it has reported
    while _thread._count() != count:
        time.sleep(0.01)
aborted_by_the_watchdog()
"""


@pytest.mark.parametrize(
    "error, cause, said",
    [
        ("TIMEOUT", "collective_timeout", "rank 0 timed out waiting for the other ranks"),
        ("COMM_ERROR", "device_fault", "rank 0 met a fault of a GPU or its network"),
    ],
)
def test_the_error_that_the_watchdog_noted_names_the_cause(tmp_path, error, cause, said):
    run = launch_one(tmp_path, WATCHDOG_FINDS.format(error=error))
    assert endings_in(tmp_path) == [cause]
    assert said in run.said
    assert "did not come" not in run.said


# This build has no NCCL, so each group fails, but only after torch has chosen its timeout.
TIMEOUTS = """
import contextlib, torch, torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
c10d.default_pg_nccl_timeout = datetime.timedelta(minutes=10)
dist.Backend.default_device_backend_map["cpu"] = "nccl"
link.tell = lambda message: print(*getattr(message, "amounts", {}).values(), end=" ")
for options in ({"device_id": torch.device("cpu")}, {"backend": "cuda:nccl,cpu:gloo"}):
    with contextlib.suppress(RuntimeError, ValueError):
        dist.init_process_group(store=dist.HashStore(), rank=0, world_size=1, **options)
link.adjustments["collective_timeout"] = 7200
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
print(dist.new_group()._get_backend(torch.device("cpu")).options._timeout.seconds)
"""


def test_the_timeout_is_the_one_that_torch_chose(tmp_path):
    run = launch(tmp_path, TIMEOUTS, *DIRECT, "rank.py").ok()
    assert run.stdout.split() == ["600", "1800", "7200", "7200", "7200"]


PEER_FAILS = """
from safelaunch.agent.process.signals import intercept_save_signals
from safelaunch.protocol.emergency import CanSave
intercept_save_signals()
link.enter(Phase.TRAIN, 1)
if {can_save}:
    link.tell(CanSave(9, 1, 1))
    while not link.slot.defers_signals:
        time.sleep(0.01)
if rank == 0:
    open("syncing", "w")
    cuda_sync()
while not os.path.exists("syncing"):
    time.sleep(0.01)
raise KeyError
"""


@pytest.mark.parametrize("can_save", [True, False])
def test_the_launcher_does_not_wait_for_a_rank_that_is_in_a_sync(tmp_path, can_save):
    torchrun = ["--launcher=torchrun", "--nproc-per-node=2", f"--master-port={harness.free_port()}"]
    run = launch(tmp_path, PEER_FAILS.format(can_save=can_save), *torchrun, "rank.py")
    assert "closing signal SIGTERM" in run.stderr
    assert "Unable to shutdown process" not in run.stderr  # as it says after its 30 s
    assert endings_in(tmp_path) == ["script_error"]
    assert "rank 1 failed while training" in run.said


# A process in a driver takes no signal. Here SIGKILL is dropped on its way.
SURVIVES = """
import psutil
from safelaunch.ranks import tree
tree._KILL_WORTH_A_LINE_S = tree._KILL_TIMEOUT_S = 0.1
psutil.Process.send_signal = lambda *_: None
job = tree.ProcessTree()
print(job.start(["sleep", "600"], {}, lambda: None))
job.kill(print)
print("again")
job.kill(print)
"""


def test_a_process_that_survives_sigkill_is_named_and_waited_for_once(tmp_path):
    pid, *said, last = (
        harness.run([sys.executable, "-c", SURVIVES], tmp_path).ok().stdout.splitlines()
    )
    assert f"SIGKILL has not ended pid {pid} (sleep)" in said
    assert last == "again"
