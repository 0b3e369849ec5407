"""Resumes that depend on the device or on the libraries' versions."""

import pytest

from tests import harness
from tests.e2e.support import DIRECT, endings_in, strain_job

# torch's own lazy start of CUDA, with a generator on the CPU in place of the driver's.
SETS_A_STATE_BEFORE_CUDA_STARTS = """
import sys, torch
cuda = torch.cuda
cuda.default_generators, cuda._cudart = (torch.Generator(),), object()
cuda.random.device_count = torch._C._cuda_getDeviceCount = lambda: 1
torch._C._cuda_init = lambda: None
if "sets" in sys.argv:
    cuda.set_rng_state(torch.Generator().manual_seed(7).get_state(), 0)
cuda.init()
seed = cuda.default_generators[0].initial_seed()
print("ours" if seed == torch.initial_seed() else seed)
cuda._initialized = False
"""


@pytest.mark.parametrize("word, seed", [("sets", "7"), ("leaves", "ours")])
def test_our_seed_reaches_the_gpu_and_gives_way_to_the_scripts_state(tmp_path, word, seed):
    run = harness.safelaunch([*DIRECT, "-c", SETS_A_STATE_BEFORE_CUDA_STARTS, word], tmp_path).ok()
    assert run.stdout.strip() == seed


LOADS_AN_ADAPTER = """
import peft, torch
from safelaunch.agent.link import link
model = torch.nn.Sequential(torch.nn.Linear(2, 2))
model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["0"]))
model.save_pretrained("adapter")
load = peft.peft_model.load_peft_weights
def note_device(path, device, **options):
    print(device)
    return load(path, device="cpu", **options)
peft.peft_model.load_peft_weights = note_device
torch.cuda.is_available = torch.cuda.is_initialized = lambda: True
torch.cuda.current_device = lambda: 3
for link.phase in ("setup", "resume"):
    model.load_adapter("adapter", "default", is_trainable=True)  # as the Trainer calls it
"""


def test_a_resumed_adapter_goes_to_the_ranks_own_gpu(tmp_path):
    run = harness.safelaunch([*DIRECT, "-c", LOADS_AN_ADAPTER], tmp_path).ok()
    assert run.stdout.split() == ["cuda", "cuda:3"]


# transformers' own check, which takes torch for 2.5 while the file `old-torch` is there.
WITH_OLD_TORCH = """
import os, runpy, sys
import transformers.trainer
from transformers.utils import import_utils
if os.path.exists("old-torch"):
    import_utils.is_torch_greater_or_equal = lambda version, **_: version < "2.6"
del sys.argv[0]
sys.path.insert(0, os.path.dirname(sys.argv[0]))
runpy.run_path(sys.argv[0])
"""


def test_a_torch_that_transformers_refuses_costs_no_checkpoint(tmp_path):
    (tmp_path / "old-torch").touch()
    (tmp_path / "train.py").write_text(WITH_OLD_TORCH)
    command, env = [*DIRECT, "train.py", *strain_job()], {"FAULTS": "step-10"}
    run = harness.safelaunch(command, tmp_path, env=env)
    assert (run.status, endings_in(tmp_path)) == (1, ["killed", "unsupported_versions"])
    assert "upgrade torch to 2.6 or later" in run.said
    assert "the same command continues from out/checkpoint-8" in run.said
    (tmp_path / "old-torch").unlink()
    assert (
        "resumes from out/checkpoint-8" in harness.safelaunch(command, tmp_path, env=env).ok().said
    )


def test_a_pair_that_cannot_resume_is_told_so_at_launch(tmp_path):
    (tmp_path / "torch-2.5.1.dist-info").mkdir()
    run = harness.safelaunch([*DIRECT, "-c", "pass"], tmp_path, env={"PYTHONPATH": tmp_path}).ok()
    assert "a Trainer cannot resume here" in run.said.splitlines()[0]
    assert "on torch 2.5.1; install torch>=2.6" in run.said


SAVES_AND_LOADS = """
import accelerate, numpy, torch
accelerator = accelerate.Accelerator(cpu=True)
accelerator.prepare(torch.nn.Linear(1, 1))
torch.serialization.add_safe_globals([numpy.dtype])
allowed = set(torch.serialization.get_safe_globals())
accelerator.save_state("state")
drawn = torch.rand(1), numpy.random.rand()
accelerator.load_state("state")
assert drawn == (torch.rand(1), numpy.random.rand())
assert allowed == set(torch.serialization.get_safe_globals())
"""


def test_an_old_accelerate_gets_its_random_state_back(tmp_path, old_python):
    plain = harness.run([old_python, "-c", SAVES_AND_LOADS], tmp_path)
    assert "AssertionError" in plain.stderr
    (folder := tmp_path / "ours").mkdir()
    harness.safelaunch([*DIRECT, "-c", SAVES_AND_LOADS], folder, python=old_python).ok()
