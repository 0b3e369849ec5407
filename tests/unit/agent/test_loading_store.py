import fcntl
import gc
import os
import resource
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from safelaunch.agent.loading import contents, store
from safelaunch.agent.loading.sharing import SharedCopies, unaliased_weights
from safelaunch.agent.loading.store import CannotShareError, Store


@pytest.fixture(autouse=True)
def sharing(monkeypatch):
    monkeypatch.setattr(contents, "_is_sharing", True)


@pytest.fixture
def source():
    # Several chunks, and a last one that is not full.
    return torch.randn(1100, 777, generator=torch.Generator().manual_seed(0)).bfloat16()


@pytest.fixture
def shelf(tmp_path):
    return Store({str(tmp_path): 0})


def whole_files(folder):
    return [file for file in folder.iterdir() if file.suffix != ".part"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_shared_copy_is_what_torch_would_make(shelf, source, dtype, is_transposed):
    source = source.T if is_transposed else source
    shared, expected = shelf.copy_of(source, "w", dtype), source.to(dtype)
    assert torch.equal(shared, expected)
    assert (shared.dtype, shared.stride(), shared._base) == (dtype, expected.stride(), None)
    assert not shared.is_shared()


def test_a_write_reaches_neither_the_file_nor_another_copy(shelf, source, tmp_path):
    first, second = (shelf.copy_of(source, "w", torch.float32) for _ in range(2))
    assert contents.name_if_mapped(first) == contents.name_if_mapped(second) is not None
    first.data[-1, -1] = 42
    (file,) = whole_files(tmp_path)
    assert file.read_bytes() == second.numpy().tobytes() == source.float().numpy().tobytes()
    assert contents.name_if_mapped(first) is None


def test_without_a_page_map_names_still_follow_the_bytes(shelf, source, monkeypatch):
    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(contents, "_was_written_to", refuse)
    first, second, third = (shelf.copy_of(source, "w", torch.float32) for _ in range(3))
    third[0, 0] = 42
    names = [contents.name_if_mapped(each) for each in (first, second, third)]
    assert names[0] == names[1] != names[2]


def test_a_mapping_holds_no_descriptor_and_goes_with_its_storage(shelf, source):
    gc.collect()
    descriptors = len(os.listdir("/proc/self/fd"))
    dropped, moved = (shelf.copy_of(source, "w", torch.float32) for _ in range(2))
    addresses = {dropped.data_ptr(), moved.data_ptr()}
    assert len(os.listdir("/proc/self/fd")) == descriptors
    assert addresses <= contents.shared_regions.keys()
    del dropped
    moved.share_memory_()  # as for a spawned loader worker
    assert not addresses & contents.shared_regions.keys()
    assert torch.equal(moved, source.float())


def test_many_at_once_convert_once(shelf, source, monkeypatch):
    told = []
    monkeypatch.setattr(store.link, "tell", told.append)
    with ThreadPoolExecutor(8) as pool:
        copies = list(pool.map(lambda _: shelf.copy_of(source, "w", torch.float32), range(8)))
    assert all(torch.equal(each, source.float()) for each in copies)
    assert len(told) == 1


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_waiting_rank_finishes_what_a_killed_one_began(shelf, source, tmp_path):
    half_way, signal_half_way = os.pipe()
    if (pid := os.fork()) == 0:
        try:
            write = os.write

            def stall(descriptor, data):
                write(descriptor, b"garbage")
                write(signal_half_way, b".")
                signal.pause()

            os.write = stall
            torch.set_num_threads(1)
            shelf.copy_of(source, "w", torch.bfloat16)
        finally:
            os._exit(1)
    os.close(signal_half_way)
    assert os.read(half_way, 1) == b"."
    os.close(half_way)
    assert [file.read_bytes() for file in tmp_path.glob("*.part")] == [b"garbage"]
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(shelf.copy_of, source, "w", torch.bfloat16)
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
        assert torch.equal(waiting.result(), source)


def test_a_rank_that_stops_writing_holds_nobody_up(shelf, source, tmp_path, monkeypatch):
    monkeypatch.setattr(store, "_LONGEST_SILENCE_S", 0.01)
    with open(tmp_path / "w.part", "w") as draft:
        fcntl.flock(draft, fcntl.LOCK_EX)
        with pytest.raises(CannotShareError, match="another process has held a lock"):
            shelf.copy_of(source, "w", source.dtype)


def test_where_locks_do_nothing_a_second_writer_spoils_nothing(shelf, source, monkeypatch):
    class KilledError(Exception):
        pass

    writes, write = [], os.write

    def interleaved(descriptor, data):
        writes.append(descriptor)
        if descriptor != writes[0]:
            raise KilledError
        if len(writes) == 2:
            with pytest.raises(KilledError):
                shelf.copy_of(source, "w", torch.float32)
        return write(descriptor, data)

    monkeypatch.setattr(fcntl, "flock", lambda *_: None)
    monkeypatch.setattr(os, "write", interleaved)
    assert torch.equal(shelf.copy_of(source, "w", torch.float32), source.float())
    assert len(set(writes)) == 2


def test_a_full_folder_spills_into_the_next(source, tmp_path):
    (full := tmp_path / "full").mkdir()
    (roomy := tmp_path / "roomy").mkdir()
    shelf = Store({str(full): 1 << 60, str(tmp_path / "gone"): 0, str(roomy): 0})
    assert torch.equal(shelf.copy_of(source, "w", torch.float32), source.float())
    assert (len(whole_files(full)), len(whole_files(roomy))) == (0, 1)


def test_a_write_that_fails_half_way_gives_a_private_copy(shelf, source, tmp_path, monkeypatch):
    notices = []
    monkeypatch.setattr(store.link, "notice", notices.append)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (store.CHUNK_BYTES + 100, limits[1]))
    try:
        with SharedCopies(shelf, is_mapped=lambda: False):
            copy = source.to(torch.float32)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert torch.equal(copy, source.float())
    assert not os.listdir(tmp_path)
    assert notices == ["some weights are not shared, so each rank holds its own: File too large"]


def test_mappings_are_left_for_the_allocator(source, tmp_path, monkeypatch):
    gc.collect()
    monkeypatch.setattr(store, "_max_map_count", lambda: 2 * len(contents.shared_regions) + 2)
    shelf = Store({str(tmp_path): 0})
    kept = shelf.copy_of(source, "w", torch.float32)
    with pytest.raises(CannotShareError, match="max_map_count"):
        shelf.copy_of(kept, "w", torch.float32)


def test_calls_that_must_stay_torchs_own(shelf, source):
    shared = shelf.copy_of(source, "w", torch.float32)
    trained = torch.nn.Parameter(shelf.copy_of(source, "w", torch.float32))
    with SharedCopies(shelf):
        assert shared.to("cpu") is shared
        assert shared.to("meta").is_meta
        assert trained.half().grad_fn is not None
        assert torch.equal(shared[:, ::2].half(), source.float().half()[:, ::2])
        assert contents.region_of(shared.half())
        with pytest.raises(RuntimeError, match="nonsense"):
            shared.to("nonsense")


def test_weights_that_alias_are_not_exchanged():
    model = torch.nn.Sequential(*(torch.nn.Linear(128, 128, bias=False) for _ in range(4)))
    model[1].weight = model[0].weight
    model[3].weight.data = model[2].weight.data
    assert [id(weight) for weight in unaliased_weights(model)] == [id(model[0].weight)]
