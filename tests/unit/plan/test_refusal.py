"""Jobs that look too large at first sight, and may well fit."""

import pytest

from safelaunch.host.policy import Budget
from safelaunch.job.command import Command
from safelaunch.job.read import read_job
from safelaunch.plan.policy.plan import make_plan
from safelaunch.sizes import GIB
from tests.jobs.plan_models import LLAMA_2_7B, write_llama

SCRIPT = """
parser.add_argument("--model", default="llama")
{before}
arguments = TrainingArguments("out", bf16=True, {keywords})
trainer = Trainer(AutoModel.from_pretrained(args.model{overrides}), arguments)
{train}
"""
USUAL = {
    "before": "",
    "keywords": 'deepspeed="z3.json"',
    "overrides": "",
    "train": "trainer.train()",
}
OFFLOAD = '{"zero_optimization": {"stage": 3, "offload_optimizer": {"device": "cpu"}}}'


def is_refused(folder, environ=None, swap_bytes=0, **changes):
    write_llama(folder / "llama", LLAMA_2_7B)
    (folder / "z3.json").write_text(OFFLOAD)
    (folder / "train.py").write_text(SCRIPT.format(**USUAL | changes))
    command = Command("none", (), {}, "python", ("train.py",))
    job = read_job(command, environ=environ or {}, cwd=folder, parameters=None)
    return make_plan(job, Budget(40 * GIB, "the test's", swap_bytes)).refuses


def test_the_job_as_it_stands_is_refused(tmp_path):
    assert is_refused(tmp_path)


@pytest.mark.parametrize(
    "changes",
    [
        {"environ": {"NNODES": "8"}},
        {"environ": {"WORLD_SIZE": "32", "LOCAL_WORLD_SIZE": "8"}},
        {"swap_bytes": 200 * GIB},
        {"train": "if arguments.do_train: trainer.train()"},
        {"before": 'if args.debug: args.model = "gpt2"'},
        {"overrides": ", num_hidden_layers=2"},
        {"keywords": 'deepspeed="z3.json", save_strategy=strategy()'},
        {
            "before": 'parser.add_argument("--deepspeed_config", default="z3.json")',
            "keywords": "deepspeed=None",
        },
    ],
    ids=str,
)
def test_what_may_need_less_is_not(tmp_path, changes):
    assert not is_refused(tmp_path, **changes)
