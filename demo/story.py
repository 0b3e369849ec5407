"""One job, three times: undisturbed, then short of RAM under accelerate and under safelaunch."""

import filecmp
import os
import re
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
# The job needs 600 MiB less with two loader workers a rank than with four. Halfway is the limit.
SHORT_BY_BYTES = 300 * MIB
ENVIRONMENT = os.environ | {
    "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "PYTHONWARNINGS": "ignore",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
}


def job(output_folder: str) -> list[str]:
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = listener.getsockname()[1]
    flags = f"--multi_gpu --num_processes 2 --main_process_port {port}"
    flags += " --num_machines 1 --mixed_precision no --dynamo_backend no"
    script_args = f"--model_name_or_path model --output_dir {output_folder}"
    return [*flags.split(), "train.py", *script_args.split()]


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
            ["accelerate", "launch", *job(output_folder)],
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


def main() -> int:
    Path("train.py").write_bytes((HERE / "train.py").read_bytes())
    subprocess.run([sys.executable, HERE / "make_model.py", "model"], check=True, env=ENVIRONMENT)

    print("1. With all the RAM it wants: accelerate launch ... train.py")
    status, peak_bytes, log = run_plain("undisturbed")
    if status != 0:
        print(log)
        return 1
    limit_mib = (peak_bytes - SHORT_BY_BYTES) // MIB
    print(f"   it peaks at {peak_bytes // MIB} MiB")

    print(f"\n2. With {limit_mib} MiB: accelerate launch ... train.py")
    plain_status, _, log = run_plain("plain", limit_mib * MIB)
    death = re.search(r"exitcode: -9", log)
    print(f"   it exits {plain_status}, saying {death[0]!r}" if death else log)

    print(f"\n3. With {limit_mib} MiB: safelaunch --memory-limit {limit_mib}M ... train.py")
    command = ["safelaunch", "--memory-limit", f"{limit_mib}M", *job("out")]
    status = subprocess.call(command, env=ENVIRONMENT)
    weights = ("out/model.safetensors", "undisturbed/model.safetensors")
    is_same = status == 0 and filecmp.cmp(*weights, shallow=False)
    verdict = "those of the undisturbed run, bit for bit" if is_same else "NOT the expected ones"
    print(f"\n   it exits {status}, and the weights are {verdict}")
    return 0 if is_same and death else 1


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)
    with tempfile.TemporaryDirectory(prefix="demo-") as folder:
        os.chdir(folder)
        sys.exit(main())
