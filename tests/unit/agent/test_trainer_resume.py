import pytest

from safelaunch.agent.frameworks.trainer.resume import load_onto_plain_cpu


def test_an_optimizer_that_the_trainer_wants_on_cpu_0(tmp_path):
    import torch

    path, device = tmp_path / "optimizer.pt", torch.device("cpu", 0)
    torch.save(torch.arange(3), path)
    with pytest.raises(RuntimeError, match="cpu:0"):
        torch.load(path, map_location=device)
    assert load_onto_plain_cpu(torch.load, path, map_location=device).tolist() == [0, 1, 2]
    assert load_onto_plain_cpu(torch.load, path, map_location=torch.device("meta")).is_meta
