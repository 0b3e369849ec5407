"""Several nodes on this machine, without Slurm, and the job that they train."""

import functools
import json
import sys
import tempfile
from pathlib import Path

from tests import harness
from tests.e2e.support import made, undisturbed

OFFLOAD = '{"zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}}}'
SECRET = {"SAFELAUNCH_PEER_SECRET": "known to this test's nodes"}


def training(calls=1, **arguments):
    script = harness.JOBS / "cluster_train.py"
    return [script, harness.tiny_model(), "--calls", calls, "--arguments", json.dumps(arguments)]


@functools.cache
def undisturbed_weights(calls=1):
    with tempfile.TemporaryDirectory() as folder:
        return undisturbed(Path(folder), training(calls), ranks=2)["weights"]


def start_node(node, nodes, folder, job, ports, flags=(), env=None, prefix=(), **options):
    """One rank under its own supervisor. A launcher between them would only add seconds."""
    place = {"RANK": node, "WORLD_SIZE": nodes, "LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1}
    place |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": ports[0]}
    args = ["--launcher=none", f"--peer-port={ports[1]}", *flags, "python", *job]
    env = place | SECRET | (env or {})
    python = options.get("python") or sys.executable
    command = [*prefix, python, "-m", "safelaunch", *args]
    return harness.Running(command, made(folder), env=env, **options)


def free_ports():
    return harness.free_port(), harness.free_port()


def start_nodes(folders, job, flags=(), env=None):
    ports = free_ports()
    return [
        start_node(node, len(folders), folder, job, ports, flags, env)
        for node, folder in enumerate(folders)
    ]


def finish(nodes):
    return [node.finish() for node in nodes]
