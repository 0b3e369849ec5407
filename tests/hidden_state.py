"""`python -m tests.hidden_state [SEED [NAME...]]`: is "exact" true of scripts that hide state?

Each script runs undisturbed, with the Trainer's plain resume, and killed under safelaunch.
"""

import json
import multiprocessing
import os
import re
import runpy
import shutil
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from tests import harness
from tests.e2e.support import DIRECT
from tests.hidden_state_scripts import generate

ENVIRONMENT = {"PYTHONPATH": f"{harness.JOBS}"}


@dataclass
class Outcome:
    name: str
    is_same: bool
    is_plain_same: bool
    said: str

    @property
    def verdicts(self):
        return re.findall(r"training resumes after step \d+ from \S+ (.*)", self.said)

    @property
    def is_false(self):
        return not self.is_same and set(self.verdicts) == {"exact"}


def folder_with(script, folder):
    folder.mkdir()
    (folder / "train.py").write_text(script.text)
    (folder / "shared.py").touch()
    return folder


def result_in(folder):
    path = folder / "result.json"
    return json.loads(path.read_text()) if path.exists() else None


def run_plainly(folder, checkpoint=None):
    """In a fork of this process, which has done the imports."""
    if pid := os.fork():
        os.waitpid(pid, 0)
        return result_in(folder)
    try:
        os.chdir(folder)
        for descriptor in (1, 2):
            os.dup2(os.open("output", os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
        os.environ |= {"TMPDIR": str(folder)} | ({"PLAIN_RESUME": checkpoint} if checkpoint else {})
        sys.path.insert(0, str(folder))
        sys.argv, tempfile.tempdir = ["train.py"], None
        runpy.run_path("train.py", run_name="__main__")
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(0)


def check(script):
    with tempfile.TemporaryDirectory() as name:
        top = Path(name)
        expected = run_plainly(reference := folder_with(script, top / "reference"))
        assert expected, (script.name, (reference / "output").read_text()[-3000:])
        shutil.copytree(reference / "out", folder_with(script, top / "plain") / "out")
        plain = run_plainly(top / "plain", f"out/checkpoint-{(script.kills[-1] - 1) // 2 * 2}")
        env = {"FAULTS": " ".join(f"step-{step}" for step in script.kills)}
        env["WANTS"] = "lora" * ("import peft" in script.text)
        ours = folder_with(script, top / "ours")
        run = harness.safelaunch([*DIRECT, "train.py"], ours, env=ENVIRONMENT | env)
        assert run.status == 0, (script.name, run.stderr[-3000:])
        assert "going on without" not in run.said, (script.name, run.said)
        outcome = Outcome(script.name, result_in(ours) == expected, plain == expected, run.said)
        assert len(outcome.verdicts) == len(script.kills), (script.name, run.said)
        return outcome


def _check_or_fail(script):
    try:
        return check(script)
    except AssertionError as error:
        return "\n".join(map(str, error.args[0]))


def main(seed="0", *names):
    os.environ |= {"OMP_NUM_THREADS": "1", "WANTS": "lora"}
    sys.path.insert(0, str(harness.JOBS))
    import hiding

    _ = hiding.transformers.Trainer
    scripts = [each for each in generate(int(seed)) if not names or each.name in names]
    outcomes = []
    with multiprocessing.get_context("fork").Pool(min(2, os.cpu_count()), _as_parent) as pool:
        for each in pool.imap_unordered(_check_or_fail, scripts):
            if isinstance(each, str):
                print("FAILED", each, flush=True)
                continue
            outcomes.append(each)
            words = ["same" if x else "OTHER" for x in (each.is_same, each.is_plain_same)]
            redone = re.findall(r"steps? \d+ .*come out.*|steps? \d+ .*came out.*", each.said)
            print(
                f"{each.name}: ours {words[0]}, plain {words[1]}",
                *each.verdicts,
                *redone,
                sep="; ",
                flush=True,
            )
    same, false = sum(x.is_same for x in outcomes), sum(x.is_false for x in outcomes)
    print(
        f"{len(scripts)} scripts: {same} bit for bit, {false} wrong after 'exact', "
        f"{len(scripts) - len(outcomes)} failed; "
        f"a plain resume: {sum(x.is_plain_same for x in outcomes)} bit for bit"
    )
    return bool(false) or len(outcomes) < len(scripts)


def _as_parent():
    """A pool's process may not otherwise start loader workers."""
    multiprocessing.current_process()._config["daemon"] = False


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
