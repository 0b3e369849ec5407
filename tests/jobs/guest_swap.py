"""Swap on cgroup v2, with a disk at /scratch."""

from contextlib import contextmanager
from pathlib import Path

from guest_support import CGROUPS, KERNEL_KILLS, MIB, USER, Launch, cgroup, job, run_all, sh

from safelaunch.errors import UsageError
from safelaunch.memory.swap_file import check_place
from safelaunch.sizes import format_size

CAPPED = ["--memory-limit", "64M"]
SPIKE = job("spike", 100)
OWN_FILE = Path("/scratch/my swap.own")
LOOKS_LARGE = """
import os
group = open("/proc/self/cgroup").read().strip().removeprefix("0::")
print(open(f"/sys/fs/cgroup{group}/memory.swap.max").read(), flush=True)
os._exit(0)
model = AutoModel.from_pretrained(name).cuda()
Trainer(model, arguments).train()
"""


def swap_areas():
    return Path("/proc/swaps").read_text().splitlines()[1:]


def remove_swap(path):
    sh(f"swapoff {path}; rm {path}")


@contextmanager
def existing_swap():
    path = "/scratch/existing"
    sh(f"fallocate -l 256M {path}; chmod 600 {path}; mkswap -q {path}; swapon {path}")
    yield
    remove_swap(path)


def a_spike_is_killed_without_swap_and_the_printed_commands_mend_that():
    with cgroup("job", {"max": "100M"}) as group:
        run = Launch(SPIKE, group=group, env=KERNEL_KILLS).finish(status=137)
        assert run.kills == 1
        assert "of swap would carry the job over its save phase (a guess)" in run.said
        sh(run.said.partition("add it with: ")[2].splitlines()[0])
        run = Launch(SPIKE, group=group).finish()
        assert "of swap is open to it" in run.said
        assert (run.printed, run.kills) == ("survived 100\n", 0)
    remove_swap("/scratch/swapfile-1")


@existing_swap()
def under_a_cap_swap_is_a_remedy():
    with cgroup("user", owner=USER) as group:
        run = Launch([*CAPPED, *SPIKE], group=group, user=USER, env=KERNEL_KILLS).finish()
    assert "ran out of host RAM while saving" in run.said
    assert "attempt 2 starts from the beginning, letting the job use" in run.said
    assert (run.printed, run.kills) == ("survived 100\n", 1)


@existing_swap()
def swap_that_is_off_stays_off():
    run = Launch([*CAPPED, "--swap", "off", *SPIKE], env=KERNEL_KILLS).finish(status=137)
    assert run.kills == 1
    assert "allow it with --swap" in run.said


@existing_swap()
def a_foreseen_spike_has_its_swap_from_the_first_attempt():
    script = Path("/tmp/large.py")
    script.write_text(LOOKS_LARGE)
    flags = ["--params", "7B", "--assume-memory", "100G", "--memory-limit", "10G"]
    args = [*flags, "--launcher", "none", "python", script]
    run = Launch(args, env={"CUDA_VISIBLE_DEVICES": "0"}).finish()
    assert int(run.printed) > 1024 * MIB
    assert f"about {format_size(int(run.printed))} of swap would carry the job" in run.said


@existing_swap()
def training_that_lives_in_swap_is_named():
    run = Launch([*CAPPED, "--swap", "64M", *job("churn", 80)], env=KERNEL_KILLS)
    run.wait_for(lambda: "the job is living in swap" in run.said, "the warning").go().finish()


def a_swap_file_grows_until_it_carries_the_spike():
    args = [*CAPPED, "--swap-file", OWN_FILE, *job("spike", 150)]
    run = Launch(args, env=KERNEL_KILLS).finish()
    assert f"64 MiB of swap is open to it, from {OWN_FILE}" in run.said
    assert (run.printed, run.kills, swap_areas()) == ("survived 150\n", 1, [])


def a_swap_file_is_removed_after_a_crash():
    run = Launch(["--swap-file", OWN_FILE, "--swap", "32M", *job("wait")]).waiting()
    assert (len(swap_areas()), OWN_FILE.stat().st_size) == (1, 32 * MIB)
    assert OWN_FILE.stat().st_mode & 0o777 == 0o600
    header = sh(f"head -c 4096 '{OWN_FILE}' | base64 -w0")
    assert "it exists, and is left as it is" in refusal(OWN_FILE)
    run.process.kill()
    run.finish(status=-9)
    assert not swap_areas()

    sh(f"echo {header} | base64 -d > '{OWN_FILE}'")  # as after a power cut
    assert "the disk can spare" in refusal(OWN_FILE, 10_000 * MIB)
    assert not OWN_FILE.exists()


def refusal(path, size_bytes=None):
    try:
        return f"accepted {check_place(Path(path), size_bytes)}"
    except UsageError as error:
        return str(error)


def a_swap_file_is_refused_where_it_cannot_work():
    for path, kind in {"/dev/shm/s": "tmpfs", "/var/s": "overlay", "/exchange/s": "9p"}.items():
        assert f"is on {kind}, and swap needs a local disk" in refusal(path)
    sh("head -c 1M /dev/zero > /scratch/users; mkswap -q /scratch/users 2>/dev/null")
    sh("mkdir -m 777 /scratch/open")
    assert "other users can replace files in /scratch/open" in refusal("/scratch/open/s")
    assert "it exists" in refusal("/scratch/users")
    assert Path("/scratch/users").stat().st_size == MIB
    with cgroup("pod", {"swap.max": 0}) as group:
        run = Launch(["--swap-file", OWN_FILE, *SPIKE], group=group).finish(status=2)
    assert "pod/memory.swap.max allows this job no swap" in run.said
    assert not (run.folder / ".safelaunch").exists()


(CGROUPS / "cgroup.subtree_control").write_text("+memory")
run_all(
    a_spike_is_killed_without_swap_and_the_printed_commands_mend_that,
    a_swap_file_is_removed_after_a_crash,
    further=(
        under_a_cap_swap_is_a_remedy,
        swap_that_is_off_stays_off,
        a_foreseen_spike_has_its_swap_from_the_first_attempt,
        training_that_lives_in_swap_is_named,
        a_swap_file_grows_until_it_carries_the_spike,
        a_swap_file_is_refused_where_it_cannot_work,
    ),
)
