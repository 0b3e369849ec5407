"""A two-rank diffusers job, killed by the kernel for lack of RAM."""

from safelaunch.sizes import MIB
from tests import harness
from tests.e2e.files_support import digests, plant
from tests.e2e.support import made, span, steps_in

JOB = [harness.JOBS / "files_diffusers.py", "--output_dir", "out", "--checkpoints_total_limit", 2]
LATEST = ["--resume_from_checkpoint", "latest"]


def test_it_resumes_and_leaves_every_file_that_a_plain_run_does(tmp_path, cgroups):
    plain, ours = made(tmp_path / "plain"), made(tmp_path / "ours")
    for folder in (plain, ours):
        theirs = plant(folder / "out", "samples/real.raw", "unet_old/model.safetensors")
    peak_bytes = harness.plain([*harness.ddp_flags(2), *JOB, *LATEST], plain).ok().peak_bytes
    expected = digests(plain / "out")
    assert {
        "checkpoint-8/unet/diffusion_pytorch_model.safetensors",
        "checkpoint-12/unet_ema/diffusion_pytorch_model.safetensors",
        "unet/diffusion_pytorch_model.safetensors",
        "samples/0003.raw",
        *theirs,
    } <= set(expected)

    limit_bytes = peak_bytes + 500 * MIB
    command = ["--watchdog", "off", *harness.ddp_flags(2), *JOB, *LATEST]
    env = {"SPIKE_BYTES": limit_bytes}
    run = harness.safelaunch(command, ours, env=env, limit_bytes=limit_bytes)
    assert run.oom_kills >= 1, run.stderr[-4000:]
    run.ok()
    assert "resumes from" in run.said
    assert steps_in(ours) == f"{span(1, 10)} {span(9, 12)}"
    found = digests(ours / "out")
    assert set(found) == set(expected)
    # The rest are pickles and configs, whose bytes tell how the objects came about.
    exact = [name for name in expected if name.endswith((".safetensors", ".raw"))]
    assert [name for name in exact if found[name] != expected[name]] == []
