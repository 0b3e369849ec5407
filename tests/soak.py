"""Seeded faults at random moments: `python -m tests.soak [STAND_IN_FAULTS REAL_FAULTS [SEED]]`.

It mounts a small disk, so it runs in a mount namespace of its own, which needs root.
"""

import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import psutil

from tests import harness
from tests.e2e.support import DIRECT, result_in, strain_job

FAULTS = ("rank", "rank", "worker", "launcher", "supervisor", "sigterm", "torn file", "full disk")
FOREIGN_FILES = (
    "model_{step}.safetensors",
    "optimizer.bin",
    "latest",
    "epoch_{step}/model.safetensors",
    "iter{step}/random_states_0.pkl",
    "old/checkpoint-{step}/optimizer.pt",
    "../out.set-aside/step_{step}/notes.txt",
    "../out.set-aside/checkpoint-{step}/optimizer.pt",
)
FAULTS_PER_RUN = 10
SAVE_EVERY_STEPS = 4
STEPS = 30 * SAVE_EVERY_STEPS


@dataclass(frozen=True)
class Trainer:
    name: str
    command: object  # gives the words after `safelaunch`
    undisturbed: object
    step_s: float


def stand_in():
    script = [harness.JOBS / "soak_stand_in.py", "--steps", STEPS]
    return Trainer("the stand-in", lambda: [*DIRECT, *script], lambda: ["python", *script], 0.05)


def real():
    script = strain_job(
        output_dir="disk/out", max_steps=STEPS, save_total_limit=1, dataloader_num_workers=1
    )

    def command():
        return [*harness.ddp_flags(2), *script]

    return Trainer("real training", command, lambda: ["accelerate", "launch", *command()], 0.2)


class Run:
    def __init__(self, trainer, folder, chance):
        self.trainer, self.folder, self.chance = trainer, folder, chance
        self.done = Counter()
        self.torn_at = set()  # places in the list of steps where we spoiled a checkpoint
        self.said = []
        self.planted = {}
        self.plant()
        self.launch()

    def plant(self):
        """Files of the user's, under the names of checkpoints' parts, where no rotation reaches."""
        out = self.folder / "disk/out"
        for name in self.chance.sample(FOREIGN_FILES, 3):
            path = out / name.format(step=self.chance.randrange(1, STEPS))
            path.parent.mkdir(parents=True, exist_ok=True)
            self.planted[path] = self.chance.randbytes(100)
            path.write_bytes(self.planted[path])

    def check_planted_files(self):
        found = {path: path.is_file() and path.read_bytes() for path in self.planted}
        assert found == self.planted, [path for path in found if found[path] != self.planted[path]]

    def launch(self):
        flags = ["--state-dir", "disk/state", "--retries", 2 * FAULTS_PER_RUN]
        self.job = harness.start_safelaunch([*flags, *self.trainer.command()], self.folder)

    def steps(self):
        with suppress(FileNotFoundError):
            return list(map(int, (self.folder / "steps").read_text().split()))
        return []

    def has_ended(self):
        return self.job.process.poll() is not None

    def finish(self):
        result = self.job.finish()  # fails if anything is left behind
        self.said.append(result.said)
        return result

    def wait_for_steps(self, count):
        wanted = len(self.steps()) + count
        harness.wait_until(lambda: len(self.steps()) >= wanted or self.has_ended(), "steps")

    def victims(self, kind):
        roles = {}
        for process in self.job.processes():
            with suppress(psutil.Error):
                if "RANK" in process.environ() and "rm" not in process.cmdline():
                    roles[process] = "worker" if "RANK" in process.parent().environ() else "rank"
                elif process.ppid() == self.job.process.pid and "janitor" not in process.cmdline():
                    roles[process] = "launcher"
        return [process for process, role in roles.items() if role == kind]

    def kill(self, kind):
        with suppress(IndexError, psutil.Error):
            self.chance.choice(self.victims(kind)).kill()
            return True
        return False

    def tear(self):
        self.job.process.kill()
        self.finish()
        files = (path for path in self.folder.glob("disk/out/*/*") if path not in self.planted)
        files = sorted(path for path in files if path.is_file() and path.stat().st_size)
        if files:
            path = self.chance.choice(files)
            os.truncate(path, self.chance.randrange(path.stat().st_size))
            self.torn_at.add(len(self.steps()))
        self.launch()
        return bool(files)

    def fill_disk(self):
        filler = self.folder / "disk/filler"
        with open(filler, "wb", buffering=0) as file, suppress(OSError):
            while True:
                file.write(bytes(1 << 20))
        self.wait_for_steps(3 * SAVE_EVERY_STEPS)  # rotation may free enough for it to go on
        filler.unlink()
        return True

    def inject(self, kind):
        """Whether the fault found something to strike."""
        if kind in ("supervisor", "sigterm"):
            self.job.process.send_signal(signal.SIGTERM if kind == "sigterm" else signal.SIGKILL)
            self.job.process.wait()
            return True
        if kind == "torn file":
            return self.tear()
        return self.fill_disk() if kind == "full disk" else self.kill(kind)

    def go(self, faults):
        while True:
            is_early = self.chance.random() < 0.15 and self.done.total() < faults
            self.wait_for_steps(0 if is_early else self.chance.randint(3, 12))
            time.sleep(self.chance.uniform(0, self.trainer.step_s * (5 if is_early else 1)))
            if self.has_ended():
                if (result := self.finish()).status == 0:
                    return
                assert result.status in (-9, -15, 143) or "out of disk space" in result.said, (
                    result.stderr[-4000:]
                )
                self.launch()
            elif self.done.total() < faults and self.steps()[-1:] < [STEPS - 20]:
                self.check_planted_files()
                self.plant()
                kind = self.chance.choice(FAULTS)
                self.done[kind] += self.inject(kind)

    def check_no_checkpoint_was_lost(self):
        for place, (before, after) in enumerate(pairwise(self.steps()), 1):
            # A save is certain once the step after it has been taken, which takes both ranks.
            certain = (before - 2) // SAVE_EVERY_STEPS * SAVE_EVERY_STEPS
            assert after <= before + 2, f"steps {before} to {after} were skipped"
            assert after > certain or place in self.torn_at, f"went back from {before} to {after}"


def soak(trainer, faults, seed):
    with tempfile.TemporaryDirectory() as folder:
        harness.run(trainer.undisturbed(), folder).ok()
        expected = result_in(Path(folder))
    done, runs = Counter(), 0
    while done.total() < faults:
        runs += 1
        with tempfile.TemporaryDirectory() as name:
            disk = Path(name, "disk")
            disk.mkdir()
            subprocess.run(["mount", "-t", "tmpfs", "-o", "size=96m", "none", disk], check=True)
            run = Run(trainer, Path(name), random.Random(f"{seed} {runs}"))
            try:
                run.go(min(FAULTS_PER_RUN, faults - done.total()))
                assert result_in(run.folder) == expected
                run.check_no_checkpoint_was_lost()
                run.check_planted_files()
                assert not [*disk.glob("**/.kept-*"), *disk.glob("**/kept/*")]
            except AssertionError:
                print(f"run {runs} of seed {seed}", run.done, run.steps(), *run.said, sep="\n")
                raise
            finally:
                run.job.close()
                subprocess.run(["umount", disk], check=True)
            done += run.done
    print(
        f"{trainer.name}: {done.total()} faults in {runs} runs, with the right weights and files"
        f"\n  {dict(done)}"
    )


def main(stand_in_faults=170, real_faults=30, seed=0):
    for trainer, faults in ((stand_in, stand_in_faults), (real, real_faults)):
        if faults:
            soak(trainer(), faults, seed)


if __name__ == "__main__":
    if not os.environ.get("SOAK_HAS_OWN_MOUNTS"):
        unshare = ["unshare", "--mount", "--propagation", "private"]
        command = [*unshare, sys.executable, "-m", "tests.soak", *sys.argv[1:]]
        os.execvpe(command[0], command, os.environ | {"SOAK_HAS_OWN_MOUNTS": "1"})
    main(*map(int, sys.argv[1:]))
