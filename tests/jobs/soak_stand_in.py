"""A two-rank loop with no torch, which starts in a tenth of a second. It is its own launcher.

Its libraries are stand-ins with the names that the agent hooks. Its weights are a hash of every
step so far, so that a step skipped, repeated or resumed from mixed files changes the result.
"""

import argparse
import hashlib
import json
import os
import re
import socket
import struct
import subprocess
import sys
import time
import types
import zipfile
from pathlib import Path

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int)
parser.add_argument("--resume_from_checkpoint")
options = parser.parse_args()
STATE_BYTES = 1 << 20


def launch():
    ranks = []
    for number, end in enumerate(socket.socketpair()):
        place = {"RANK": number, "LOCAL_RANK": number, "WORLD_SIZE": 2, "PEER": end.fileno()}
        environ = os.environ | {name: str(value) for name, value in place.items()}
        ranks.append(
            subprocess.Popen([sys.executable, *sys.argv], env=environ, pass_fds=[end.fileno()])
        )
        end.close()
    while None in (statuses := [rank.poll() for rank in ranks]) and not any(statuses):
        time.sleep(0.01)
    for rank in ranks:
        rank.terminate()
    sys.exit(max(bool(rank.wait()) for rank in ranks))


if "RANK" not in os.environ:
    launch()
RANK = int(os.environ["RANK"])
peer = socket.socket(fileno=int(os.environ["PEER"]))
state = {"weights": b"w" * 32, "optimizer": b"o" * 32, "random": bytes([RANK]) * 32}
hooks = {"pre": [], "post": []}


def exchange(data):
    try:
        peer.sendall(data)
        if len(theirs := peer.recv(len(data), socket.MSG_WAITALL)) == len(data):
            return theirs
    except OSError:
        pass
    raise RuntimeError("Connection closed by peer")


def write_archive(path, data):
    with zipfile.ZipFile(path, "w") as archive, archive.open("data", "w") as member:
        member.write(data * (STATE_BYTES // 32))
        time.sleep(0.01)


def read_archive(path):
    with zipfile.ZipFile(path) as archive:
        return archive.read("data")[-32:]


class Accelerator:
    project_configuration = types.SimpleNamespace(automatic_checkpoint_naming=False)

    distributed_type = "NO"
    prepare = get_state_dict = _prepare_deepspeed = print  # hooked, and never called

    def __init__(self, project_dir=None, project_config=None):
        pass

    def save_state(self, output_dir):
        folder = output_dir
        os.makedirs(folder, exist_ok=True)
        if RANK == 0:
            header = json.dumps({"w": {"data_offsets": [0, STATE_BYTES]}}).encode()
            data = struct.pack("<Q", len(header)) + header + state["weights"] * (STATE_BYTES // 32)
            Path(folder, "model.safetensors").write_bytes(data)
            write_archive(Path(folder, "optimizer.bin"), state["optimizer"])
        write_archive(Path(folder, f"random_states_{RANK}.pkl"), state["random"])

    def load_state(self, input_dir):
        folder = input_dir
        state["weights"] = Path(folder, "model.safetensors").read_bytes()[-32:]
        state["optimizer"] = read_archive(Path(folder, "optimizer.bin"))
        state["random"] = read_archive(Path(folder, f"random_states_{RANK}.pkl"))


def offer(name, **members):
    sys.modules[name] = module = types.ModuleType(name)
    vars(module).update(members)
    if agent := sys.modules.get("safelaunch.agent.hooks"):
        agent._watcher.run_hooks(name, module)


sys.modules["torch"] = types.ModuleType("torch")
offer("accelerate.accelerator", Accelerator=Accelerator, fsdp2_prepare_model=print)
offer(
    "torch.optim.optimizer",
    register_optimizer_step_pre_hook=hooks["pre"].append,
    register_optimizer_step_post_hook=hooks["post"].append,
)


def start_worker():
    requests, answers = os.pipe(), os.pipe()
    if (pid := os.fork()) == 0:
        peer.close()
        os.close(requests[1])
        while request := os.read(requests[0], 8):
            os.write(answers[1], request)
        os._exit(0)
    os.close(answers[1])

    def fetch(step):
        os.write(requests[1], step.to_bytes(8, "big"))
        if not (batch := os.read(answers[0], 8)):
            raise RuntimeError(f"DataLoader worker (pid {pid}) is killed by signal: Killed.")
        return batch

    return fetch


accelerator, done = Accelerator(), 0
if checkpoint := options.resume_from_checkpoint:
    accelerator.load_state(checkpoint)
    done = int(re.search(r"\d+$", checkpoint)[0])
fetch = start_worker()
for step in range(done + 1, options.steps + 1):
    state["random"] = hashlib.sha256(state["random"] + fetch(step)).digest()
    time.sleep(0.015)
    gradient = b"".join(sorted([state["random"], exchange(state["random"])]))
    for hook in hooks["pre"]:
        hook(accelerator)
    state["optimizer"] = hashlib.sha256(state["optimizer"] + gradient).digest()
    state["weights"] = hashlib.sha256(state["weights"] + state["optimizer"]).digest()
    for hook in hooks["post"]:
        hook(accelerator)
    if RANK == 0:
        with open("steps", "a") as steps:
            print(step, file=steps)
    if step % 4 == 0:
        if RANK == 0:  # as save_state does, it deletes the old before it writes the new
            subprocess.run(["rm", "-rf", *Path("disk/out").glob(f"step_{step - 4}")], check=True)
        accelerator.save_state(f"disk/out/step_{step}")
if RANK == 0:
    Path("result.json").write_text(json.dumps({"weights": state["weights"].hex()}))
