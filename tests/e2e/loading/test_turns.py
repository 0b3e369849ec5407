"""Loads that cannot be shared take turns, and no way of waiting for another rank deadlocks."""

import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack, closing
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path

import pytest

from safelaunch.loading.handler import LoadHandler
from safelaunch.loading.policy import LONGEST_TURN_AFTER_LOAD_S
from safelaunch.protocol import Notice, Proceed
from safelaunch.protocol.loading import AboutToWait, TurnOver
from safelaunch.protocol.process import Hello, RankInfo
from safelaunch.ranks.server import Server
from safelaunch.remedies.table import CONCURRENT_LOADS
from safelaunch.sizes import GIB, MIB
from tests.harness import JOBS, free_port, run, safelaunch

JOB = JOBS / "loading_turns.py"
UNSHAREABLE = ["torch_load", "device_map", "diffusers"]
# Not a dependency of the tests: once installed, every job that uses peft imports it.
if find_spec("bitsandbytes"):
    UNSHAREABLE.append("quantised")
WAITS = ["init_process_group", "barrier", "all_reduce", "ddp", "file_barrier"]
WITH_AGENT = """
import runpy, sys
from safelaunch.agent import hooks, patches
from safelaunch.agent.link import link
link.connect("socket")
hooks.install(each for each in patches.PATCHES if each.home.startswith("loading."))
del sys.argv[0]
runpy.run_path(sys.argv[0])
"""
PREPARE = """
import sys, torch
torch.save({"w": torch.ones(int(sys.argv[1]) // 4)}, "weights.pt")
if "diffusers" in sys.argv:
    from diffusers import UNet2DModel
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    UNet2DModel(block_out_channels=[32], **blocks).save_pretrained("unet")
"""


def one_at_a_time(folder, scenes):
    """Two ranks and the real handler, capped at one load however much memory there is.

    No launcher stands between them, so a rank outlives its peer. Returns their exit statuses
    and the number of turns that they gave up themselves.
    """
    handler = LoadHandler(
        share_weights="on",
        adjustments={CONCURRENT_LOADS: 1},
        scratch_name="unused",
        headroom_bytes=lambda: 100 * GIB,
        say=print,
    )
    turns_given_up = waits = 0
    with ExitStack() as stack:
        directory = os.open(folder, os.O_RDONLY)  # the folder's own path may be too long
        stack.callback(os.close, directory)
        server = stack.enter_context(closing(Server(Path(f"/proc/self/fd/{directory}/socket"))))
        ranks = []
        for number in map(str, range(2)):
            env = {"RANK": number, "LOCAL_RANK": number, "WORLD_SIZE": "2"}
            env |= {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
            argv = [sys.executable, "-c", WITH_AGENT, JOB, "llama", ".", *scenes]
            ranks.append(
                stack.enter_context(subprocess.Popen(argv, cwd=folder, env=os.environ | env))
            )
            stack.callback(ranks[-1].kill)
        # Sooner than the last resort, which would hide a turn that was not given up.
        deadline_s = time.monotonic() + LONGEST_TURN_AFTER_LOAD_S
        while any(rank.poll() is None for rank in ranks):
            assert time.monotonic() < deadline_s, "deadlock"
            assert all(rank.poll() != 1 for rank in ranks), "a rank raised"
            for peer, message in server.receive(0.05):
                turns_given_up += message == TurnOver()
                waits += message == AboutToWait()
                deliver(handler, peer, message)
            handler.tick(time.monotonic())
    assert handler.concurrent_loads == 1
    assert waits >= 2 * (len(WAITS) - 1), "each rank asks before each wait but the one by files"
    return [rank.returncode for rank in ranks], turns_given_up


def deliver(handler, peer, message):
    assert not isinstance(message, Notice), message
    if message is None:
        handler.drop(peer)
    elif isinstance(message, Hello):
        peer.pid = message.pid
        peer.answer(Proceed())  # loading needs nothing from a Welcome
    elif isinstance(message, RankInfo):
        peer.info = message
    else:
        handler.handle(peer, message)


def reports(folder):
    return [json.loads(path.read_text()) for path in sorted(folder.glob("rank?.json"))]


def assert_never_in_ram_together(folder, scene):
    stays = sorted(report[scene] for report in reports(folder))
    assert len(stays) > 1
    assert all(left_s < loaded_s for (_, left_s), (loaded_s, _) in pairwise(stays)), scene


@pytest.fixture
def folder(tmp_path):
    run([sys.executable, JOBS / "loading_models.py", "1M", "llama"], tmp_path).ok()
    run([sys.executable, "-c", PREPARE, 40 * MIB, "diffusers"], tmp_path).ok()
    (tmp_path / "torn.pt").write_bytes((tmp_path / "weights.pt").read_bytes()[:-MIB])
    return tmp_path


def test_turns_last_until_the_copy_has_gone_and_never_deadlock(folder):
    scenes = [*UNSHAREABLE, *WAITS, "failed_load", "death"]
    statuses, turns_given_up = one_at_a_time(folder, scenes)

    assert sorted(statuses) == [-9, 0]
    for scene in UNSHAREABLE:
        assert_never_in_ram_together(folder, scene)
    for report in reports(folder):
        assert [report[scene] for scene in WAITS] == [10 * MIB] * len(WAITS)
        assert report["failed_load"] in ("RuntimeError", "OSError")
    assert [report["death"] for report in reports(folder) if "death" in report] == [10 * MIB]
    assert turns_given_up >= 2 * (len(scenes) - 1)


def test_turns_fit_a_job_that_the_plain_launcher_loses(cgroups, tmp_path):
    limit_bytes = 2200 * MIB  # the imports and one copy, but not two
    (tmp_path / "plain").mkdir()
    run([sys.executable, "-c", PREPARE, 900 * MIB], tmp_path).ok()
    (tmp_path / "plain/weights.pt").symlink_to(tmp_path / "weights.pt")

    def job():
        return ["--nproc_per_node", 3, "--master_port", free_port(), JOB, "-", ".", "torch_load"]

    died = run(["torchrun", *job()], tmp_path / "plain", limit_bytes=limit_bytes)
    assert died.status != 0
    assert died.oom_kills

    result = safelaunch(["--launcher", "torchrun", *job()], tmp_path, limit_bytes=limit_bytes).ok()
    assert "attempt 2" not in result.said
    assert_never_in_ram_together(tmp_path, "torch_load")
