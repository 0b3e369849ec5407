"""Command lines and config files, as people write them."""

import base64
import json
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from safelaunch.cli.plan import plan_document
from safelaunch.errors import UsageError
from safelaunch.host.policy import Budget
from safelaunch.job.policy import Loading, Lora
from safelaunch.plan.policy.plan import make_plan
from tests.jobs.plan_models import LLAMA_2_7B, write_llama
from tests.jobs.plan_reading import job_in, write

CONFIGS = Path(__file__).parents[3] / "configs"
PARAMETERS = 6_738_415_616
ZERO3 = {"zero_optimization": {"stage": 3, "offload_optimizer": {"device": "cpu"}}}
ACCELERATE_ZERO3 = """\
    distributed_type: DEEPSPEED
    num_processes: 4
    deepspeed_config:
      zero_stage: 3
      offload_optimizer_device: cpu
      offload_param_device: none
    """


@pytest.fixture
def here(tmp_path):
    write_llama(tmp_path / "llama", LLAMA_2_7B)
    write(tmp_path, {"train.py": "", "zero3.json": json.dumps(ZERO3), "a.yaml": ACCELERATE_ZERO3})
    return tmp_path


@pytest.mark.parametrize(
    "arguments",
    [
        "--model_name_or_path llama",
        "--pretrained_model_name_or_path=llama",
        "--model_id llama",
        "--input-model llama",
        "--model hf --model_args pretrained=llama,dtype=bfloat16",
        "--model_name_or_path ~/llama",
        "--pretrained --model llama",
    ],
)
def test_the_model_is_found_under_its_many_names(here, arguments):
    assert job_in(here, f"train.py {arguments}").model.parameters == PARAMETERS


@pytest.mark.parametrize(
    ("launcher", "options", "expected"),
    [
        ("accelerate", {"multi_gpu": True, "num_processes": 16, "num_machines": 2}, (8, 2)),
        ("accelerate", {"multi_gpu": True}, (3, 1)),
        ("accelerate", {}, (3, 1)),
        ("accelerate", {"cpu": True, "num_processes": 4}, (1, 1)),
        ("accelerate", {"config_file": "a.yaml", "num_processes": 2}, (2, 1)),
        ("torchrun", {"nproc_per_node": 4, "nnodes": "2:4"}, (4, 2)),
        ("torchrun", {"nproc_per_node": "gpu"}, (3, 1)),
        ("deepspeed", {}, (3, 1)),
        ("deepspeed", {"num_gpus": 1}, (1, 1)),
        ("deepspeed", {"include": "localhost:1,3"}, (2, 1)),
        ("deepspeed", {"hostfile": "hosts", "exclude": "c"}, (8, 2)),
    ],
)
def test_ranks_and_nodes(here, launcher, options, expected):
    write(here, {"hosts": "a slots=8\nb slots=8\nc slots=8\n# d slots=8\n"})
    environ = {"CUDA_VISIBLE_DEVICES": "0,1,2", "SLURM_NNODES": "5"}
    job = job_in(here, "train.py --num_processes 9", launcher=launcher, environ=environ, **options)
    assert (job.local_ranks, job.nodes) == expected


def test_the_default_config_is_found_under_hf_home(here):
    write(here, {"hf/accelerate/default_config.yaml": ACCELERATE_ZERO3})
    job = job_in(here, "train.py", environ={"HF_HOME": "~/hf"})
    assert (job.strategy, job.local_ranks) == ("zero3", 4)
    assert (job.engine.optimizer_offload, job.engine.parameter_offload) == ("cpu", None)


def test_an_old_accelerate_config_under_another_name(here):
    text = """\
        distributed_type: FSDP
        fp16: true
        dynamo_backend: NO
        gpu_ids: 1,3
        deepspeed_config:
        main_process_ip: null
        num_processes: '2'
        fsdp_config:
          fsdp_sharding_strategy: 4
          fsdp_backward_prefetch_policy: BACKWARD_PRE
          offload_params: 'TRUE'
        """
    write(here, {"config.sh": text})
    job = job_in(here, "train.py", config_file="config.sh")
    assert (job.strategy, job.local_ranks, job.notes) == ("fsdp", 2, ())
    assert job.engine.parameter_offload and job.engine.shards_within_node
    assert job.engine.loads_sharded and job.training.mixed_precision == "float16"


@pytest.mark.parametrize(("kind", "strategy"), [("MULTI_GPU", "ddp"), ("NO", "single")])
def test_a_section_counts_only_under_its_distributed_type(here, kind, strategy):
    write(here, {"a.yaml": ACCELERATE_ZERO3.replace("DEEPSPEED", kind)})
    assert job_in(here, "train.py", config_file="a.yaml").strategy == strategy


def test_precedence_of_the_zero_stage(here):
    config = {"distributed_type": "DEEPSPEED", "num_processes": 2}
    write(
        here,
        {
            "bare.json": json.dumps(config),
            "auto.json": '{"zero_optimization": {"stage": "auto"}}',
            "zero2.json": '{"zero_optimization": {"stage": 2}}',
        },
    )
    environ = {"ACCELERATE_DEEPSPEED_ZERO_STAGE": "1"}

    def stage(line="train.py", config_file="a.yaml", **options):
        return job_in(here, line, environ=environ, config_file=config_file, **options).strategy

    assert stage(config_file="bare.json") == "zero1"
    assert stage() == "zero3"
    assert stage(zero_stage=1) == "zero1"
    assert stage(zero_stage=1, deepspeed_config_file="auto.json") == "zero1"
    assert stage(zero_stage=1, deepspeed_config_file="zero2.json") == "zero2"
    assert stage("train.py --deepspeed zero3.json", deepspeed_config_file="zero2.json") == "zero3"


@pytest.mark.parametrize(
    "value",
    ["ds.yaml", json.dumps(ZERO3), base64.urlsafe_b64encode(json.dumps(ZERO3).encode()).decode()],
)
def test_a_deepspeed_config_in_any_form(here, value):
    write(here, {"ds.yaml": "// Hjson\n" + json.dumps(ZERO3)[:-1] + ",}"})
    engine = job_in(here, f"train.py --deepspeed '{value}'").engine
    assert (engine.zero_stage, engine.optimizer_offload) == (3, "cpu")


@pytest.mark.parametrize(
    ("zero", "field", "expected"),
    [
        ({"stage": 2, "cpu_offload": True}, "optimizer_offload", "cpu"),
        ({"stage": 2, "offload_param": {"device": "cpu"}}, "parameter_offload", None),
        ({"stage": 3, "offload_optimizer": {"device": "none"}}, "optimizer_offload", None),
        ({"stage": "3", "offload_param": {"device": "NVMe"}}, "parameter_offload", "nvme"),
        ({"stage": 3, "gather_16bit_weights_on_model_save": True}, "gathers_on_save", True),
        ({"stage": 3, "stage3_gather_16bit_weights_on_model_save": True}, "gathers_on_save", True),
        ({"stage": 3, "sub_group_size": 2e8}, "sub_group_size", 200_000_000),
        ({"stage": 3, "sub_group_size": "auto"}, "sub_group_size", 10**9),
    ],
)
def test_deepspeed_keys(here, zero, field, expected):
    write(here, {"ds.json": json.dumps({"zero_optimization": zero})})
    job = job_in(here, "train.py --deepspeed ds.json")
    assert (getattr(job.engine, field), job.notes) == (expected, ())


@pytest.mark.parametrize(
    ("arguments", "environ"),
    [
        ("--fsdp 'full_shard auto_wrap offload'", {}),
        ("--fsdp full_shard offload", {}),
        ("--fsdp full_shard --fsdp_config fsdp.json", {}),
        ("", {"ACCELERATE_USE_FSDP": "true", "FSDP_OFFLOAD_PARAMS": "true"}),
    ],
)
def test_fsdp_with_offload(here, arguments, environ):
    write(here, {"fsdp.json": '{"fsdp_offload_params": true}'})
    job = job_in(here, f"train.py {arguments}", launcher="torchrun", environ=environ)
    assert (job.strategy, job.engine.parameter_offload) == ("fsdp", "cpu")


def test_axolotl(here):
    text = """\
        base_model: llama
        adapter: qlora
        load_in_4bit: true
        lora_r: 32
        lora_target_linear: true
        lora_target_modules:
        lora_modules_to_save: [embed_tokens, lm_head]
        bf16: auto
        learning_rate: 1e-4
        deepspeed:
        fsdp: [full_shard, auto_wrap]
        fsdp_config:
          offload_params: true
          fsdp_state_dict_type: SHARDED_STATE_DICT
        output_dir: ./out
        """
    write(here, {"cfg.yml": text})
    job = job_in(here, "axolotl train cfg.yml", launcher="none")
    assert job.loading == Loading("bfloat16", True, 4, True)
    assert job.training.lora == Lora(32, ("all-linear",), ("embed_tokens", "lm_head"))
    assert job.engine.parameter_offload and not job.engine.gathers_on_save
    assert (job.strategy, job.output_dir, job.notes) == ("fsdp", "./out", ())


def test_axolotl_with_an_empty_adapter_trains_everything(here):
    write(here, {"cfg.yml": "base_model: llama\nadapter:\nlora_r: 8\n"})
    job = job_in(here, "axolotl.cli.train cfg.yml --deepspeed zero3.json", module=True)
    assert (job.strategy, job.training.lora, job.training.may_freeze) == ("zero3", None, False)


@pytest.mark.parametrize(
    "line, environ, ranks",
    [
        ("trl sft --nproc_per_node 2", {}, 2),
        ("trl sft --nproc_per_node gpu", {"NPROC_PER_NODE": "2"}, 4),
        ("axolotl train --launcher torchrun -- --nproc-per-node=3", {}, 3),
        ("axolotl train -- --num_processes 6 --num_machines 2", {}, 3),
        ("llamafactory-cli train", {"NPROC_PER_NODE": "2"}, 2),
        ("lmf train", {"NPROC_PER_NODE": "2", "CUDA_VISIBLE_DEVICES": "0"}, 1),
        (
            "lmf train",
            {"NPROC_PER_NODE": "2", "CUDA_VISIBLE_DEVICES": "", "FORCE_TORCHRUN": "1"},
            2,
        ),
    ],
)
def test_the_ranks_of_a_trainer_that_starts_its_own_launcher(here, line, environ, ranks):
    environ = {"CUDA_VISIBLE_DEVICES": "0,1,2,3"} | environ
    assert job_in(here, line, launcher="none", environ=environ).local_ranks == ranks


def test_llama_factory_with_overrides(here):
    text = "model_name_or_path: other\nfinetuning_type: full\nquantization_bit: 4\nbf16: true\n"
    write(here, {"sft.yaml": text})
    line = (
        "llamafactory-cli train sft.yaml model_name_or_path=llama finetuning_type=lora lora_rank=4"
    )
    job = job_in(here, line, launcher="none")
    assert (job.model.parameters, job.loading.quantised_bits) == (PARAMETERS, 4)
    assert job.training.lora == Lora(4, ("all-linear",))


def test_trl_config_beside_the_launchers(here):
    text = "model_name_or_path: llama\ntorch_dtype: null\nuse_peft: true\nlora_r: 16\n"
    write(here, {"recipe.yaml": text})
    job = job_in(here, "train.py --config recipe.yaml --lora_r 64", config_file="a.yaml")
    assert (job.strategy, job.loading.dtype, job.training.lora.rank) == ("zero3", None, 64)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "No such file"),
        ("a: [\n", "line 2"),
        ("", "found nothing"),
        ("a: 1", "distributed_type"),
    ],
)
def test_a_config_that_the_launcher_would_fail_on_is_an_error(here, text, message):
    if text is not None:
        write(here, {"bad.yaml": text})
    with pytest.raises(UsageError, match=rf"bad\.yaml.*{message}"):
        job_in(here, "train.py", config_file="bad.yaml")


@pytest.mark.parametrize(
    ("name", "text", "note"),
    [
        ("a.yaml", ACCELERATE_ZERO3 + "#" * 300_000, "a.yaml: larger than our limit"),
        ("zero3.json", '{\n"zero_optimization": {"stage": 3\n', "zero3.json, line 3: Expecting"),
        ("zero3.json", '{"zero_optimization":\n{"stage": "III"}}', "zero3.json, line 2: zero_opt"),
        ("zero3.json", "", "zero3.json, line 1: expected keys with values, found nothing"),
        ("cfg.yml", "a: 1\nadapter: lora.\n", "cfg.yml, line 2: adapter is 'lora.', not a method"),
        ("cfg.yml", "a: 1\nb: !include c\n", "cfg.yml, line 2: could not determine"),
    ],
    ids=["large", "torn", "value", "empty", "method", "tag"],
)
def test_a_file_that_only_we_cannot_read_costs_only_the_estimate(here, name, text, note):
    write(here, {"cfg.yml": "a: 1", name: text})
    line = "train.py cfg.yml --model_id llama --deepspeed zero3.json"
    job = job_in(here, line, config_file="a.yaml")
    assert job.notes[0].startswith(note)
    plan = make_plan(job, Budget(1, "tiny"))
    assert (plan.refuses, plan.adjusted.verdict(1)) == (False, "unknown")


def test_flags_that_mean_something_else_to_the_script_are_no_problem(here):
    write(here, {"data.json": "[1, 2]"})
    job = job_in(here, "train.py data.json --bits all --num_workers -1 --cpu many")
    assert job.readable and job.notes == ()


@pytest.mark.parametrize(
    ("preset", "strategy", "offload"),
    [
        ("accelerate/ddp.yaml", "ddp", None),
        ("accelerate/zero3.yaml", "zero3", None),
        ("accelerate/fsdp2.yaml", "fsdp", None),
        ("deepspeed/zero2-offload.json", "zero2", "cpu"),
        ("deepspeed/zero3-offload.json", "zero3", "cpu"),
    ],
)
def test_presets_say_what_their_names_do(here, preset, strategy, offload):
    if preset.endswith(".json"):
        job = job_in(here, f"train.py --deepspeed {CONFIGS / preset}")
    else:
        job = job_in(here, "train.py", config_file=CONFIGS / preset)
    assert (job.strategy, job.engine.optimizer_offload, job.notes) == (strategy, offload, ())
    assert not job.engine.gathers_on_save


_KEYS = "stage sub_group_size cpu_offload offload_optimizer offload_param device ratio buffer_count"
_KEYS += " lora_r use_peft lora_target_modules fsdp fsdp_config dtype bf16 num_workers max_length"
_KEYS += " adapter quantization_bit output_dir revision cache_dir subfolder deepspeed optim"
_ODD = st.sampled_from(
    [None, True, 0, 3, -1, 1e17, 1e400, 0.5, "", "auto", "cpu", "nvme", "\0", []]
)
_KEY = st.sampled_from(_KEYS.split())
_SECTIONS = st.dictionaries(_KEY, _ODD | st.dictionaries(_KEY, _ODD, max_size=3), max_size=5)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=60)
@given(_SECTIONS, _SECTIONS)
def test_any_values_give_a_plan_with_ordered_bounds(here, trainer, zero):
    config = {"deepspeed": {"zero_optimization": zero}, "base_model": "llama", **trainer}
    write(here, {"cfg.json": json.dumps(config)})
    document = plan_document(
        make_plan(job_in(here, "train.py cfg.json"), Budget(2**36, "a test's"))
    )
    for phase in document["as_launched"]["phases"].values():
        assert 0 <= phase["low_bytes"] <= phase["peak_bytes"] <= phase["high_bytes"]
    assert document["as_launched"]["phases"] or document["warnings"] or document["not_found"]
