"""What every trainer goes through: a kill between two saves, one inside a save, a comparison."""

import hashlib
import json
import random
import shutil
from dataclasses import dataclass, field
from pathlib import Path

from safetensors import deserialize

from tests import harness
from tests.trainers.kills import Killer

_ENVIRONMENT = {
    "AXOLOTL_DO_NOT_TRACK": "1",
    "DO_NOT_TRACK": "1",
    "GRADIO_ANALYTICS_ENABLED": "False",
    "HF_DATASETS_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "WANDB_MODE": "disabled",
    "CUDA_VISIBLE_DEVICES": "",
    "PYTHONUNBUFFERED": "1",  # a kill waits for a line
}


def write_rows(path, count, *columns, words=6, **fixed):
    """JSON lines of the tiny model's words. `fixed` columns are functions of the row's number."""
    draw = random.Random(count)

    def row(number):
        texts = {
            name: "".join(f"w{draw.randrange(125)} " for _ in range(words)) for name in columns
        }
        return texts | {name: value_of(number) for name, value_of in fixed.items()}

    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row(number)) + "\n" for number in range(count)))
    return path


def flags(**values):
    return [word for name, value in values.items() for word in (f"--{name}", value)]


def trainer_arguments(ranks):
    """For 24 rows: three epochs of six steps."""
    return {
        "output_dir": "out",
        "per_device_train_batch_size": 2 // ranks,
        "gradient_accumulation_steps": 2,
        "num_train_epochs": 3,
        "learning_rate": 0.001,
        "logging_steps": 1,
        "save_steps": 4,
        "save_total_limit": 2,
        "use_cpu": True,
        "bf16": False,
        "report_to": "none",
    }


@dataclass(frozen=True)
class Trial:
    """Both kills are for a job that saves every four steps, and has six in an epoch."""

    root: Path
    command: list  # as typed without safelaunch
    ranks: int
    python: Path | None = None
    sole_script: str | None = None
    env: dict = field(default_factory=dict)
    inputs: Path | None = None  # copied into each run's working directory
    weights: str = "model.safetensors"
    at_step_6: str = "'epoch': '1'"
    torn_file: str = "checkpoint-12/optimizer.pt"
    at_step_18: str | None = None  # for a third kill

    def options(self, name, env=None):
        folder = self.root / name
        folder.mkdir()
        if self.inputs:
            shutil.copytree(self.inputs, folder, dirs_exist_ok=True)
        env = _ENVIRONMENT | {"HF_HOME": folder / "hf-home"} | self.env | (env or {})
        return {"cwd": folder, "env": env, "python": self.python}

    def weights_in(self, name, file=None):
        tensors = deserialize((self.root / name / "out" / (file or self.weights)).read_bytes())
        assert tensors
        return {key: hashlib.sha256(tensor["data"]).hexdigest() for key, tensor in tensors}

    def plain(self, name="undisturbed", *more_words):
        """The final weights, without safelaunch."""
        harness.run([*self.command, *more_words], **self.options(name)).ok()
        return self.weights_in(name)

    def our_words(self):
        is_accelerate = self.command[:2] == ["accelerate", "launch"]
        return self.command[2:] if is_accelerate else ["--launcher", "none", *self.command]

    def killed(self):
        """The final weights, and what safelaunch said."""
        options = self.options("ours")
        folder = options["cwd"]
        job = harness.start_safelaunch(self.our_words(), **options)
        try:
            killer = Killer(job, folder, self.ranks, self.sole_script)
            killer.once_printed(self.at_step_6, rank=self.ranks - 1)
            killer.once_created(f"out/{self.torn_file}")
            if self.at_step_18:
                killer.once_printed(self.at_step_18, rank=0)  # the other may be exiting
            said = job.finish().ok().said
        finally:
            job.close()
        print(said)

        *deaths, _ = harness.journal_records(folder, "attempt_ended")
        places = [(each["rank"], each["phase"] == "save", each["step"]) for each in deaths]
        third = [(0, False, 18)] if self.at_step_18 else []
        assert places == [(self.ranks - 1, False, 6), (0, True, 12), *third]
        assert said.count("got a SIGKILL") == len(places)
        assert (folder / "out.set-aside" / self.torn_file).stat().st_size == 0
        return self.weights_in("ours"), said

    def check_is_exact(self):
        weights, said = self.killed()
        for step in (4, 8):
            assert f"resumes after step {step} from out/checkpoint-{step}: exact" in said
        assert weights == self.plain()

    def check_is_its_own_resume(self, prefix, resume_flag, reason):
        """By hand, from the steps that our retries began at. Returns what safelaunch said."""
        weights, said = self.killed()
        self.plain()
        before = "undisturbed"
        for step in (4, 8):
            assert f"from out/{prefix}{step}: may not be exact: {reason}" in said
            checkpoint = self.root / before / "out" / f"{prefix}{step}"
            before = f"by-hand-{step}"
            by_hand = self.plain(before, resume_flag, checkpoint)
        assert weights == by_hand
        return said
