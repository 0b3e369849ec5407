import pytest

from safelaunch.plan.policy.estimate import estimate
from safelaunch.sizes import MIB
from tests.jobs.plan_reading import job_in, write


@pytest.mark.parametrize(
    "arguments, flags, script, compiles",
    [
        ("--torch_compile", {}, "", True),
        ("", {"dynamo_backend": "inductor"}, "", True),
        ("", {"config_file": "a.yaml"}, "", True),
        ("", {}, "model = torch.compile(model)", True),
        ("", {}, "pattern = re.compile('a')", False),
        ("--torch_compile false", {}, "", False),
    ],
)
def test_each_rank_that_compiles_has_workers(tmp_path, arguments, flags, script, compiles):
    config = "distributed_type: MULTI_GPU\ndynamo_config: {dynamo_backend: INDUCTOR}"
    write(tmp_path, {"train.py": script, "a.yaml": config})
    line = f"train.py {arguments}"
    job = job_in(tmp_path, line, parameters=10**9, multi_gpu=True, num_processes=4, **flags)
    terms = estimate(job, job.model, {})["train"]
    sizes = [term.size.likely for term in terms if "torch.compile" in term.name]
    assert sizes == [4 * 335 * MIB] * compiles
