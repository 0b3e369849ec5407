"""What leaks is named in real jobs, and a job that does not leak is not accused."""

import re
import sys

import pytest

from tests import harness
from tests.e2e.support import DIRECT, endings_in, made, result_in

EIGHT = r"by (8|7\.[5-9]|8\.[1-5]) MiB a step"
# The job takes 240 MiB at first, or 280 with the Trainer, and then 8 MiB a step.
LIMIT_MIB, STEPS = 900, 56
FINDINGS = {
    "list": r"`history` in leak_job.py grew by 8 MiB a step: \d+ tensors",
    "graphs": (
        r"`losses` in leak_job.py grew by 8 MiB a step: "
        r"\d+ tensors, kept with their autograd graphs"
    ),
    "callback trainer": r"`Recorder.by_step` in leak_job.py grew by 8 MiB a step: \d+ arrays",
    "cache": r"`Rows.cache` in leak_job.py grew by [\d.]+ MiB a step in 2 loader workers: .*",
    "copies": (
        r"the loader workers' copies of shared pages grew by [\d.]+ MiB a step: .*; "
        r"probably `Rows.texts` in leak_job.py \([\d,]+ items\)"
    ),
    "malloc": rf"native memory that no Python object holds grew {EIGHT}: C .* with malloc.*",
}
FURTHER_FINDINGS = {
    "holes": r"the allocator's heap grew by [\d.]+ MiB a step: .*",
    "library": rf"Python objects that we could not trace to a variable grew {EIGHT}: .*",
    "cache trainer": FINDINGS["cache"],
}


def leak_job(words, steps=STEPS):
    leak, *more = words.split()
    return [harness.JOBS / "leak_job.py", leak, steps, *more]


def launch(folder, job, limit_mib=LIMIT_MIB, launcher=DIRECT):
    flags = ["--memory-limit", f"{limit_mib}M", "--debug-log", folder / "log"]
    return harness.safelaunch([*flags, *launcher, *job], folder).ok()


def findings_in(folder):
    return [each["text"] for each in harness.journal_records(folder, "leak_named")]


def assert_is_named(folder, run, pattern):
    (finding,) = findings_in(folder)
    assert re.fullmatch(pattern, finding)
    assert re.findall("memory is leaking: (.*)", run.said) == [finding]


@pytest.mark.parametrize("leak", FINDINGS)
def test_a_leak_is_named(tmp_path, cgroups, leak):
    limit_mib = LIMIT_MIB + 450 * (leak == "copies")  # for its list
    assert_is_named(tmp_path, launch(tmp_path, leak_job(leak), limit_mib), FINDINGS[leak])


@pytest.mark.parametrize("leak", FURTHER_FINDINGS)
def test_a_further_leak_is_named(tmp_path, cgroups, leak):
    assert_is_named(tmp_path, launch(tmp_path, leak_job(leak, 64)), FURTHER_FINDINGS[leak])


@pytest.mark.parametrize("leak, name", [("used_graphs", "losses"), ("sum", "total")])
def test_graphs_that_the_backward_pass_has_emptied_are_a_guess(tmp_path, cgroups, leak, name):
    run = launch(tmp_path, leak_job(leak, 160), 480)
    assert_is_named(tmp_path, run, rf"`{name}` in leak_job.py probably grew .*graph.*; a guess, .*")


def test_a_level_job_is_not_even_looked_at(tmp_path, cgroups):
    run = launch(tmp_path, leak_job("level", 40), 400)
    log = (tmp_path / "log").read_text()
    assert "the agent starts" in log and "a look at what grows" not in log
    assert findings_in(tmp_path) == [] and "leak" not in run.said


def test_a_sawtooth_is_not_accused(tmp_path, cgroups):
    run = launch(tmp_path, leak_job("sawtooth", 59), 560)  # each tooth takes half of the room
    assert "a look at what grows" in (tmp_path / "log").read_text()
    assert findings_in(tmp_path) == [] and "leak" not in run.said


def test_one_ranks_leak_is_named_once_ahead_of_its_rescues_and_changes_no_result(tmp_path, cgroups):
    def job():
        return leak_job("one_rank trainer", 110)

    reference, ours = made(tmp_path / "reference"), made(tmp_path / "ours")
    peak_bytes = harness.plain([*harness.ddp_flags(2), *job()], reference).ok().peak_bytes
    # Room for well over half of the leak, so that one rescue is enough.
    run = launch(ours, job(), (peak_bytes >> 20) - 280, harness.ddp_flags(2))
    assert_is_named(ours, run, r"`history` in leak_job.py grew by 8 MiB a step in rank 1: .*")
    assert endings_in(ours) == ["rescued", "success"]
    forecast, rescue = map(int, re.findall(r"(?:at about|all ranks saved) step (\d+)", run.said))
    assert rescue <= forecast <= rescue + 12
    assert result_in(ours) == result_in(reference)


def test_a_leak_that_does_no_harm_is_only_recorded_at_the_end(tmp_path, cgroups):
    reference, ours = made(tmp_path / "reference"), made(tmp_path / "ours")
    harness.run([sys.executable, *leak_job("graphs")], reference).ok()
    run = launch(ours, leak_job("graphs"), 4000)
    (finding,) = findings_in(ours)
    assert re.fullmatch(FINDINGS["graphs"], finding)
    assert "would run out" not in run.said
    assert run.said.endswith(f"host RAM did not stay level: {finding}")
    assert finding in harness.safelaunch(["report"], ours).stdout
    assert result_in(ours) == result_in(reference)


def test_a_cache_that_fills_is_cleared_of_the_charge(tmp_path, cgroups):
    run = launch(tmp_path, leak_job("plateau", 130))
    finding, withdrawal = findings_in(tmp_path)
    assert re.fullmatch(FINDINGS["list"], finding) and withdrawal == ""
    assert "that was no leak" in run.said
