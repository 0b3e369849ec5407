import pytest

from safelaunch.loading.policy import (
    Demand,
    Place,
    choose_places,
    is_turn_stale,
    load_cost_bytes,
    may_start_turn,
    positions_equal_everywhere,
    wants_sharing,
)


@pytest.mark.parametrize(
    ("setting", "forced", "ranks", "headroom_bytes", "expected"),
    [
        ("auto", False, 4, 800, False),
        ("auto", False, 4, 799, True),
        ("auto", True, 4, 8000, True),
        ("auto", False, 1, 150, False),
        ("auto", False, 1, 100, True),
        ("on", False, 1, 8000, True),
        ("off", True, 4, 10, False),
    ],
)
def test_when_weights_are_shared(setting, forced, ranks, headroom_bytes, expected):
    assert wants_sharing(setting, forced, Demand(100, ranks, headroom_bytes)) is expected


def disk(free_bytes, our_bytes=0):
    return Place("disk", False, free_bytes, our_bytes)


def memory(free_bytes):
    return Place("memory", True, free_bytes, 0)


def test_disk_comes_before_memory_and_half_of_it_stays_free():
    chosen = choose_places([memory(1000), disk(600)], Demand(100, 4, 200))
    assert list(chosen.items()) == [("disk", 300), ("memory", 1000 - 170)]


def test_a_full_disk_leaves_shared_memory():
    assert list(choose_places([disk(0), memory(1000)], Demand(100, 4, 200))) == ["memory"]


def test_shared_memory_counts_against_the_budget():
    assert choose_places([disk(0), memory(1000)], Demand(100, 4, 100)) == {}


def test_a_retry_needs_no_room_for_files_that_are_there():
    assert choose_places([disk(20)], Demand(100, 4, 200)) == {}
    assert choose_places([disk(20, our_bytes=100)], Demand(100, 4, 200)) == {"disk": 20}


@pytest.mark.parametrize(
    ("to_come_bytes", "headroom_bytes", "cap", "expected"),
    [
        ([], 0, 1, True),
        ([100], 300, None, True),
        ([100], 300, 1, False),
        ([100, 100], 300, None, False),
        ([0, 0], 300, None, True),
    ],
)
def test_who_may_load(to_come_bytes, headroom_bytes, cap, expected):
    assert may_start_turn(100, to_come_bytes, headroom_bytes, cap) is expected


def test_a_measured_load_replaces_the_estimate():
    assert (load_cost_bytes(100, None), load_cost_bytes(100, 8)) == (100, 10)


def test_an_idle_holder_gets_longer_when_another_copy_would_not_fit():
    assert is_turn_stale(5, 5, next_load_fits=True)
    assert not is_turn_stale(5, 5, next_load_fits=False)
    assert is_turn_stale(60, 60, next_load_fits=False)
    assert is_turn_stale(0, 300, next_load_fits=False)


def test_only_what_every_rank_names_alike_is_equal():
    assert positions_equal_everywhere([["a", "", "b", "c"], ["a", "", "x", ""]]) == [0]
    assert positions_equal_everywhere([["a"], ["a", "b"]]) == []


def test_a_spinning_holder_loses_its_turn_well_before_a_short_timeout():
    assert not is_turn_stale(0, 30, next_load_fits=False, collective_timeout_s=1800)
    assert is_turn_stale(0, 30, next_load_fits=False, collective_timeout_s=60)
