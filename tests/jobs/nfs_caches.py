"""In the guest, on an NFS client: checkpoints that another machine changes behind its caches.

The argument is the same folder on the server's own disk. Each check first shows the stale answer.
"""

import os
import sys
import time
from pathlib import Path

from safelaunch.checkpoints.layouts.needs import names_in
from safelaunch.checkpoints.layouts.verify import has_unknown_layout, problem_of
from safelaunch.checkpoints.manifest import first_change, list_files, stamp_of, take_manifest
from tests.unit.fake_checkpoints import TRAINER, write_checkpoint

HERE, THERE = Path.cwd(), Path(sys.argv[1])
WEIGHTS = "checkpoint-4/model.safetensors"


def save(name, fill=b"a"):
    time.sleep(0.05)  # NFSv3 knows a change by its time, which ticks every few milliseconds
    return take_manifest(write_checkpoint(THERE / name / "checkpoint-4", TRAINER, fill))


def begun(name, inside="checkpoint-4"):
    (THERE / name / inside).mkdir(parents=True)
    os.listdir(HERE)
    return HERE / name / "checkpoint-4"


def is_good(folder, manifest):
    return (first_change(folder, manifest), problem_of(folder, 2)) == (None, None)


def is_whole(folder, manifest):
    return problem_of(folder, 2) is None


def has_its_size(folder, manifest):
    return stamp_of(folder / "model.safetensors")[1] == manifest["model.safetensors"][0]


def is_listed(folder, manifest):
    return take_manifest(folder) == manifest


for check in (is_good, is_whole, has_its_size, is_listed):
    folder = begun(name := f"grown-{check.__name__}")
    (THERE / name / WEIGHTS).write_bytes(b"begun")
    (HERE / name / WEIGHTS).stat()
    manifest = save(name)
    assert (HERE / name / WEIGHTS).stat().st_size == len(b"begun")
    assert check(folder, manifest), name

for check in (is_good, is_whole, is_listed):
    folder = begun(name := f"put-back-{check.__name__}", inside="")
    assert not folder.exists()
    manifest = save(name)
    assert not folder.exists()
    assert check(folder, manifest), name

    folder = begun(name := f"replaced-{check.__name__}")
    assert not (HERE / name / WEIGHTS).exists()
    (THERE / name / "checkpoint-4").rename(THERE / name / "torn")
    manifest = save(name)
    assert not (HERE / name / WEIGHTS).exists()
    assert check(folder, manifest), name

folder = begun("rotated")
save("rotated")
os.listdir(folder)
with open(HERE / "rotated" / WEIGHTS, "rb"):
    for name in TRAINER:
        (folder / name).unlink()
    assert [name[:4] for name in os.listdir(folder)] == [".nfs"]
    assert (list_files(folder), names_in(folder), has_unknown_layout(folder)) == ([], set(), False)
