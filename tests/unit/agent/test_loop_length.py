"""The total that `status` shows for a hand-written loop, after each of its steps."""

import io
import sys

import pytest
from tqdm import tqdm

from safelaunch.agent.frameworks.loop.length import Length
from safelaunch.agent.frameworks.loop.route import Call, Route
from safelaunch.agent.state.source import source_of


class Steps:
    def __init__(self, resumed_after=0):
        self.totals, self._length, self._resumed_after = [], None, resumed_after
        self.count = 0

    def take(self):
        self.count += 1
        if self.count <= self._resumed_after:
            return
        if self._length is None:
            frame, source = sys._getframe(1), source_of(__file__)
            loops = tuple(source.loops_at(frame.f_lineno))
            call = Call(0, frame.f_code, source, frame.f_lineno, loops)
            self._length = Length(Route((call,), (), source.line(frame.f_lineno)), frame, True)
        self.totals.append(self._length.last_step(self.count, not self._resumed_after))


def bar(*args, **options):
    return tqdm(*args, file=io.StringIO(), **options)


@pytest.mark.parametrize(
    ("resumed_after", "totals"), [(0, [None] * 2 + [8] * 6), (1, [None] * 3 + [8] * 4)]
)
def test_epochs_give_a_total_after_a_whole_one(resumed_after, totals):
    steps = Steps(resumed_after)
    for _ in range(4):
        for _ in "ab":
            steps.take()
    assert steps.totals == totals


@pytest.mark.parametrize("batches", [12, 13, 15, 16])
def test_accumulation_in_one_range_behind_a_bar(batches):
    steps = Steps()
    for batch in bar(range(batches)):
        if batch % 4 == 3:
            steps.take()
    assert steps.totals == [None] + [steps.count] * (steps.count - 1)


def test_a_bar_that_moves_with_the_steps_outranks_the_range():
    steps, progress = Steps(), bar(total=5)
    for _ in range(100):
        for _ in "abc":
            steps.take()
            progress.update()
            if steps.count == 5:
                assert steps.totals == [None, 5, 5, 5, 5]
                return
    pytest.fail("the loop was to end at step 5")


def test_bars_of_one_epoch_or_of_batches_give_no_total():
    steps, batches = Steps(), bar(total=12)
    while steps.count < 6:
        with bar(total=3) as epoch:
            for _ in "abc":
                steps.take()
                epoch.update()
                batches.update(2)
    assert steps.totals == [None] * 6
