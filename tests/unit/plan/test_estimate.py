"""The estimate against recorded runs, public reports and the five incidents."""

import json
from dataclasses import replace
from statistics import median

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks import estimate_grid as grid
from benchmarks.estimate_reports import read_reports
from safelaunch.job.policy import Engine, Evaluation, Job, Loading, Lora, Model, Training
from safelaunch.plan.policy.estimate import estimate
from safelaunch.plan.policy.forecast import forecast
from safelaunch.plan.policy.terms import total
from tests.jobs import plan_models as models
from tests.jobs.plan_reading import job_in, write

GB = 10**9


def test_recorded_runs_lie_within_the_bounds_and_near_the_estimate(tmp_path):
    runs = grid.read_runs()
    scores = {point: grid.score(point, runs[point.name], tmp_path) for point in grid.GRID}
    for point, score in scores.items():
        for estimated in (score.before, score.running):
            assert estimated.peak.low <= score.peak_bytes <= estimated.peak.high, point.name
        assert 1 <= score.running.request_ratio <= 1.4, point.name
        assert 1 <= score.before.request_ratio <= 1.4 or not score.is_length_stated, point.name
        assert score.warnings == [], point.name
    errors = [abs(score.running.error) for point, score in scores.items() if point.held_out]
    assert median(errors) <= 0.05 and max(errors) <= 0.15


def test_public_reports():
    reports = read_reports()
    measured = [report for report in reports if report.used_gb]
    ours = median(abs(report.estimate_gb / report.used_gb - 1) for report in measured)
    theirs = median(abs(report.deepspeed_gb / report.used_gb - 1) for report in measured)
    assert ours <= 0.15 and ours < theirs
    assert [report.id for report in reports if report.outcome == "fit" and report.is_refused] == []


@pytest.mark.parametrize("versions", [{}, {"transformers": (4, 38), "deepspeed": (0, 13, 1)}])
class TestIncidents:
    """At full size, with today's libraries and with those of the reports' time."""

    @staticmethod
    def as_launched(job, versions):
        return forecast(replace(job, versions=versions), {})

    def test_save_spike(self, tmp_path, versions):
        models.write_llama(tmp_path / "llama", models.LLAMA_3_8B, shards=4)
        config = """\
            distributed_type: DEEPSPEED
            mixed_precision: bf16
            num_processes: 4
            deepspeed_config:
              zero_stage: 3
              offload_optimizer_device: cpu
              offload_param_device: cpu
              zero3_init_flag: true
              zero3_save_16bit_model: true
            """
        write(tmp_path, {"zero3.yaml": config, "train.py": ""})
        job = job_in(tmp_path, "train.py --model_name_or_path llama", config_file="zero3.yaml")
        result = self.as_launched(job, versions)
        assert result.peak_phase == "save"
        assert result.counted["train"].likely < 186.7 * GB < result.peak.high

    def test_resume_spike(self, tmp_path, versions):
        models.write_llama(tmp_path / "model", models.LLAMA_1B5, "F32")
        zero = {"stage": 3, "offload_optimizer": {"device": "cpu"}}
        zero["stage3_gather_16bit_weights_on_model_save"] = True
        script = """
            args = TrainingArguments("out", fp16=True, deepspeed="ds.json")
            model = AutoModelForCausalLM.from_pretrained("model")
            Trainer(model, args).train(resume_from_checkpoint="checkpoint-1000")
            """
        write(tmp_path, {"ds.json": json.dumps({"zero_optimization": zero}), "train.py": script})
        job = job_in(tmp_path, "train.py", launcher="deepspeed")
        assert self.as_launched(job, versions).peak_phase == "resume"

    def test_slurm_limit(self, tmp_path, versions):
        neox = {"model_type": "gpt_neox", "hidden_size": 4096, "num_hidden_layers": 32}
        neox |= {"num_attention_heads": 32, "vocab_size": 50432, "torch_dtype": "float16"}
        config = "distributed_type: DEEPSPEED\nnum_processes: 3\ndeepspeed_config: {zero_stage: 1}"
        script = """
            model = AutoModelForCausalLM.from_pretrained("pythia-6.9b", dtype=torch.float32)
            Trainer(model.to("cuda"), TrainingArguments("out")).train()
            """
        default = ".cache/huggingface/accelerate/default_config.yaml"
        write(
            tmp_path,
            {"pythia-6.9b/config.json": json.dumps(neox), default: config, "main.py": script},
        )
        assert self.as_launched(job_in(tmp_path, "main.py"), versions).peak_phase == "setup"

    def test_gather_with_lora(self, tmp_path, versions):
        models.write_llama(tmp_path / "llama", models.LLAMA_2_7B, "F16", shards=2)
        config = "base_model: llama\nadapter: lora\nlora_r: 32\nlora_target_linear: true\n"
        config += "lora_modules_to_save: [embed_tokens, lm_head]\nbf16: true\n"
        write(tmp_path, {"cfg.yml": config, "zero1.json": '{"zero_optimization": {"stage": 1}}'})
        line = "axolotl.cli.train cfg.yml --deepspeed zero1.json"
        job = job_in(tmp_path, line, module=True, environ={"CUDA_VISIBLE_DEVICES": "0,1,2,3"})
        assert self.as_launched(job, versions).peak_phase == "save"

    def test_n_copies(self, tmp_path, versions):
        models.write_llama(tmp_path / "llama", models.LLAMA_2_70B, "F16", shards=15)
        write(tmp_path, {"train.py": ""})
        line = "train.py --model_name_or_path llama --bf16 True --lora_rank 4 --save_strategy no"
        job = job_in(
            tmp_path, line, use_fsdp=True, num_processes=8, fsdp_cpu_ram_efficient_loading="true"
        )
        result = self.as_launched(job, versions)
        assert result.peak_phase == "load" and "save" not in result.phases
        copies = result.peak.likely / (69 * GB * 2)
        assert round(copies) == (1 if versions else 8)


def bytes_per_parameter(engine, phase, **job):
    """Of a model so large that the processes themselves do not count."""
    model = Model(4000 * GB, "a test", stored_dtype="bfloat16")
    training = Training(mixed_precision="bfloat16", optimizer_moments=2, accumulates=False)
    job = Job("", **{"local_ranks": 4, "engine": engine, "training": training, **job})
    return total(estimate(job, model, {})[phase]).likely / model.parameters


ZERO2_OFFLOAD = Engine("deepspeed", zero_stage=2, optimizer_offload="cpu", pins_optimizer=False)
ZERO3 = Engine("deepspeed", zero_stage=3, loads_sharded=True, gathers_on_save=True)
FSDP = Engine("fsdp", gathers_on_save=True)


@pytest.mark.parametrize(
    ("engine", "phase", "job", "expected"),
    [
        (Engine(), "load", {}, 0),
        (Engine(), "load", {"loading": Loading("float32", True)}, 16),
        (Engine(), "load", {"versions": {"transformers": (4, 40)}}, 16),
        (Engine(), "load", {"loading": Loading("float32", True, to_device=True)}, 0),
        (Engine(), "resume", {}, 0),
        (Engine(), "resume", {"versions": {"transformers": (4, 30)}}, 16),
        (ZERO2_OFFLOAD, "train", {}, 18),
        (ZERO2_OFFLOAD, "train", {"nodes": 2}, 9),
        (ZERO2_OFFLOAD, "save", {}, 18 + 8),
        (ZERO2_OFFLOAD, "resume", {}, 18 + 4),
        (ZERO2_OFFLOAD, "resume", {"versions": {"deepspeed": (0, 12)}}, 16 + 12),
        (ZERO3, "train", {}, 0),
        (ZERO3, "save", {}, 2),
        (ZERO3, "resume", {}, 12),
        (replace(ZERO3, optimizer_offload="nvme", parameter_offload="nvme"), "train", {}, 2),
        (FSDP, "save", {}, 8),
        (FSDP, "resume", {}, 16),
        (replace(FSDP, fsdp_version=2), "resume", {}, 8),
        (replace(FSDP, gathers_on_save=False), "save", {"nodes": 4}, 2),
    ],
)
def test_bytes_for_each_parameter_on_a_gpu_node(engine, phase, job, expected):
    assert bytes_per_parameter(engine, phase, **job) == pytest.approx(expected, abs=0.1)


def test_pinning_rounds_blocks_up():
    unpinned = bytes_per_parameter(ZERO2_OFFLOAD, "train")
    pinned = bytes_per_parameter(replace(ZERO2_OFFLOAD, pins_optimizer=None), "train")
    assert pinned - unpinned == pytest.approx(10 * (2**40 / 10**12 - 1))


_DTYPES = st.sampled_from([None, "float32", "bfloat16"])
_MAYBE = st.sampled_from([None, True, False])
_DEVICES = st.sampled_from([None, "cpu", "nvme"])
JOBS = st.builds(
    Job,
    script=st.just(""),
    local_ranks=st.integers(1, 16),
    nodes=st.integers(1, 8),
    model=st.builds(
        Model,
        st.integers(1, 10**12),
        st.just(""),
        st.booleans(),
        stored_dtype=_DTYPES,
        pickled=st.booleans(),
    ),
    loading=st.builds(
        Loading, _DTYPES, st.booleans(), st.sampled_from([None, 4]), _MAYBE, st.integers(1, 2)
    ),
    engine=st.builds(
        Engine,
        st.sampled_from(["torch", "deepspeed", "fsdp"]),
        zero_stage=st.integers(0, 3),
        optimizer_offload=_DEVICES,
        parameter_offload=_DEVICES,
        loads_sharded=_MAYBE,
        gathers_on_save=st.booleans(),
    ),
    training=st.builds(
        Training,
        st.booleans(),
        st.sampled_from([None, "bfloat16"]),
        st.sampled_from([None, Lora(), Lora(merges=True)]),
        may_freeze=st.booleans(),
        loader_workers=st.integers(0, 8),
        data_file_bytes=st.integers(0, GB),
        uses_trl=st.booleans(),
        recomputes=st.booleans(),
        evaluation=st.none() | st.builds(Evaluation, gathers_logits=st.booleans()),
    ),
    versions=st.sampled_from([{}, {"transformers": (4, 30), "deepspeed": (0, 9)}]),
)


@given(JOBS, st.sampled_from([{}, {"share_weights": 1}, {"concurrent_loads": 1}]))
def test_every_term_has_ordered_bounds(job, adjustments):
    for terms in estimate(job, job.model, adjustments).values():
        for term in terms:
            assert 0 <= term.size.low <= term.size.likely <= term.size.high, term
