"""`safelaunch plan` and the check before launch, through the real command and libraries."""

import json
import re
import sys

import pytest

from safelaunch.plan.policy.amounts import trainable_parameters
from tests import harness
from tests.jobs.plan_models import LLAMA_1B5, LLAMA_2_7B, LLAMA_3_405B, write_llama
from tests.jobs.plan_reading import job_in, write

OFFLOAD = '{"zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}}}'


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    command = [sys.executable, harness.JOBS / "plan_libraries.py", folder, harness.ROOT / "configs"]
    return folder, json.loads(harness.run(command, folder).ok().stdout.splitlines()[-1])


def test_sizes_agree_with_the_libraries_own_counts(made):
    folder, counts = made
    kinds = [name for name in counts if (folder / name / "config.json").exists()]
    sizes = {kind: job_in(folder, f"x --model_id {kind}").model.parameters for kind in kinds}
    assert len(kinds) > 15
    assert sizes == pytest.approx({kind: counts[kind] for kind in kinds}, rel=0.02)
    for files in ("safetensors", "zip", "legacy"):
        line = f"x --model_id {files} --lora_r 4 --lora_target all --lora_modules_to_save lm_head"
        job = job_in(folder, line)
        assert (job.model.parameters, job.model.stored_dtype) == (counts["saved"], "float16")
        assert trainable_parameters(job, job.model) == counts["trainable"]
        assert job.model.mappable == (files != "legacy")


def test_accelerate_and_deepspeed_accept_the_presets(made):
    expected = {"ddp.yaml": 8, "zero3.yaml": 8, "fsdp2.yaml": 8}
    expected |= {"zero2-offload.json": 2, "zero3-offload.json": 3}
    assert made[1].items() >= expected.items()


def test_a_405b_model_in_200_shards_is_planned_for_another_machine(tmp_path):
    write_llama(tmp_path / "model", LLAMA_3_405B, shards=200)
    write(tmp_path, {"train.py": "open('ran', 'w')"})
    flags = ["--config_file", harness.ROOT / "configs/accelerate/zero3.yaml"]
    flags += ["--num-processes=128", "--num_machines", 16, "--assume-memory", "2T"]
    result = harness.safelaunch(
        ["plan", "--json", *flags, "train.py", "--model_id", "model"], tmp_path
    )
    plan = json.loads(result.ok().stdout)
    assert plan["model"]["parameters"] == 405_853_388_800
    assert (plan["job"]["strategy"], plan["job"]["local_ranks"]) == ("zero3", 8)
    assert plan["as_launched"]["verdict"] == "fits" and not (tmp_path / "ran").exists()


def test_what_plan_refuses_a_launch_refuses_unless_forced(tmp_path):
    write_llama(tmp_path / "model", LLAMA_2_7B)
    write(tmp_path, {"train.py": "open('ran', 'w')", "ds.json": OFFLOAD})
    job = ["--assume-memory", "62G", "train.py", "--model_id", "model", "--deepspeed", "ds.json"]
    assert harness.safelaunch(["plan", *job], tmp_path).status == 78
    refused = harness.safelaunch(["--on-event", "cat > event", *job], tmp_path)
    event = json.loads((tmp_path / "event").read_text())
    assert (event["event"], event["cause"], event["script"]) == ("end", "refused", "train.py")
    assert refused.status == 78 and not (tmp_path / "ran").exists()
    assert "offloaded optimizer state, for 6.74B parameters under ds.json" in refused.said
    harness.safelaunch(["--force", *job], tmp_path).ok()
    assert (tmp_path / "ran").exists()


def test_a_file_that_we_cannot_read_costs_only_the_estimate(tmp_path):
    write(tmp_path, {"train.py": "print('ran')", "cfg.yml": "a: 1\nb: !include other.yml\n"})
    result = harness.safelaunch(
        ["--launcher", "none", sys.executable, "train.py", "cfg.yml"], tmp_path
    )
    assert result.ok().stdout == "ran\n" and "cfg.yml, line 2: " in result.said


def test_an_unknown_model_is_planned_when_the_script_shows_it(tmp_path):
    command = ["--launcher", "none", sys.executable, harness.JOBS / "plan_hidden_model.py"]
    result = harness.safelaunch(command, tmp_path).ok()
    assert "not yet known" in result.said and result.stdout == "trained\n"
    assert "Sequential has 3M parameters: it needs about" in result.said


def test_the_trainer_reports_its_model_and_the_next_plan_is_the_measurement(tmp_path, cgroups):
    # The flag's name is cut short, as argparse allows, so that only the running script knows it.
    job = [harness.JOBS / "plan_train.py", "--model_name_or", harness.tiny_model(), "--use_cpu"]
    job += ["--output_dir", "out", "--max_steps", 40, "--report_to", "none"]

    def as_launched():
        plan = harness.safelaunch(["plan", "--json", *job], tmp_path).ok().stdout
        return json.loads(plan)["as_launched"]

    assert as_launched()["verdict"] == "unknown"
    run = harness.safelaunch(job, tmp_path).ok()
    late_mib = int(re.search(r"parameters: it needs about (\d+) MiB", run.said)[1])
    assert late_mib << 20 == pytest.approx(run.peak_bytes, rel=0.25)
    learned = as_launched()
    assert learned["phases"]["train"]["basis"] == "measured"
    assert learned["peak_bytes"] == pytest.approx(run.peak_bytes, rel=0.25)


def test_a_first_run_that_fetches_its_model_is_learned_from(tmp_path):
    write_llama(tmp_path / "hub", LLAMA_1B5)
    script = "import os, time\nos.rename('hub', 'model')\nheld = b'x' * (300 << 20)\ntime.sleep(1)"
    write(tmp_path, {"train.py": script})
    job = ["--launcher", "none", sys.executable, "train.py", "--model_id", "./model"]
    assert "not yet known" in harness.safelaunch(job, tmp_path).ok().said
    plan = json.loads(harness.safelaunch(["plan", "--json", *job], tmp_path).stdout)
    data = plan["as_launched"]["phases"]["data"]
    assert plan["model"]["parameters"] and data["basis"] == "measured"
    assert data["peak_bytes"] == pytest.approx(300 << 20, rel=0.25)


def test_trl_is_planned_for_its_rows_and_not_for_where_it_would_cut_them(tmp_path, cgroups):
    job = [harness.JOBS / "plan_sft.py", "--model_name_or_path", harness.tiny_model(), "--use_cpu"]
    job += ["--output_dir", "out", "--max_steps", 4, "--report_to", "none", "--bf16", "False"]
    job += ["--use_peft", "--max_length", 10**6, "--per_device_train_batch_size", 32]
    run = harness.safelaunch(["--memory-limit", "1200M", *job], tmp_path).ok()
    assert "may run out" not in run.said
    report = json.loads(harness.safelaunch(["report", "--json"], tmp_path).ok().stdout)
    node = report["nodes"][0]
    assert node["estimated_bytes"] == pytest.approx(node["peak_bytes"], rel=0.15)
