"""Tensors that are moved into a temporary file, and out of a checkpoint's mapping."""

import errno
import gc
import os
import resource
import signal
from pathlib import Path

import pytest

from safelaunch.agent.link import link
from safelaunch.agent.sharding.resumes import unmap_tensors
from safelaunch.agent.sharding.spill import Spill
from safelaunch.sizes import MIB


@pytest.fixture
def torch():
    import torch

    return torch


def is_mapped(path):
    gc.collect()
    return str(path) in Path("/proc/self/maps").read_text()


def test_spilled_tensors_are_equal_separate_and_leave_no_file(torch, tmp_path):
    spill = Spill(str(tmp_path))
    originals = [
        torch.tensor(3.5),
        torch.arange(35).reshape(5, 7)[1:3],
        torch.rand(3, 5).bfloat16(),
        torch.rand(17 * MIB),  # more than the first mapping holds
        torch.rand(9) > 0.5,
    ]
    copies = [spill.copy(each) for each in originals]
    spill.close()
    for original, copy in zip(originals, copies, strict=True):
        assert copy.dtype == original.dtype and torch.equal(copy, original)
        assert copy.untyped_storage().nbytes() == original.nbytes
    assert spill.moved(copies[1]) is copies[1]
    assert is_mapped(tmp_path) and os.listdir(tmp_path) == []
    del copies, copy, spill
    assert not is_mapped(tmp_path)


def test_a_full_disk_leaves_the_rest_in_ram(torch, tmp_path, monkeypatch):
    said = []
    monkeypatch.setattr(link, "notice", said.append)
    spill, small, large = Spill(str(tmp_path)), torch.rand(100), torch.rand(17 * MIB)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN  # as Python sets it
    resource.setrlimit(resource.RLIMIT_FSIZE, (100 * MIB, limits[1]))
    try:
        first, second, third = spill.moved(small), spill.moved(large), spill.moved(small)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        spill.close()
    assert first is not small and torch.equal(first, small)
    assert second is large and third is small
    assert len(said) == 1 and "File too large" in said[0]


def test_a_moving_tensor_is_right_at_all_times_and_ends_in_the_file(torch, tmp_path):
    spill, originals = Spill(str(tmp_path)), [torch.rand(MIB), torch.rand(3), torch.rand(2, MIB)]
    results = []
    for original in originals:
        results.append(spill.moving(original))
        assert torch.equal(results[-1], original)
        assert spill.moving(results[-1]) is results[-1]  # as for a tied weight
    results.append(spill.moving(originals[0]))
    spill.close()
    for original, result in zip([*originals, originals[0]], results, strict=True):
        assert torch.equal(result, original) and result.data_ptr() != original.data_ptr()
        assert result.untyped_storage().nbytes() == original.nbytes
    assert is_mapped(tmp_path)


def test_a_write_that_fails_in_the_background_loses_nothing(torch, tmp_path, monkeypatch):
    def pwrite(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    said = []
    monkeypatch.setattr(link, "notice", said.append)
    monkeypatch.setattr(os, "pwrite", pwrite)
    spill, originals = Spill(str(tmp_path)), [torch.rand(MIB), torch.rand(MIB)]
    results = [spill.moving(each) for each in originals]
    spill.close()
    assert [each.data_ptr() for each in results] == [each.data_ptr() for each in originals]
    assert len(said) == 1 and "No space left" in said[0]


def test_what_is_kept_of_a_mapped_file_survives_its_truncation(torch, tmp_path):
    path = tmp_path / "optimizer.pt"
    path.write_bytes(torch.arange(MIB, dtype=torch.float32).numpy().tobytes())
    mapping = torch.UntypedStorage.from_file(str(path), False, 4 * MIB)
    moments = torch.empty(0).set_(mapping[4096 : 2 * MIB])
    fragment = moments[10:20]
    with torch.device("meta"):  # as under `set_default_device("cuda")`
        unmap_tensors([mapping])
    del mapping
    assert not is_mapped(path)
    os.truncate(path, 0)
    moments += 1
    assert fragment.tolist() == [1025.0 + index for index in range(10, 20)]
