"""Two ranks under the real `accelerate launch`."""

import shutil
import sysconfig
from pathlib import Path

from guest_support import JOB, KERNEL_KILLS, RETRYING, Launch, cgroup, run_all


def the_job_dies_as_a_group_and_the_supervisor_does_not():
    args = [*RETRYING, "--multi_gpu", "--num_processes", 2, JOB, "second_rank_leaks"]
    with cgroup("pod", {"max": "500M", "oom.group": 1}) as group:
        run = Launch(args, group=group, env=KERNEL_KILLS).finish()
    assert "group kill 1" in run.printed
    assert run.kills >= 3
    assert "rank 1 ran out of host RAM while training" in run.said
    assert "the kernel counted 1 OOM kill" in run.said
    assert "finished in attempt 2" in run.said


# accelerate imports transformers if it is installed, which is a quarter of its start.
shutil.rmtree(next(Path(sysconfig.get_path("purelib")).glob("transformers-*.dist-info")))
run_all(the_job_dies_as_a_group_and_the_supervisor_does_not)
