"""A `datasets.map` that runs out of RAM."""

import shutil

import pytest

from safelaunch.sizes import MIB
from tests import harness
from tests.e2e.support import DIRECT, made

SCRIPT = harness.JOBS / "preparing.py"


@pytest.mark.parametrize("flags", [[], ["--watchdog", "off"]], ids=["defaults", "kernel"])
def test_the_same_shards_are_made_fewer_at_a_time_and_none_twice(tmp_path, cgroups, flags):
    import datasets

    folder = tmp_path / "job"  # the fingerprint depends on the path

    def launch(way, *flags, **options):
        shutil.rmtree(folder, ignore_errors=True)
        datasets.Dataset.from_dict({"word": range(12)}).save_to_disk(made(folder) / "rows")
        return way([*flags, *harness.ddp_flags(2), SCRIPT], folder, **options)

    def results():
        return [(folder / f"result-{rank}").read_text() for rank in (0, 1)]

    launch(harness.plain).ok()
    undisturbed = results()
    plain = launch(harness.plain, limit_bytes=1150 * MIB)
    assert plain.status and plain.oom_kills

    said = launch(harness.safelaunch, *flags, limit_bytes=1150 * MIB).ok().said
    line = SCRIPT.read_text().partition("rows.map(")[0].count("\n") + 1
    assert f"in the map at {SCRIPT}:{line}" in said
    assert "preparing data one rank at a time" in said
    if flags:  # the shortfall is unknown, so an attempt with two at a time finishes half of them
        assert "preparing data 2 shards at a time" in said
    assert "preparing data 1 shard at a time" in said
    assert results() == undisturbed
    assert (folder / "shards-done").read_text().split() in (list("0123"), list("1023"))


HUNGRY = """
import os, time
os.environ["USE_TORCH"] = "0"
import datasets
kept = []
def by_batch(batch): return {"size": [len(b"x" * (len(batch["a"]) << 20))] * len(batch["a"])}
def by_row(row): return {"blob": b"x" * (1 << 20)}
def keeping(row): kept.append(b"x" * (2 << 20)); time.sleep(0.002); return row
rows = datasets.Dataset.from_dict({"a": range(5000)})
rows.map(%s)
"""


@pytest.mark.parametrize(
    "arguments, advice",
    [
        ("by_batch, batched=True", "give the map at job.py:10 a batch_size below 1000"),
        ("by_row", "give the map at job.py:10 a writer_batch_size below 1000"),
        ("keeping, writer_batch_size=5, cache_file_name='./a.arrow'", "look for what the function"),
    ],
    ids=["batch", "writer", "function"],
)
def test_what_drives_it_is_advised_first_and_the_report_agrees(
    tmp_path, cgroups, arguments, advice
):
    (tmp_path / "job.py").write_text(HUNGRY % arguments)
    flags = ["--memory-limit", "500M", "--watchdog", "off"]
    run = harness.safelaunch([*flags, *DIRECT, "job.py"], tmp_path)
    assert run.status == 137
    assert "fewer ranks" not in run.said
    printed = run.stderr.partition("would end the same way\n")[2].splitlines()
    printed = [line.removeprefix("safelaunch:").strip() for line in printed]
    assert printed[0].startswith(advice), run.stderr
    report = harness.safelaunch(["report"], tmp_path).stdout.partition("next time\n")[2]
    assert [line.strip() for line in report.splitlines()[: len(printed)]] == printed
