from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from safelaunch.agent.trainer.resume import load_onto_plain_cpu
from safelaunch.agent.trainer.sampler import SamplerState


def test_an_optimizer_that_the_trainer_wants_on_cpu_0(tmp_path):
    import torch

    path, device = tmp_path / "optimizer.pt", torch.device("cpu", 0)
    torch.save(torch.arange(3), path)
    with pytest.raises(RuntimeError, match="cpu:0"):
        torch.load(path, map_location=device)
    assert load_onto_plain_cpu(torch.load, path, map_location=device).tolist() == [0, 1, 2]
    assert load_onto_plain_cpu(torch.load, path, map_location=torch.device("meta")).is_meta


def test_a_known_sampler_inside_an_unknown_batch_sampler_is_not_vouched_for():
    from torch.utils.data import BatchSampler, DataLoader, RandomSampler

    class Packing(BatchSampler):
        pass

    def is_replayable(batch_sampler_class):
        rows = range(8)
        loader = DataLoader(rows, batch_sampler=batch_sampler_class(RandomSampler(rows), 2, False))
        trainer = SimpleNamespace(callback_handler=SimpleNamespace(train_dataloader=loader))
        return SamplerState(trainer, {}, ExitStack()).is_replayable

    assert is_replayable(BatchSampler)
    assert not is_replayable(Packing)
