"""Reading a running call's loops and variables."""

import contextlib
import sys

import pytest

from safelaunch.agent.state import frames
from safelaunch.agent.state.source import Source


def seen_by_a_callee():
    return frames.iterators_of(sys._getframe(1))


def test_each_loops_iterator_is_found_among_whatever_else_is_on_the_stack():
    outer, middle, inner, found = iter("ab"), iter([1]), iter((2,)), []
    shared = 0  # a cell
    for _ in outer:
        with contextlib.nullcontext(), contextlib.nullcontext():
            try:
                for _ in middle:
                    assert [each + shared for each in range(2)]
                    found.append((1, [2, seen_by_a_callee()])[1][1])
                raise KeyError
            except KeyError:
                for _ in inner:
                    found.append(seen_by_a_callee())
        found.append(seen_by_a_callee())
        break
    found.append(seen_by_a_callee())
    assert found == [[outer, middle], [outer, inner], [outer], []]


def test_a_suspended_generators_too():
    def pairs(first, second):
        for a in first:
            for b in second:
                yield a, b

    first, second = iter("ab"), iter("cd")
    next(generator := pairs(first, second))
    assert frames.iterators_in(generator) == [first, second]


def test_a_variable_is_live_if_some_way_on_reads_it_before_assigning_it():
    def loop():
        total = best = 0
        for batch in range(3):
            yield
            logits = batch * 2
            if logits:
                best = logits
            total += logits
        yield best

    next(generator := loop())
    assert frames.live_names(generator.gi_frame) >= {"batch", "best", "total"}
    assert "logits" not in frames.live_names(generator.gi_frame)


def test_a_variable_that_is_set_stays_set_and_no_copy_keeps_another_alive():
    kept, counted = object(), 0
    references = sys.getrefcount(kept)
    (lambda: frames.set_local(sys._getframe(1), "counted", 5))()
    assert (counted, sys.getrefcount(kept)) == (5, references)


@pytest.mark.parametrize("added", ["", "# a new line\n", "x = 1\n\n"])
def test_a_line_is_found_again_after_an_edit_elsewhere(tmp_path, added):
    text = "for a in b:\n    pass\ndef f():\n    for a in b:\n        g(\n            a)\n"
    (tmp_path / "old").mkdir()
    (tmp_path / "old/train.py").write_text(text)
    (tmp_path / "train.py").write_text(added + text)
    old, new = Source(str(tmp_path / "old/train.py")), Source(str(tmp_path / "train.py"))
    shift = added.count("\n")
    assert new.number_of(old.line(4)) == 4 + shift
    assert new.number_of(old.statement_line(6)) == 5 + shift
    assert [loop.lineno for loop in new.loops_at(6 + shift)] == [4 + shift]
