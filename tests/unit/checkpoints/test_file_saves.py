"""What plain `torch.save` calls add up to, and what a script is offered of them."""

import pytest

from safelaunch.checkpoints.layouts.verify import judge_all
from safelaunch.checkpoints.policy.saves import entry_of, has_lost_count, is_resume_point
from safelaunch.protocol.files import Holds, state_in
from tests.unit.fake_checkpoints import write_checkpoint

WHOLE, WEIGHTS, OPTIMIZER = [Holds.WEIGHTS, Holds.OPTIMIZER], [Holds.WEIGHTS], [Holds.OPTIMIZER]


@pytest.mark.parametrize(
    "value, expected",
    [
        ({"optimizer": {"param_groups": [], "state": {}}}, {Holds.OPTIMIZER}),
        ([{"global_step": 4}], {Holds.COUNTER}),
        ({"features": [1, 2], "count": 2, "steps": [1]}, set()),
    ],
)
def test_what_a_value_holds(value, expected):
    assert state_in(value) == expected


def test_weights_alone_are_an_export_unless_their_name_gives_their_place():
    names = ["best.pt", "final.safetensors", "model_4.pt", "last.ckpt"]
    assert [is_resume_point(name, WEIGHTS) for name in names] == [False, False, True, True]
    assert is_resume_point("best.pt", WHOLE) and not is_resume_point("features_4.pt", [])


@pytest.mark.parametrize(
    "holds, is_numbered_folder, loads_from_folder, entry",
    [
        ({"last.pt": WHOLE, "best.pt": WEIGHTS}, False, None, "last.pt"),
        ({"model_4.pt": WEIGHTS, "optimizer_4.pt": OPTIMIZER}, False, True, "model_4.pt"),
        ({"model.pt": WEIGHTS, "optimizer.pt": OPTIMIZER}, True, False, "."),
        ({"state.pt": WHOLE}, True, None, "."),
        ({"state.pt": WHOLE}, True, False, "state.pt"),
        ({"state.pt": WHOLE}, False, True, "."),
    ],
)
def test_what_the_script_is_offered(holds, is_numbered_folder, loads_from_folder, entry):
    assert entry_of(holds, is_numbered_folder, loads_from_folder) == entry


@pytest.mark.parametrize(
    "earlier, now, expected",
    [
        ("e1 e2 e3", "e1", True),
        ("e1", "e1", True),
        ("e1 e2 e3", "e4", False),
        ("last last", "last", False),
        ("slot0 slot1 slot0", "slot0", False),
        ("e0/s8 e1/s4", "e2/s4", False),
        ("step8", "epoch1", False),
    ],
)
def test_a_count_that_goes_back(earlier, now, expected):
    assert has_lost_count([f"/run7/{each}" for each in earlier.split()], f"/run7/{now}") == expected


def test_a_layout_of_the_scripts_own_is_unverified_and_a_torn_one_is_bad(tmp_path):
    names = ["unet/weights.safetensors", "optimizer.bin", "random_states_0.pkl"]
    for step in (1, 2):
        write_checkpoint(tmp_path / f"checkpoint-{step}", names)
    (tmp_path / "checkpoint-2/optimizer.bin").write_bytes(b"PK")
    verdicts = judge_all(tmp_path, deep=False)
    assert [(bool(x.problem), x.is_unverified) for x in verdicts] == [(True, True), (True, False)]
