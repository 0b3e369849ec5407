"""What the report makes of a journal's records."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from safelaunch.journal.file import parse
from safelaunch.journal.policy import records as r
from safelaunch.journal.policy.rewriting import compacted
from safelaunch.report.chart import TimeScale
from safelaunch.report.document import as_document
from safelaunch.report.page import as_page
from safelaunch.report.policy.run import (
    NodeJournal,
    memory_next_time,
    settings_next_time,
    summarize,
)
from safelaunch.report.words import as_text
from safelaunch.sizes import GIB
from tests.harness import ROOT

RELEASED = parse((ROOT / "tests/fixtures/journal-format-1.jsonl").read_bytes())[0]


def timed(*past):
    opening = [r.RunOpened(1, "train.py", 0), r.Launched(1, "host", "", {})]
    return [replace(each, time_s=1e9 + 10 * n) for n, each in enumerate([*opening, *past])]


def summary_of(*past, is_live=False):
    return summarize([NodeJournal("runs/key-1", timed(*past), is_live=is_live)])


def began(step=None):
    return r.AttemptBegan({}, [], step and f"/out/checkpoint-{step}", first_step=step)


def ended(cause, gib=1, had=None, then=None, **fields):
    peaks = {"train": gib * GIB}
    return r.AttemptEnded(cause, had or {}, then or had or {}, peak_bytes_by_phase=peaks, **fields)


def saved(serial, step, call=0, **fields):
    return r.Saved(serial, f"/out/checkpoint-{step}", call, step, 1, {}, "", True, **fields)


def call(number=0):
    return r.CallBegan(number, 0, {}, [])


def sampled(step, gib=1):
    return r.Sampled(gib * GIB, 8 * GIB, "train", step, {0: GIB // 2})


def lost(summary):
    return [each.steps_lost for each in summary.attempts]


def test_a_journal_of_the_released_version_is_told_in_full():
    document = as_document(summarize([NodeJournal("runs/key-1", RELEASED)]))
    keys = ("cause", "phase", "rank", "peak_bytes", "resumed_from", "changes", "steps_lost")
    out, change = "/home/user/job/out", "prefetching 1 batch per loader worker"
    assert (document["schema"], document["outcome"]) == (1, "success")
    assert [[each[key] for key in keys] for each in document["attempts"]] == [
        ["killed", "save", 0, 1000, None, [], 4],
        ["killed", "final", 0, None, f"{out}/checkpoint-4", [], 0],
        ["success", None, None, None, f"{out}/checkpoint-12", [change], 0],
    ]


def test_steps_are_lost_back_to_where_the_next_attempt_began():
    first = [began(), call(), saved(1, 10), saved(2, 20), ended("killed", last_step=27)]
    second = [began(10), ended("out_of_memory", phase="load")]
    third = [began(10), saved(3, 30), ended("script_error", last_step=33)]
    assert lost(summary_of(*first, *second, *third)) == [17, 0, 3]


def test_a_checkpoint_that_was_written_over_saves_no_step():
    over = r.SaveBegan("/out/checkpoint-20", existed=True)
    past = [began(), call(), saved(1, 10), saved(2, 20), over, ended("killed", last_step=25)]
    assert lost(summary_of(*past)) == [15]


def test_each_train_call_counts_its_own_steps():
    first = [began(), call(0), saved(1, 10), call(1), ended("killed", last_step=13)]
    assert lost(summary_of(*first)) == [13]
    assert lost(summary_of(*first, began(10), ended("success"))) == [13, 0]


def test_steps_before_the_users_own_checkpoint_are_not_lost():
    first = [began(), saved(1, 100, is_adopted=True), call(), ended("killed", last_step=104)]
    summary = summary_of(*first, began(), call(), ended("success", last_step=200))
    assert lost(summary) == [4, 0]
    assert summary.attempts[0].resumed_from == "/out/checkpoint-100"


@pytest.mark.parametrize(
    ("is_live", "state", "cause", "steps_lost"),
    [(True, "live", "running", None), (False, "crashed", "supervisor_lost", 5)],
)
def test_an_attempt_with_no_ending_is_told_from_its_samples(is_live, state, cause, steps_lost):
    past = [began(), call(), sampled(3, gib=2), saved(1, 10), sampled(15)]
    summary = summary_of(*past, is_live=is_live)
    (attempt,) = summary.attempts
    assert (summary.state, summary.outcome, attempt.cause) == (state, cause, cause)
    assert (attempt.phase, attempt.peak_bytes, attempt.steps_lost) == ("train", 2 * GIB, steps_lost)
    assert ("at least 5 steps" in as_text(summary, use_colour=False)) is not is_live


def test_a_damaged_beginning_or_ending_hides_no_attempt():
    summary = summary_of(began(), began(), ended("killed"), ended("success"))
    causes = [(each.number, each.cause) for each in summary.attempts]
    assert causes == [(1, "unknown"), (2, "killed"), (3, "success")]


def test_compaction_leaves_each_ending_with_its_own_attempt():
    attempts = [x for n in range(1, 401) for x in (began(), sampled(n), ended("killed", rank=n))]
    past = compacted(timed(*attempts, began()), set())
    summary = summarize([NodeJournal("runs/key-1", past, is_live=True)])
    assert [each.number for each in summary.attempts] == [1, *range(102, 402)]
    assert all(each.rank == each.number for each in summary.attempts[:-1])
    assert summary.attempts[0].steps_lost is None
    assert "no longer holds 100 earlier attempts" in as_page(summary)


_STORY = [*RELEASED, *timed(r.Estimated({"train": GIB}), began(4), sampled(5), sampled(None, 0))]


@given(st.sets(st.sampled_from(range(len(_STORY))), min_size=1), st.booleans())
def test_any_records_that_survive_make_a_report(kept, is_live):
    past = [_STORY[index] for index in sorted(kept)]
    summary = summarize([NodeJournal("runs/key-1", past, is_live=is_live)])
    assert len(summary.attempts) >= sum(isinstance(each, r.AttemptBegan) for each in past)
    assert len(as_document(summary)["attempts"]) == len(summary.attempts)
    assert "None" not in as_text(summary, use_colour=False) + as_page(summary)


def test_the_node_that_saw_the_kill_tells_the_cause_and_the_fullest_the_peak():
    def node(number, *past):
        return NodeJournal(f"runs/key-{number}", timed(r.Joined("id", number, 4), began(), *past))

    killed = ended("out_of_memory", gib=2, rank=3, sign="cgroup_kill", last_step=7)
    told = [ended("out_of_memory", gib=5, last_step=8), r.LaunchEnded("out_of_memory")]
    summary = summarize([node(2, sampled(6)), node(1, killed), node(0, *told)])
    (attempt,) = summary.attempts
    assert (attempt.rank, attempt.peak_bytes, attempt.steps_lost) == (3, 5 * GIB, 8)
    assert [each.state for each in summary.nodes] == ["finished", "crashed", "crashed"]
    assert (summary.name, summary.outcome) == ("key-0", "out_of_memory")
    assert summary.notes == ("this state folder has no journal for 1 other node",)


_FULL = {"gib": 64, "limit_bytes": 64 * GIB}
_CURE = {"loader_workers": 1}


@pytest.mark.parametrize(
    ("endings", "gib", "is_guess"),
    [
        ([ended("success", 40)], 49, False),
        ([ended("killed", 40), ended("success", 10)], 49, False),
        ([ended("script_error", 40)], 49, True),
        ([ended("out_of_memory", **_FULL)], 96, True),
        ([ended("out_of_memory", **_FULL, shortfall_bytes=36 * GIB)], 125, True),
        ([ended("out_of_memory", **_FULL, then=_CURE), ended("success", 40, _CURE)], 49, False),
        ([ended("out_of_memory", **_FULL), ended("success", 40)], 96, True),
        ([ended("rescued", **_FULL, then=_CURE), ended("success", 40, _CURE)], 96, True),
        ([ended("out_of_memory", **_FULL), ended("success", 100)], 121, False),
    ],
)
def test_the_memory_to_ask_for(endings, gib, is_guess):
    summary = summary_of(*(x for ending in endings for x in (began(), ending)))
    advice = memory_next_time(summary.attempts)
    assert (advice.bytes, advice.is_guess) == (gib * GIB, is_guess)


def test_the_settings_to_keep_are_the_remedies_that_the_run_reached():
    reached = {"loader_workers": 2, "concurrent_loads": 1, "own:small": 1, "without:turns": 1}
    advice = settings_next_time(summary_of(began(), ended("out_of_memory", then=reached)).attempts)
    assert [(each.setting, each.description) for each in advice] == [
        ("dataloader_num_workers=2", "using 2 loader workers per rank"),
        (None, "loading the model 1 rank at a time"),
        (None, "with your remedy small"),
    ]


def test_a_wait_in_the_queue_takes_no_room_on_the_chart():
    scale = TimeScale([(0, 60), (30, 100), (50_000, 50_100)])
    assert [scale.share(each) for each in (-5, 50, 9000, 50_050, 1e9)] == [0, 0.25, 0.5, 0.75, 1]
    assert scale.ticks()[-1] == (0.9, "3 min")


@pytest.mark.parametrize(
    "cause, phase, is_advised",
    [
        ("out_of_memory", "evaluate", False),
        ("out_of_memory", "save", True),  # it got past the evaluation
        ("terminated", "evaluate", True),
        ("success", None, True),
    ],
)
def test_a_remedy_that_has_just_failed_is_not_advised(cause, phase, is_advised):
    remedy = {"allocator": 128}
    first = ended("out_of_memory", then=remedy, phase="evaluate")
    summary = summary_of(began(), first, began(), ended(cause, had=remedy, phase=phase))
    assert bool(settings_next_time(summary.attempts)) == is_advised


def test_the_launchs_advice_and_the_leak_are_in_every_form_of_the_report():
    leak, last = r.LeakNamed("history grew"), r.LaunchEnded("out_of_memory", ("fewer beams",))
    summary = summary_of(began(), leak, ended("out_of_memory"), last)
    for form in (as_text(summary, use_colour=False), as_page(summary), str(as_document(summary))):
        assert "history grew" in form and "fewer beams" in form
