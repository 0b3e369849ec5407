"""Seeded jobs that save, rename and die among other people's files: `python -m … CASES [FIRST]`.

Every byte that a plain launcher would have kept must still be at its path. Only a torn save's own
files may go, and what a script that refuses a used folder has made may be moved.
"""

import json
import multiprocessing
import os
import random
import shutil
import sys
import tempfile
import time
import zlib
from collections import Counter
from pathlib import Path

import safelaunch.cli.launch  # noqa: F401  (once, and not in each launch)
from safelaunch.cli.main import main as safelaunch_main
from safelaunch.failures.policy import retry
from safelaunch.journal.policy import history
from tests.harness import JOBS
from tests.jobs.saving_ledger import Ledger, checksum
from tests.unit.fake_checkpoints import write_file

FOLDERS = (
    ["out/step_{n}"],
    ["out/checkpoint-{n}"],
    ["out/last"],
    ["out"],
    ["out/iter1"],
    ["saves/step_{n}"],
    ["out/epoch_{epoch}", "out/epoch_{epoch}/step_{n}"],
)
FILES = (["out/state_{n}.pt"], ["out/last.pt"], ["out/a/b/{n}.state"], ["out/run1/last.ckpt"])
ENGINE_FILES = ("optimizer.bin", "random_states_0.pkl")
WEIGHTS = ("model.safetensors", "unet/diffusion_pytorch_model.safetensors", "lora.safetensors")
BESIDE = ("out/model_{n}.pt", "out/best.pt", "FOLDER/generations_{n}.jsonl", "FOLDER/ema.pt")
TEMPTING_NAMES = ("model_0.pt", "optimizer_1.bin", "latest", "scaler.pt", "notes.txt", "step_2.pt")
HOMES = (
    *("out", "out/last", "out/iter1", "out/epoch_0", "out/epoch_1", "out/step_4", "out/step_6"),
    *("out/checkpoint-4", "out/checkpoint-500", "out/step_4/checkpoint-2", "out/a/b", "out/kept/1"),
    *("out.set-aside/step_4", "out.set-aside/.kept-other/1", "out/.set-aside", "saves/step_4"),
)


def make_case(chance):
    saves_with = chance.choice(["save_state", "save_state", "files", "file"])
    paths = chance.choice(FILES if saves_with == "file" else FOLDERS)
    state_files = {
        "save_state": [chance.choice(WEIGHTS), *ENGINE_FILES],
        "files": ["model.pt", "optimizer.pt"],
        "file": [""],
    }[saves_with]
    if saves_with == "files":
        paths = chance.choice(FOLDERS[:2])
    may_rename = len(paths) == 1 and paths != ["out"]
    drafts = [paths[0] + ".tmp", "out/tmp"][: 1 if saves_with == "file" else 2]
    kills = [chance.randint(1, 45) for _ in range(chance.randint(0, 3))]
    position = ["FOLDER/position.json"] * (saves_with != "file")
    return {
        "saves_with": saves_with,
        "paths": paths,
        "state_files": state_files,
        "draft": chance.choice(drafts) if may_rename and chance.random() < 0.3 else None,
        "before": chance.sample(BESIDE, chance.randint(0, 1)),
        "after": chance.sample([*BESIDE, *position * 3], chance.randint(0, 2)),
        "between": chance.sample(["out/features_{n}.pt", "out/epoch_{epoch}/samples.txt"], 1),
        "meanwhile": chance.choice([None, None, "model_{n}.bin", "events_{n}"]),
        "rotates": chance.choice([None, None, "before", "after"]),
        "refuses_used_folder": chance.random() < 0.15,
        "size_bytes": chance.choice([100, 100, 1 << 20]),
        "steps": 8,
        "kills": kills,
        "supervisor_dies": [n for n in range(1, len(kills) + 1) if chance.random() < 0.15],
        "then": chance.choice(["again", "again", "fresh", "copy"]),  # after that
    }


def plant(folder, chance):
    ledger = Ledger(folder)
    for _ in range(chance.randint(0, 8)):
        name = f"{chance.choice(HOMES)}/{chance.choice(TEMPTING_NAMES)}"
        write_file(folder / name, fill=chance.randbytes(4))
        ledger.note("write", name, checksum(folder / name), True)
    os.close(ledger.descriptor)


def launch(folder, flags):
    """In a fork, which saves the supervisor's imports."""
    if (pid := os.fork()) == 0:
        # A real launch's imports take longer than file times may lag.
        time.sleep(history._FILE_CLOCK_LAG_S)
        os.chdir(folder)
        os.dup2(os.open("said", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or every attempt compiles us anew
        retry._BACK_OFF_S = (0,)
        sys.argv = ["safelaunch", *flags, "--launcher=none", sys.executable, "train.py"]
        try:
            os._exit(safelaunch_main())
        finally:
            sys.excepthook(*sys.exc_info())
            os._exit(99)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def snapshot(folder):
    return {path: zlib.crc32(path.read_bytes()) for path in folder.rglob("*") if path.is_file()}


def faults_of(seed, top):
    chance, folder = random.Random(seed), top / "project"
    folder.mkdir()
    case = make_case(chance)
    plant(folder, chance)
    (folder / "case.json").write_text(json.dumps(case))
    # The supervisor reads these words in the script.
    words = "SAFELAUNCH_CHECKPOINT" + " save_state(" * (case["saves_with"] == "save_state")
    script = f"import sys; sys.path.insert(0, {str(JOBS)!r})  # {words}\n"
    (folder / "train.py").write_text(script + "import saving_stand_in as job; job.main()\n")
    flags = ["--run-id=one", *["--checkpoint-dir=out"] * (case["saves_with"] != "save_state")]
    originals, status = {}, launch(folder, flags)
    while status == -9:
        if case["then"] == "copy":
            originals[folder] = snapshot(folder)
            folder = shutil.copytree(folder, folder.with_name(folder.name + "-copy"))
        status = launch(folder, [*flags, *["--fresh"] * (case["then"] == "fresh")])
    ledger = Ledger(folder)
    ledger.compare()
    os.close(ledger.descriptor)
    faults = ledger.faults
    faults += ["the original has changed" for x, old in originals.items() if snapshot(x) != old]
    said = (folder / "said").read_text()
    if status and not ledger.has_refused:
        faults.append(f"it ended with status {status}")
    faults += [line for line in said.splitlines() if "without following" in line]
    return case, ledger.attempts - 1, faults, said


def check(seed):
    with tempfile.TemporaryDirectory() as top:
        return seed, *faults_of(seed, Path(top).resolve())


def main(cases, first_seed=0):
    kinds, retries, failed = Counter(), 0, 0
    with multiprocessing.get_context("fork").Pool(min(2, os.cpu_count())) as pool:
        seeds = range(first_seed, first_seed + cases)
        for seed, case, restarts, faults, said in pool.imap_unordered(check, seeds):
            retries += restarts
            failed += bool(faults)
            kinds.update({fault.split()[-1] for fault in faults})
            if faults:
                print(f"seed {seed}: {faults}", *[case, said] * (failed <= 3), sep="\n", flush=True)
    print(f"{cases} cases, {retries} restarts, {failed} failed {dict(kinds) or ''}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
