"""The device's own ways to fail and to wait: the cause, the response, and how long it takes."""

import pytest

from tests import harness
from tests.e2e.support import DIRECT, endings_in, made, span, steps_in
from tests.gpu.support import IS_GPU, loop, plain, result_on_device, torchrun, trainer


def seconds_in_trouble(folder):
    ended_s = harness.journal_records(folder, "attempt_ended")[0]["time_s"]
    return ended_s - (folder / "troubled").stat().st_mtime


def test_running_out_of_gpu_memory_gets_a_smaller_micro_batch(tmp_path):
    command = ["--allow-remedies=micro_batch", *DIRECT, *trainer("--hungry-from=6")]
    said = harness.safelaunch(command, tmp_path).ok().said
    *failures, last = endings_in(tmp_path)
    assert (set(failures), last) == ({"gpu_out_of_memory"}, "success")
    assert "ran out of GPU memory while training" in said and "1/2 of the micro-batch" in said
    assert steps_in(tmp_path).endswith(f"5 {span(5, 12)}")
    result_on_device(tmp_path)


def test_the_drivers_own_refusal_is_gpu_memory_too(tmp_path):
    command = [*DIRECT, *loop("--trouble=refused_by_the_driver")]
    run = harness.safelaunch(command, tmp_path, env={"PYTORCH_NO_CUDA_MEMORY_CACHING": 1})
    assert (tmp_path / "troubled").exists(), run.stderr
    assert endings_in(tmp_path)[0] == "gpu_out_of_memory", run.stderr


def test_a_device_side_assert_is_the_scripts_and_is_not_retried(tmp_path):
    run = harness.safelaunch(["--retries=1", *DIRECT, *loop("--trouble=bad_index")], tmp_path)
    assert ("device-side assert" if IS_GPU else "IndexError") in run.stderr
    assert endings_in(tmp_path) == ["script_error"]


def test_a_rank_that_spins_in_a_sync_is_a_hang(tmp_path):
    command = ["--stall-timeout=3", "--retries=1", *DIRECT, *loop("--trouble=blocked_in_a_sync")]
    said = harness.safelaunch(command, tmp_path).ok().said
    assert endings_in(tmp_path) == ["stalled", "success"]
    assert "rank 0 hung while training" in said and "in blocked_in_a_sync" in said
    assert seconds_in_trouble(tmp_path) < 60  # and so before the kernel ends by itself


def test_a_rank_that_spins_in_a_sync_can_be_stopped(tmp_path):
    flags = ["--grace-period=1", "--launcher=torchrun", *torchrun(1)]
    job = harness.start_safelaunch([*flags, *loop("--trouble=blocked_in_a_sync")], tmp_path)
    job.wait_for(tmp_path / "troubled")
    job.process.terminate()
    assert (job.finish().status, endings_in(tmp_path)) == (143, ["terminated"])
    assert seconds_in_trouble(tmp_path) < 25  # torchrun by itself gives a rank 30 s


def test_a_collective_that_times_out_is_named_and_gets_more_time(tmp_path):
    flags = ["--retries=1", "--launcher=torchrun", *torchrun(1 if IS_GPU else 2)]
    run = harness.safelaunch([*flags, *loop("--trouble=late_for_a_collective")], tmp_path).ok()
    assert ("Watchdog caught collective" if IS_GPU else "Timed out") in run.stderr
    assert endings_in(tmp_path) == ["collective_timeout", "success"]
    assert "letting collectives wait for" in run.said
    assert seconds_in_trouble(tmp_path) < (180 if IS_GPU else 45)


@pytest.mark.parametrize("kind", ["loop", "trainer"])
def test_compiling_is_no_hang_and_gains_no_graph_break(kind, tmp_path):
    job = loop("--compile") if kind == "loop" else trainer(torch_compile=True)
    expected, folder = plain(job, tmp_path / "plain"), made(tmp_path / "ours")
    harness.safelaunch(["--stall-timeout=3", *DIRECT, *job], folder).ok()
    assert endings_in(folder) == ["success"]
    result = result_on_device(folder)
    assert result["graphs"] == expected["graphs"] > 0
    assert result["graph_breaks"] == expected["graph_breaks"]
