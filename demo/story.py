"""Two jobs that are cut short, each under accelerate and under safelaunch, and what that costs.

Both scripts print each step that they have taken. The counts come from those lines.
"""

import filecmp
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from safelaunch.host.processes import memory_of
from safelaunch.memory.cgroups.job import JobCgroup
from safelaunch.sizes import MIB

HERE = Path(__file__).resolve().parent
SHORT_BY_BYTES = 300 * MIB  # a third of what the Trainer job leaks
PREEMPTED_AT_STEP = 27
ONE_MACHINE = ["--num_machines", "1", "--mixed_precision", "no", "--dynamo_backend", "no"]
ENVIRONMENT = os.environ | {
    "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "PYTHONWARNINGS": "ignore",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
}


def trainer_job(output_folder: str) -> list[str]:
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = listener.getsockname()[1]
    flags = f"--multi_gpu --num_processes 2 --main_process_port {port}"
    script_args = f"--model_name_or_path model --output_dir {output_folder}"
    return [*flags.split(), *ONE_MACHINE, "train.py", *script_args.split()]


def loop_job(weights_file: str) -> list[str]:
    return ["--num_processes", "1", *ONE_MACHINE, "loop.py", weights_file]


def steps_in(output: str) -> list[int]:
    return [int(step) for step in re.findall(r"step (\d+)$", output, re.MULTILINE)]


def make_cgroup(limit_bytes: int) -> JobCgroup | None:
    try:
        return JobCgroup.create(f"demo-{os.getpid()}", limit_bytes)
    except OSError:
        return None


def tree_memory(root: psutil.Process) -> dict[psutil.Process, int]:
    usages = {each: memory_of(each.pid) for each in (root, *root.children(recursive=True))}
    return {each: usage.anonymous_bytes + usage.shared_bytes for each, usage in usages.items()}


def run_plain(output_folder: str, limit_bytes: int = 1 << 60) -> tuple[int, int, str]:
    """The exit status, the peak in bytes, and the output."""
    cgroup = make_cgroup(limit_bytes)
    peak_bytes = 0
    with tempfile.TemporaryFile("w+") as log:
        launcher = psutil.Popen(
            ["accelerate", "launch", *trainer_job(output_folder)],
            env=ENVIRONMENT,
            stdout=log,
            stderr=log,
            preexec_fn=cgroup.join if cgroup else None,
        )
        try:
            while launcher.poll() is None:
                with suppress(psutil.Error):
                    memory = tree_memory(launcher)
                    if cgroup is None and peak_bytes <= limit_bytes < sum(memory.values()):
                        print("   (no right to make a cgroup: the demo stands in for the kernel)")
                        max(memory, key=lambda each: memory[each]).kill()
                    peak_bytes = max(peak_bytes, sum(memory.values()))
                time.sleep(0.02)
        finally:
            if cgroup:
                cgroup.remove()
        log.seek(0)
        return launcher.returncode, peak_bytes, log.read()


def run(command: list[str], preempt_at_step: int | None = None) -> tuple[int, list[int]]:
    """The exit status, and the steps taken. The command's stderr is ours."""
    steps: list[int] = []
    with psutil.Popen(command, env=ENVIRONMENT, stdout=subprocess.PIPE, text=True) as launcher:
        for line in launcher.stdout:
            steps += steps_in(line)
            if steps_in(line) == [preempt_at_step]:
                for process in (launcher, *launcher.children(recursive=True)):  # as Slurm does
                    with suppress(psutil.Error):
                        process.send_signal(signal.SIGTERM)
    return launcher.returncode, steps


def judge(steps: list[int], all_steps: list[int], weights: str, expected_weights: str) -> bool:
    """Says how a run under safelaunch compares with an undisturbed one. Whether they are alike."""
    lost = len(steps) - len(set(steps))
    is_same = Path(weights).exists() and filecmp.cmp(weights, expected_weights, shallow=False)
    verdict = "those of an undisturbed run, bit for bit" if is_same else "NOT the expected ones"
    print(f"   it took {len(steps)} steps for a training of {len(all_steps)}: {lost} steps lost")
    print(f"   the weights are {verdict}")
    return is_same and steps == all_steps


def run_out_of_ram() -> bool:
    print("1. A Trainer script on two ranks leaks host RAM. It saves every 20 steps.")
    make_model = [sys.executable, HERE / "make_model.py", "model"]
    subprocess.run(make_model, check=True, env=ENVIRONMENT, stdout=subprocess.DEVNULL)

    print("\n   With all the RAM it wants: accelerate launch ... train.py")
    status, peak_bytes, log = run_plain("undisturbed")
    if status != 0:
        print(log)
        return False
    all_steps, limit_mib = steps_in(log), (peak_bytes - SHORT_BY_BYTES) // MIB
    print(f"   it takes {len(all_steps)} steps, and peaks at {peak_bytes // MIB} MiB")

    print(f"\n   With {limit_mib} MiB: accelerate launch ... train.py")
    status, _, log = run_plain("plain", limit_mib * MIB)
    if not (death := re.search(r"exitcode: -9", log)):
        print(log)
        return False
    reached = len(steps_in(log))
    saves = Path("plain").glob("checkpoint-*/trainer_state.json")
    saved = max((int(each.parent.name.removeprefix("checkpoint-")) for each in saves), default=0)
    print(f"   it exits {status} after step {reached}, saying {death[0]!r}")
    print(f"   its last save is of step {saved}: {reached - saved} steps lost")

    print(f"\n   With {limit_mib} MiB: safelaunch --memory-limit {limit_mib}M ... train.py")
    status, steps = run(["safelaunch", "--memory-limit", f"{limit_mib}M", *trainer_job("out")])
    is_alike = judge(steps, all_steps, "out/model.safetensors", "undisturbed/model.safetensors")
    return is_alike and status == 0


def preempt_and_run_again(command: list[str]) -> tuple[int, list[int], list[int]]:
    """The last exit status, and the steps of each launch."""
    _, before = run(command, PREEMPTED_AT_STEP)
    print(f"   SIGTERM ends it after step {len(before)}. The same command again:")
    status, after = run(command)
    print(f"   it exits {status}, having begun with step {min(after, default=None)}")
    return status, before, after


def preempt_a_loop() -> bool:
    print("\n2. A hand-written loop with no checkpoint code is preempted.")

    print("\n   accelerate launch ... loop.py")
    _, before, all_steps = preempt_and_run_again(["accelerate", "launch", *loop_job("plain.bin")])
    taken, lost = len(before + all_steps), len(set(before) & set(all_steps))
    print(f"   it took {taken} steps for a training of {len(all_steps)}: {lost} steps lost")

    print("\n   safelaunch ... loop.py")
    status, before, after = preempt_and_run_again(["safelaunch", *loop_job("ours.bin")])
    is_alike = judge(before + after, all_steps, "ours.bin", "plain.bin")
    return is_alike and status == 0 and bool(after)


def main() -> int:
    for script in ("train.py", "loop.py"):
        shutil.copy(HERE / script, script)
    return 0 if all([run_out_of_ram(), preempt_a_loop()]) else 1


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)
    with tempfile.TemporaryDirectory(prefix="demo-") as folder:
        os.chdir(folder)
        sys.exit(main())
