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
from dataclasses import dataclass
from pathlib import Path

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
_SAMPLE_EVERY_S = 0.004


def words(engine, output, *flags, **options):
    """One training, as the job's arguments."""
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


@dataclass
class Stretch:
    phase: str
    start_bytes: int
    peak_bytes: int
    began_s: float
    duration_s: float = 0.0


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


def _follow(listener, group, stretches, is_over):
    sockets = [listener]
    while not is_over.is_set():
        ready = select.select(sockets, [], [], _SAMPLE_EVERY_S)[0]
        used_bytes, now_s = group.used_bytes(), time.monotonic()
        if stretches:
            stretches[-1].peak_bytes = max(stretches[-1].peak_bytes, used_bytes)
        for each in ready:
            if each is listener:
                sockets.append(listener.accept()[0])
            elif phase := each.recv(64).decode():
                if stretches:
                    stretches[-1].duration_s = now_s - stretches[-1].began_s
                stretches.append(Stretch(phase, used_bytes, used_bytes, now_s))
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
        follower = threading.Thread(
            target=_follow, args=(listener, job._cgroup.group, stretches, is_over)
        )
        follower.start()
        try:
            job.process.wait(harness.TIMEOUT_S)
        finally:
            is_over.set()
            follower.join()
        return Watched(job.finish(expect_clean=argv[0] == "safelaunch"), stretches)
