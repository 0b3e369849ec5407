"""The retry policy, and the remedy table's order and sizes."""

import json
from dataclasses import fields

import pytest
from hypothesis import given
from hypothesis import strategies as st

from safelaunch.causes import Cause, Sign
from safelaunch.errors import UsageError
from safelaunch.failures.policy.retry import (
    CHANCE_CAUSES,
    RETRIED_CAUSES,
    Decision,
    Situation,
    bytes_to_wait_for,
    decide,
    for_a_new_launch,
)
from safelaunch.journal.policy.records import AttemptEnded
from safelaunch.protocol import Phase
from safelaunch.remedies.row import ALL_PHASES, EARLY_STOP_OFF, Usage
from safelaunch.remedies.table import REMEDIES, OwnRemedy, Table
from safelaunch.settings import DEFAULT_RETRIES, resolve_settings
from safelaunch.sizes import GIB, MIB

NAMES = sorted(row.name for row in REMEDIES)
usages = st.builds(
    Usage,
    **{
        each.name: st.integers(0, 1 << 36 if "bytes" in each.name else 64)
        for each in fields(Usage)
        if each.type is int
    },
)
tables = st.builds(
    Table,
    st.frozensets(st.sampled_from(NAMES)),
    st.frozensets(st.sampled_from(NAMES), max_size=3),
    st.sampled_from([(), (OwnRemedy("a"), OwnRemedy("b"))]),
)
failures = st.fixed_dictionaries(
    {
        "cause": st.sampled_from(RETRIED_CAUSES),
        "phase": st.sampled_from(sorted(ALL_PHASES)),
        "usage": usages,
        "sign": st.sampled_from([None, Sign.NO_TIME_TO_SAVE]),
        "failed_feature": st.sampled_from(["a", "b"]),
    }
)


def situation(phase=Phase.TRAIN, usage=None, adjustments=(), cause=Cause.OUT_OF_MEMORY, **more):
    defaults = {"made_progress": False, "retries_without_progress": 0, "retries_allowed": 999}
    return Situation(
        cause, frozenset([phase]), usage or Usage(), dict(adjustments), **defaults | more
    )


def changes(*args, **kwargs):
    return {each.name: each.value for each in decide(situation(*args, **kwargs)).changes}


@given(failures, tables)
def test_without_progress_a_failure_that_would_recur_is_never_repeated_unchanged(failure, table):
    if failure["cause"] in CHANCE_CAUSES:
        failure["cause"] = Cause.OUT_OF_MEMORY
    tried = [{}]
    while (decision := decide(situation(adjustments=tried[-1], table=table, **failure))).retry:
        tried.append(tried[-1] | {each.name: each.value for each in decision.changes})
        assert tried[-1] not in tried[:-1]
    assert decision.reason
    opt_in = {row.name for row in REMEDIES if row.needs_opt_in}
    assert tried[-1].keys().isdisjoint(table.disabled | (opt_in - table.allowed))


@given(st.lists(failures, min_size=1, max_size=4), tables, st.integers(0, 8), st.booleans())
def test_any_series_of_failures_ends_within_the_budget(series, table, allowed, is_excused):
    adjustments, retries = {}, 0
    excuses = {"memory_came_back": is_excused, "can_fall_back": is_excused}
    while True:
        budget = {"retries_without_progress": retries, "retries_allowed": allowed}
        failure = series[retries % len(series)]
        decision = decide(
            situation(adjustments=adjustments, table=table, **failure | budget | excuses)
        )
        if not decision.retry:
            break
        adjustments |= {each.name: each.value for each in decision.changes}
        retries += 1
        assert retries <= allowed


def test_remedies_fit_the_phase_and_those_that_alter_random_draws_come_last():
    assert changes(Phase.LOAD, Usage(unshared_copies=2, copy_bytes=GIB)) == {"share_weights": 1}
    assert changes(Phase.LOAD, Usage(unshared_copies=2, copy_bytes=MIB)) == {}
    assert changes(Phase.LOAD, Usage(concurrent_loads=4, prefetch=2)) == {"concurrent_loads": 2}
    assert changes(usage=Usage(concurrent_loads=4, prefetch=2, loader_workers=8)) == {"prefetch": 1}
    assert changes(usage=Usage(pins=1, loader_workers=8)) == {"loader_pinning": 0}
    assert changes(usage=Usage(prefetch=1, loader_workers=8)) == {"loader_workers": 2}
    assert changes(usage=Usage(loader_workers=2, fewest_loader_workers=2)) == {}
    assert changes(Phase.SAVE, Usage(shard_bytes=4 * GIB)) == {"save_shards": 1024}
    assert changes(Phase.TRAIN, Usage(shard_bytes=4 * GIB)) == {}


def test_remedies_are_sized_from_the_shortfall():
    usage = {"prefetch": 2, "queued_bytes": GIB, "loader_workers": 6, "worker_bytes": 6 * GIB}
    assert changes(usage=Usage(**usage, shortfall_bytes=GIB // 2)) == {"prefetch": 1}
    assert changes(usage=Usage(**usage, shortfall_bytes=2 * GIB)) == {
        "prefetch": 1,
        "loader_workers": 3,
    }
    assert changes(usage=Usage(**usage, shortfall_bytes=5 * GIB))["loader_workers"] == 1


def test_a_rescue_that_lost_nothing_never_alters_random_draws():
    emergency_save = {
        "cause": Cause.RESCUED,
        "made_progress": True,
        "usage": Usage(loader_workers=8),
    }
    assert decide(situation(**emergency_save)).retry
    assert changes(**emergency_save) == {}


def test_what_can_alter_results_is_offered_until_it_is_allowed():
    failure = {
        "cause": Cause.GPU_OUT_OF_MEMORY,
        "usage": Usage(micro_batch=12, micro_batch_divisor=2),
    }
    assert not decide(situation(**failure)).retry
    (offer,) = Table().offers(failure["cause"], frozenset([Phase.TRAIN]), failure["usage"], {})
    assert offer.startswith("--allow-remedies micro_batch")
    assert changes(**failure, table=Table(frozenset(["micro_batch"]))) == {"micro_batch": 4}


def test_only_fast_failures_in_a_row_back_off():
    def delay_s(retries, lasted_s):
        return decide(
            situation(cause=Cause.KILLED, retries_without_progress=retries, lasted_s=lasted_s)
        ).delay_s

    assert 0 == delay_s(0, 1) < delay_s(1, 1) < delay_s(4, 1) <= delay_s(90, 1) <= 300
    assert delay_s(4, 3600) == 0


def test_a_job_is_not_degraded_for_what_another_program_took():
    assert bytes_to_wait_for(64 * GIB, 63 * GIB, 63 * GIB) is None
    assert 40 * GIB < bytes_to_wait_for(64 * GIB, 40 * GIB, 40 * GIB) < 64 * GIB
    decision = decide(situation(usage=Usage(loader_workers=8), memory_came_back=True))
    assert (decision.retry, decision.changes) == (True, ())


def test_own_remedies_are_read_from_the_settings_file(tmp_path):
    (tmp_path / "s.yaml").write_text(
        "disable_remedies: [prefetch, share-weights]\n"
        "own_remedies:\n"
        "  - {name: short, args: --title 'a b' --length 512, causes: gpu_out_of_memory}\n"
        "  - {env: {THREADS: 007, FAST: off}, phases: [save]}\n"
    )
    settings = resolve_settings({"settings": str(tmp_path / "s.yaml")}, {})
    first, second = settings.own_remedies
    assert first.args == ("--title", "a b", "--length", "512")
    assert (second.name, dict(second.env)) == ("2", {"THREADS": "007", "FAST": "off"})
    assert (settings.disable_remedies, settings.share_weights) == (
        {"prefetch", "share_weights"},
        "off",
    )
    assert changes(Phase.SAVE, Usage(prefetch=2), table=settings.remedy_table) == {"own:2": 1}


@pytest.mark.parametrize(
    "name, value, message",
    [
        ("disable_remedies", "prefech", "did you mean prefetch"),
        ("allow_remedies", "[1", "--allow-remedies"),
        ("own_remedies", "--lr 1", "expected a list"),
        ("own_remedies", json.dumps([{"arg": "x"}]), "did you mean args"),
        ("own_remedies", json.dumps([{"name": "x"}]), "must have `args` or `env`"),
        ("own_remedies", json.dumps([{"env": {"A=B": 1}}]), "NAME: value"),
        ("own_remedies", json.dumps([{"args": "'x"}]), "No closing quotation"),
        ("own_remedies", json.dumps([{"args": "x", "causes": "oom"}]), "is no cause"),
        ("grace_period", "nan", "not a number of seconds"),
    ],
)
def test_a_bad_setting_is_named(name, value, message):
    with pytest.raises(UsageError, match=message):
        resolve_settings({name: value}, {})


def test_a_job_that_may_ask_slurm_for_more_is_not_left_to_the_kernel():
    stopped = {"sign": Sign.NO_TIME_TO_SAVE}
    assert decide(situation(**stopped)).retry
    decision = decide(situation(**stopped, can_ask_for_memory=True))
    assert (decision.retry, decision.changes) == (False, ())


@pytest.mark.parametrize("limit_bytes, is_kept", [(1000, True), (1040, True), (1500, False)])
def test_the_last_percent_is_left_to_the_job_only_until_it_has_more_memory(limit_bytes, is_kept):
    stopped = AttemptEnded("out_of_memory", {}, {}, sign=Sign.NO_TIME_TO_SAVE, limit_bytes=1000)
    kept = for_a_new_launch({EARLY_STOP_OFF: 1, "prefetch": 1}, [stopped], limit_bytes)
    assert kept == {"prefetch": 1} | ({EARLY_STOP_OFF: 1} if is_kept else {})


def test_the_default_retries_outlast_an_outage_of_minutes():
    outage = {"cause": Cause.TRANSIENT_ERROR, "retries_allowed": DEFAULT_RETRIES, "lasted_s": 1e4}
    decisions = [decide(situation(**outage, retries_without_progress=n)) for n in range(6)]
    assert [each.delay_s for each in decisions if each.retry] == [1, 4, 15, 60, 300]


def test_a_series_of_rescues_offers_what_alters_draws_and_uses_it_only_if_allowed():
    usage = Usage(persistent_workers=1, worker_bytes=GIB)
    rescue = {"cause": Cause.RESCUED, "usage": usage, "made_progress": True}
    assert decide(situation(**rescue)) == Decision(retry=True)
    again = decide(situation(**rescue, follows_a_rescue=True))
    assert not again.changes and "--allow-remedies loader_persistence" in again.offers[0]
    allowed = Table(allowed=frozenset({"loader_persistence"}))
    assert changes(**rescue, table=allowed) == {"loader_persistence": 0}


@pytest.mark.parametrize("cause", [Cause.OUT_OF_MEMORY, Cause.CRASH, Cause.DISK_FULL])
def test_a_death_in_a_safety_checkpoint_changes_nothing_of_the_jobs(cause):
    in_ours = {"failed_feature": "safety checkpoints", "is_retry_wanted": True}
    found = changes(Phase.SAVE, Usage(shard_bytes=4 * GIB), cause=cause, **in_ours)
    assert found == {"without:safety checkpoints": 1}
