"""What we gather is what transformers' own container would have, wherever it is kept."""

import errno
import os
from pathlib import Path

import numpy
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.trainer_pt_utils import EvalLoopContainer

from safelaunch.agent.evaluation import gatherer, nested, rows
from safelaunch.agent.evaluation.gatherer import Gatherer
from safelaunch.agent.link import link
from safelaunch.protocol.memory import GatherInFile

TYPES = [torch.float32, torch.bfloat16, torch.float16, torch.int64, torch.bool]
SHAPES = st.lists(st.tuples(st.integers(1, 5), st.integers(1, 6)), min_size=1, max_size=7)


@pytest.fixture(scope="module", autouse=True)
def small_pieces():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gatherer, "_LEAST_BYTES_WORTH_A_FILE", 0)
        for module in (gatherer, rows):
            patch.setattr(module, "PIECE_BYTES", 150)
        patch.setattr(gatherer.heap, "trim", lambda: None)
        yield


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return str(tmp_path_factory.mktemp("scratch"))


def batch(count, width, dtype=torch.float32):
    logits = torch.randn(count, 3, width).transpose(1, 2).to(dtype)
    others = [{"ids": torch.randint(9, (count, width + 1))}, torch.rand(count)]
    return logits, others, torch.rand(())


def gathered(container, batches, every=0):
    for number, each in enumerate(batches, 1):
        container.add(each)
        if every and number % every == 0:
            container.to_cpu_and_numpy()
    return container.get_arrays()


def check(batches, folder, joins=True, every=0, fitting=0):
    """The first so many questions are answered with: it fits. Returns the arrays."""
    answers = iter([None] * fitting)
    find_file = lambda: next(answers, GatherInFile(folder, None))  # noqa: E731
    ours = gathered(Gatherer(EvalLoopContainer(joins), find_file, lambda: None), batches, every)
    theirs = gathered(EvalLoopContainer(joins), batches, every)

    def described(array):
        return type(array), array.dtype, array.shape, array.flags.writeable, array.tobytes()

    assert nested.mapped(described, ours) == nested.mapped(described, theirs)
    return ours


def mapping_of(array):
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(each, 16) for each in line.split()[0].split("-"))
        if start <= array.ctypes.data < end:
            return line
    return ""


def is_mapped_from(folder, array):
    return folder in (line := mapping_of(array)) and line.endswith("(deleted)")


@settings(max_examples=40)
@given(SHAPES, st.sampled_from(TYPES), st.booleans(), st.integers(0, 3), st.integers(0, 3))
def test_the_arrays_are_the_same_and_in_a_file_with_no_name(
    folder, shapes, dtype, joins, every, fitting
):
    arrays = check([batch(*each, dtype) for each in shapes], folder, joins, every, fitting)
    is_told = len(shapes) > 1 + fitting
    assert {is_mapped_from(folder, each) for each in nested.leaves(arrays)} == {is_told}
    assert os.listdir(folder) == []


@settings(max_examples=20)
@given(SHAPES, st.booleans(), st.integers(0, 3))
def test_they_are_the_same_with_no_disk(shapes, joins, every):
    check([batch(*each) for each in shapes], None, joins, every)


def test_writing_to_one_needs_no_disk_and_reaches_no_other_process(folder):
    array = check([torch.ones(2, 3), torch.ones(2, 4)], folder)
    assert mapping_of(array).split()[1] == "rw-p"
    array += 1
    assert array[3, 3] == 2


@pytest.mark.parametrize("joins", [True, False])
@pytest.mark.parametrize("call", ["pwrite", "fdatasync"])
def test_a_disk_that_fails_at_any_write_costs_one_line(folder, monkeypatch, joins, call):
    batches = [batch(4, width)[0] for width in (2, 3, 5, 4)]
    real, calls, said = getattr(os, call), [], []
    monkeypatch.setattr(link, "notice", said.append)

    def failing(descriptor, *args):
        calls.append(call)
        if len(calls) != fails_at:
            return real(descriptor, *args)
        if args:  # it got half way
            real(descriptor, args[0][: len(args[0]) // 2], args[1])
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, call, failing)
    fails_at = 0
    check(batches, folder, joins)
    assert len(calls) >= len(batches) and said == []
    for fails_at in range(1, len(calls) + 1):  # noqa: B007
        calls.clear()
        check(batches, folder, joins)
        assert "No space left" in said.pop() and said == []


@pytest.mark.parametrize("every", [0, 2])
@pytest.mark.parametrize(
    "odd",
    [
        torch.ones(2, 3, 2, dtype=torch.int64),
        torch.ones(2, 5, 2, dtype=torch.float64),
        torch.ones(2, 5, 1),
        torch.ones(0, 3, 2),
        torch.nn.Parameter(torch.ones(2, 3, 2), requires_grad=False),
    ],
)
def test_a_batch_of_another_kind_goes_the_librarys_way(folder, odd, every):
    check([*torch.rand(3, 2, 3, 2), odd, torch.rand(1, 4, 2)], folder, every=every)


def test_what_the_library_refuses_is_refused_in_its_words(folder):
    ours = Gatherer(EvalLoopContainer(), lambda: GatherInFile(folder, None), lambda: None)
    with pytest.raises(AssertionError, match="to have the same type"):
        gathered(ours, [(torch.ones(1),), (torch.ones(1),), [torch.ones(1)]])


def test_the_containers_own_attributes_have_all_that_was_added(folder):
    ours = Gatherer(EvalLoopContainer(), lambda: GatherInFile(folder, None), lambda: None)
    for value in range(3):
        ours.add(torch.tensor([value]))
    assert ours.tensors.tolist() == [0, 1, 2]
    ours.add(torch.tensor([3]))
    assert numpy.array_equal(ours.get_arrays(), range(4))
