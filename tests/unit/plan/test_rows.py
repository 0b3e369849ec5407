"""The length of a data set's rows, as a rank reports it."""

import datasets
import numpy

from safelaunch.agent.facts import longest_row

ROWS = [{"input_ids": [1] * length} for length in (3, 40, 7)]


def test_rows_are_measured_as_selected():
    table = datasets.Dataset.from_list([*ROWS, {"input_ids": None}])
    assert longest_row(ROWS) == longest_row(table) == 40
    assert longest_row(table.select([2, 0])) == 7
    assert longest_row([{"input_ids": numpy.zeros((1, 9))}]) == 9
    assert longest_row([]) is longest_row(["text"]) is longest_row(None) is None
    assert longest_row(datasets.Dataset.from_dict({"text": ["a"]})) is None


def test_none_of_the_users_code_is_run():
    calls = []

    class Rows(list):
        def __len__(self):
            calls.append("len")
            return 3

    transformed = datasets.Dataset.from_list(ROWS).with_transform(calls.append)
    assert longest_row(Rows(ROWS)) is longest_row(transformed) is None
    assert calls == []
