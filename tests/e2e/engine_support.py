"""Running the engines' job, and following its host RAM from phase to phase."""

import hashlib
import json
import os
import select
import shutil
import socket
import sys
import tempfile
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from safelaunch.host.files import read_counters
from safelaunch.protocol.training import state_file_name
from tests import harness

TRAIN = harness.JOBS / "engine_train.py"
OFFLOAD = {"offload_optimizer": {"device": "cpu"}, "offload_param": {"device": "cpu"}}
# Gathered weights are GPU memory on a GPU. On the CPU they would hide every other spike.
FEW_LIVE_WEIGHTS = {
    "stage3_max_live_parameters": 0,
    "stage3_max_reuse_distance": 0,
    "stage3_prefetch_bucket_size": 0,
}
# What a step frees is GPU memory too. Left in glibc's heap, it would absorb a spike or add to it.
EXACT_MALLOC = {"MALLOC_MMAP_THRESHOLD_": 128 << 10}
# What no resume reads, unless it is there.
SPARE = {"README.md", "zero_to_fp32.py", "zero_to_torch.py", "training_args.bin", "config.json"}
SPARE |= {"generation_config.json", "adapter_config.json"}
SPARE |= {"model.safetensors", "adapter_model.safetensors"}
# The journal vouches for these.
SPARE |= {state_file_name(rank, is_addition) for rank in (0, 1) for is_addition in (False, True)}
_SAMPLE_EVERY_S = 0.004
_SURVEY_EVERY_S = 0.1
# Starts safelaunch with remedies in force, since few of them can be earned without a GPU.
_WITH_REMEDIES = """
import json, sys
from safelaunch.cli.main import main
from safelaunch.plan.planner import Planner
remedies = dict.fromkeys(json.loads(sys.argv.pop(1)), 1)
Planner.check = lambda _: remedies
sys.exit(main())
"""


def launcher_with(remedies):
    return [sys.executable, "-c", _WITH_REMEDIES, json.dumps(remedies)]


def words(engine, output, *flags, **options):
    """One training, as the job's arguments."""
    harness.require(shutil.which("g++") or not engine.startswith("deepspeed"), "g++")
    result = [engine, output, *flags]
    for name, value in options.items():
        result += [
            f"--{name.replace('_', '-')}",
            json.dumps(value) if isinstance(value, dict) else value,
        ]
    return result


def in_one_launch(trainings):
    return [word for training in trainings for word in ("+", *training)][1:]


def llama(size):
    folder = harness.CACHE / f"loading-llama-{size}"
    if not (folder / "config.json").exists():
        harness.CACHE.mkdir(parents=True, exist_ok=True)
        draft = tempfile.mkdtemp(dir=harness.CACHE)
        harness.run([sys.executable, harness.JOBS / "loading_models.py", size, draft], ".").ok()
        try:
            os.rename(draft, folder)
        except OSError:  # another worker was first
            shutil.rmtree(draft)
    return folder


def result_of(output):
    return json.loads((output / "result.json").read_text())


def model_files(folder):
    """Each file's digest. The training arguments hold the output folder and the launch's port."""
    files = [
        path for path in folder.iterdir() if path.is_file() and path.name != "training_args.bin"
    ]
    assert any(path.suffix == ".safetensors" for path in files), files
    return {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in files}


def damaged_in_turn(checkpoint):
    """Yields each file's name and its damage, while that file alone is damaged."""
    for path in sorted(path for path in checkpoint.rglob("*") if path.is_file()):
        whole, name = path.read_bytes(), str(path.relative_to(checkpoint))
        for size_bytes in (len(whole) - 2, len(whole) // 2, 0):
            os.truncate(path, size_bytes)
            yield name, size_bytes
        path.unlink()
        yield name, "removed"
        path.write_bytes(whole)


@dataclass
class Stretch:
    phase: str
    start_bytes: int
    peak_bytes: int
    began_s: float
    began_cpu_s: float
    duration_s: float = 0.0
    cpu_s: float = 0.0  # of all the job's processes
    end_bytes: int = 0


@dataclass
class Watched:
    result: harness.Result
    stretches: list[Stretch]

    def of(self, phase):
        return [each for each in self.stretches if each.phase == phase]

    def peak_bytes(self, *phases):
        return max(each.peak_bytes for each in self.stretches if each.phase in phases)

    @property
    def last_phase(self):
        return self.stretches[-1].phase


def _cpu_s(pid):
    total_s = 0.0
    with suppress(psutil.Error):
        top = psutil.Process(pid)
        for process in (top, *top.children(recursive=True)):
            total_s += sum(process.cpu_times()[:4])  # with the children that have ended
    return total_s


class _Meter:
    """Reads group by group: a parent's total can lag its busy child's, and miss a spike."""

    def __init__(self, group):
        self._group, self._surveyed_s = group, 0.0

    def used_bytes(self, may_be_quick):
        """Quick is as cheap as one group, so that watching slows no launcher more than another."""
        group = self._group
        if not may_be_quick or time.monotonic() - self._surveyed_s > _SURVEY_EVERY_S:
            self._surveyed_s = time.monotonic()
            self._inner = [
                group.child(path.parent.name) for path in group.path.glob("*/memory.stat")
            ]
            own = read_counters(group.path / "memory.stat") if group.version == 1 else {}
            self._own_bytes = own.get("rss", 0) + own.get("shmem", 0)
        if not self._inner:
            return group.used_bytes()
        return self._own_bytes + sum(each.used_bytes() for each in self._inner)


def _follow(listener, job, stretches, is_over):
    sockets, meter = [listener], _Meter(job._cgroup.group)
    while not is_over.is_set():
        ready = select.select(sockets, [], [], _SAMPLE_EVERY_S)[0]
        used_bytes, now_s = meter.used_bytes(may_be_quick=not ready), time.monotonic()
        if stretches:
            stretches[-1].peak_bytes = max(stretches[-1].peak_bytes, used_bytes)
        for each in ready:
            if each is listener:
                sockets.append(listener.accept()[0])
            elif phase := each.recv(64).decode():
                cpu_s = _cpu_s(job.process.pid)
                for last in stretches[-1:]:
                    last.duration_s, last.cpu_s = now_s - last.began_s, cpu_s - last.began_cpu_s
                    last.end_bytes = used_bytes
                stretches.append(Stretch(phase, used_bytes, used_bytes, time.monotonic(), cpu_s))
                each.sendall(b".")
            else:
                sockets.remove(each)
                each.close()


def watch(argv, cwd, env=None, **options):
    """Runs any launcher's command, or safelaunch's, in a cgroup."""
    Path(cwd).mkdir(exist_ok=True)
    stretches, is_over = [], threading.Event()
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"{folder}/phases")
        listener.listen()
        env = {"PHASE_SOCKET": f"{folder}/phases"} | (env or {})
        job = harness.Running(argv, cwd, env=env, **options)
        follower = threading.Thread(target=_follow, args=(listener, job, stretches, is_over))
        follower.start()
        try:
            job.process.wait(harness.TIMEOUT_S)
        finally:
            is_over.set()
            follower.join()
        return Watched(job.finish(expect_clean=argv[0] == "safelaunch"), stretches)
