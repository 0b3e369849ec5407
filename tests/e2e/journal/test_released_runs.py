"""Runs that release 0.1.0 began.

The fixtures are the records that it wrote for files_trainer.py, less the memory samples and what
described the machine. What depends on the folder and the checkpoints' bytes is filled in here, by
that release's formulas. These are spelled out so that they do not change along with ours.
"""

import hashlib
import json
import shutil
import socket
import time
import zlib
from pathlib import Path

import pytest

from tests import harness
from tests.e2e.files_support import TRAINER, digests, launch, lost, plant
from tests.e2e.support import result_in, span, steps_in, undisturbed

JOB = ["train.py", "--output_dir", "out"]


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    """A plain run, with a checkpoint for each step that a fixture names."""
    folder = tmp_path_factory.mktemp("reference")
    undisturbed(folder, [TRAINER, "--output_dir", "out", "--save_steps", 2])
    return folder


def size_and_checksum(path):
    data = path.read_bytes()
    if len(data) <= 16 * 4096:
        return len(data), zlib.crc32(data)
    offsets = ((len(data) - 4096) * sample // 15 for sample in range(16))
    return len(data), zlib.crc32(b"".join(data[offset : offset + 4096] for offset in offsets))


def install(fixture, folder, job, reference, is_last=lambda record: False):
    """Puts the journal, up to its last record, and the checkpoints that it names in the folder."""
    identity = json.dumps([[str(folder), [], ["none", "python", *job]], None])
    key = hashlib.sha256(identity.encode()).hexdigest()[:12]
    script_digest = hashlib.sha256((folder / "train.py").read_bytes()).hexdigest()[:16]
    text = (harness.ROOT / f"tests/fixtures/released-{fixture}.jsonl").read_text()
    for name, value in {"PROJECT": str(folder), "KEY": key, "SCRIPT": script_digest}.items():
        text = text.replace(f"@{name}@", value)

    lines = []
    for record in map(json.loads, text.splitlines()):
        if record["kind"] == "saved":
            path = Path(record["path"])
            if not path.exists():
                shutil.copytree(reference / "out" / path.name, path, copy_function=shutil.copy)
            record["files"] = {name: size_and_checksum(path / name) for name in record["files"]}
        if record["kind"] == "launched":  # or the launch would wait for its sign of life
            record["host"] = socket.gethostname()
        record["time_s"] = time.time()  # later than the files that it speaks of
        body = json.dumps(record, separators=(",", ":")).encode()
        lines.append(b'{"crc":"%08x","record":%b}\n' % (zlib.crc32(body), body))
        if is_last(record):
            break
    journal = folder / f".safelaunch/runs/{key}-1/journal.jsonl"
    journal.parent.mkdir(parents=True, exist_ok=True)
    journal.write_bytes(b"".join(lines))
    return journal


ENDINGS = {
    "finished": lambda record: False,
    "killed-in-that-save": lambda record: record.get("is_private"),
    "killed-after-it": lambda record: record["kind"] == "call_ended",
}


@pytest.mark.parametrize("flags", [[], ["--fresh"]], ids=["again", "fresh"])
@pytest.mark.parametrize("ending", ENDINGS)
def test_a_record_that_calls_the_users_checkpoint_ours_deletes_nothing(
    tmp_path, reference, ending, flags
):
    (tmp_path / "train.py").write_text("")  # so any change in the output folder is our doing
    job = [*JOB, "--shape", "saves-at-end"]
    plant(tmp_path / "out", "notes.md", "last-month/model.safetensors")
    journal = install("saved-at-end", tmp_path, job, reference, ENDINGS[ending])
    report = json.loads(harness.safelaunch(["report", "--json"], tmp_path).ok().stdout)
    assert report["run"] == journal.parent.name
    before = digests(tmp_path / "out")
    assert "checkpoint-12/optimizer.pt" in before

    launch(tmp_path, job, flags).ok()
    # The launch took the run for its own: it went on in it, or opened the next of its series.
    key = journal.parent.name.removesuffix("-1")
    assert all(run.name.startswith(key) for run in tmp_path.glob(".safelaunch/runs/[!.]*"))
    gone = lost(before, tmp_path / "out")
    if ending != "finished":
        # An unfinished run's last checkpoint may be moved, as torn or out of rotation's reach.
        anywhere = digests(tmp_path).values()
        gone = [x for x in gone if not (x.startswith("checkpoint-") and before[x] in anywhere)]
    assert gone == []


def test_a_stopped_run_refuses_changed_data_and_resumes_with_the_same(tmp_path, reference):
    (tmp_path / "train.py").symlink_to(TRAINER)
    install("stopped", tmp_path, JOB, reference)
    before = digests(tmp_path / "out")
    report = harness.safelaunch(["report"], tmp_path).ok().stdout
    assert report.startswith("python stopped in attempt 1: terminated\n")
    assert "terminated  -      -     265 MiB  0 to 6  0\n" in report

    (tmp_path / "data-version").write_text("1")
    refused = launch(tmp_path, JOB)
    assert refused.status == 2, refused.stderr[-4000:]
    assert "the training data's content is not the same" in refused.said
    assert not (tmp_path / "steps").exists()
    assert digests(tmp_path / "out") == before

    (tmp_path / "data-version").unlink()
    run = launch(tmp_path, JOB).ok()
    assert "continuing the last run" in run.said
    assert "resumes from the rescue checkpoint of step 6" in run.said
    doubt = "may not be exact: the checkpoint has no record of the script's own state"
    assert f"training resumes after step 6: {doubt}" in run.said
    report = json.loads(harness.safelaunch(["report", "--json"], tmp_path).ok().stdout)
    causes = [attempt["cause"] for attempt in report["attempts"]]
    assert causes == ["terminated", "different_job", "success"]
    assert not list(tmp_path.glob(".safelaunch/runs/*/kept"))
    assert (steps_in(tmp_path), result_in(tmp_path)) == (span(7, 12), result_in(reference))
