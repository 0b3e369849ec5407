"""What cannot be read beforehand is admitted, and then the plan does not say that the job fits."""

import pytest

from safelaunch.cli.plan import plan_document
from safelaunch.host.policy import Budget
from safelaunch.job.policy import Evaluation
from safelaunch.plan.policy.plan import make_plan
from safelaunch.sizes import GIB
from tests.jobs.plan_models import LLAMA_2_7B, write_llama
from tests.jobs.plan_reading import job_in, write

LOAD = 'model = AutoModelForCausalLM.from_pretrained("llama", dtype=torch.bfloat16)\n'


@pytest.fixture
def here(tmp_path):
    write_llama(tmp_path / "llama", LLAMA_2_7B)
    return tmp_path


def planned(here, line, source="", budget_gib=4096, **options):
    write(here, {"train.py": LOAD + source})
    job = job_in(here, line, num_processes=1, **options)
    return job, plan_document(make_plan(job, Budget(budget_gib * GIB, "a test's")))


@pytest.mark.parametrize(
    ("arguments", "source"),
    [
        ("", ""),
        ("--zero_stage 0 --adam_offload False --zero_shot --save_strategy steps", ""),
        ("", "if is_deepspeed_zero3_enabled(): optimizer.zero_grad()"),
        ("", 'add_argument("--use_fsdp", action="store_true")\nif args.use_fsdp: FSDP(model)'),
    ],
)
def test_a_job_with_no_sign_of_an_engine_fits(here, arguments, source):
    _, plan = planned(here, f"train.py {arguments}", source)
    assert (plan["adjusted"]["verdict"], plan["not_found"]) == ("fits", [])


@pytest.mark.parametrize(
    ("arguments", "source", "strategy", "offload"),
    [
        ("--zero_stage 3 --adam_offload", "", "zero3", "cpu"),
        ("--ds.zero_stage 2 --offload", "", "zero2", "cpu"),
        ("", 'parser.add_argument("--zero_stage", default=2)', "zero2", None),
        ("--deepspeed zero3_offload", "", "zero3", "cpu"),
        ("--strategy deepspeed_stage_2_offload", "", "zero2", "cpu"),
        ("--plugin zero2", "", "zero2", None),
        ("--enable_fsdp", "", "single", None),
        ("", "fully_shard(model)", "single", None),
        ("", 'L.Trainer(strategy="fsdp")', "single", None),
    ],
)
def test_an_engine_that_the_script_sets_up(here, arguments, source, strategy, offload):
    job, plan = planned(here, f"train.py {arguments}", source)
    assert (job.strategy, job.engine.optimizer_offload) == (strategy, offload)
    assert plan["adjusted"]["verdict"] == "unknown" and "DeepSpeed or FSDP" in plan["not_found"][0]
    assert not make_plan(job, Budget(GIB, "a test's")).refuses


def test_deepspeeds_launcher_is_a_sign_of_its_engine(here):
    _, plan = planned(here, "train.py", launcher="deepspeed", num_gpus=2)
    assert plan["adjusted"]["verdict"] == "unknown" and "launcher" in plan["not_found"][0]


@pytest.mark.parametrize(
    ("line", "source", "environ", "ranks"),
    [
        ("swift sft --model llama", "", {"NPROC_PER_NODE": "8"}, 8),
        ("swift sft --model llama", "", {}, 1),
        ("lmf train --model_name_or_path llama", "", {}, 1),
        ("python -m torch.distributed.run --nproc_per_node 4 train.py --model llama", "", {}, 4),
        ("python train.py", "mp.spawn(main, nprocs=int(os.environ['GPUS']))", {"GPUS": "8"}, 1),
        ("trl sft --model_name_or_path llama --accelerate_config nowhere", "", {}, 1),
    ],
)
def test_ranks_that_we_do_not_see_started(here, line, source, environ, ranks):
    job, plan = planned(here, line, source, launcher="none", environ=environ)
    assert job.model and job.local_ranks == ranks
    assert plan["adjusted"]["verdict"] == "unknown" and "rank" in plan["not_found"][0]


@pytest.mark.parametrize(
    "arguments", ["--accelerate_config zero3 --num_processes 4", "--config c.yaml"]
)
def test_trls_presets_are_read_from_its_package(here, arguments):
    write(here, {"c.yaml": "accelerate_config: zero3\nnum_processes: 4\n"})
    job, _ = planned(here, f"trl sft --model_name_or_path llama {arguments}", launcher="none")
    assert (job.strategy, job.local_ranks, job.guesses) == ("zero3", 4, ())
    assert job.engine.gathers_on_save and not job.engine.is_guess


def test_a_dtype_that_is_a_guess_matters_only_where_float32_would_not_fit(here):
    write(here, {"other.py": "AutoModel.from_pretrained('llama', dtype=pick())"})
    verdicts = [
        planned(here, "other.py", budget_gib=x)[1]["as_launched"]["verdict"] for x in (45, 90)
    ]
    assert verdicts == ["unknown", "fits"]


@pytest.mark.parametrize(
    ("arguments", "keywords", "evaluation"),
    [
        ("", "compute_metrics=f", None),
        ("--do_eval", "", Evaluation(joins_on_host=False)),
        (
            "--do_eval",
            "compute_metrics=f, preprocess_logits_for_metrics=g",
            Evaluation(joins_on_host=False),
        ),
        (
            "--eval_strategy epoch --max_eval_samples 9 --eval_accumulation_steps 1",
            "compute_metrics=f",
            Evaluation(rows=9, gathers_logits=True),
        ),
    ],
)
def test_what_an_evaluation_gathers(here, arguments, keywords, evaluation):
    job, _ = planned(here, f"train.py {arguments}", f"Trainer(model, {keywords}).train()")
    assert job.training.evaluation == evaluation


def test_logits_of_rows_that_we_cannot_count_fit_only_in_a_mapped_file(here):
    _, plan = planned(here, "train.py --do_eval", "Trainer(model, compute_metrics=f).train()")
    assert (plan["as_launched"]["verdict"], plan["adjusted"]["verdict"]) == ("unknown", "fits")
    assert "rows that it evaluates" in plan["not_found"][-1] and "mapped file" in plan["changes"][0]
