"""In the guest: jobs on a Slurm node that enforces --mem. Prints how each one ended."""

import json
import tempfile
from pathlib import Path

from safelaunch.slurm.controller import Controller
from tests.rigs.slurm import Cluster

STAND_IN = f"python {Path(__file__).with_name('cluster_stand_in.py')}"
SAFELAUNCH = "exec safelaunch --launcher=none --checkpoint-dir=out"
# With much less, the watchdog's margin would be smaller than Python's own pages.
JOB = f"{STAND_IN} --need_mib 720"
LARGE = f"{SAFELAUNCH} --requeue-memory=1100M {JOB} --leak_mib 84"
# Neither the name of the job's cgroup nor its limit shows in there.
CONTAINER = """umount /sys/fs/cgroup; mount -t cgroup2 none /sys/fs/cgroup
mount -o remount,bind,ro /sys/fs/cgroup; cat /proc/self/cgroup"""
LINES = (
    f"{JOB} --steps 12 --leak_mib 7",
    f"{SAFELAUNCH} {JOB} --steps 12 --leak_mib 7",
    LARGE,
    f"exec unshare --cgroup --mount sh -ec '{CONTAINER}; {LARGE}'",
)

with Cluster(tempfile.mkdtemp(), nodes=1, enforces_memory=True, node_mib=1400) as cluster:
    print(Controller(cluster.environ | {"SLURM_JOB_ID": "1"}).allowed_share())
    for line in LINES:
        job = cluster.submit("--mem=800M", "--wrap", line, cwd=tempfile.mkdtemp())
        result = {"state": job.finish(), "restarts": job.field("RestartCnt"), "output": job.output}
        print(json.dumps(result), flush=True)
