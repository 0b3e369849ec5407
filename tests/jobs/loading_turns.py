"""Loads that cannot be shared, followed by each of the ways in which ranks wait for each other.

Moving to the meta device stands in for moving to a GPU: either way the copy leaves host RAM.
"""

import argparse
import gc
import json
import os
import pickle
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed import all_reduce

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("folder", type=Path)
parser.add_argument("scenes", nargs="+")
arguments = parser.parse_args()
rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
WORK_S = 0.5


def meet_by_files(name, pause_s):
    (arguments.folder / f"{name}.{rank}").touch()
    while len(list(arguments.folder.glob(f"{name}.*"))) < world_size:
        if pause_s:
            time.sleep(pause_s)


def work():
    """Stay busy, as a rank does that prepares data between loading and moving its model."""
    until_s = time.monotonic() + WORK_S
    while time.monotonic() < until_s:
        pass


def torch_load():
    load = pickle.loads(pickle.dumps(torch.load))  # as a process pool would
    return torch.nn.ParameterDict(load(arguments.folder / "weights.pt"))


def pretrained(**options):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32, **options)


def quantised():
    from transformers import BitsAndBytesConfig

    return pretrained(quantization_config=BitsAndBytesConfig(load_in_4bit=True))


def diffusion():
    from diffusers import UNet2DModel

    return UNet2DModel.from_pretrained(arguments.folder / "unet")


def held_then_gone(load):
    model = load()
    loaded_at_s = time.monotonic()
    work()
    leaving_at_s = time.monotonic()
    if load is quantised:
        del model  # bitsandbytes does not move to meta
        gc.collect()
    else:
        model.to("meta")
    meet_by_files(f"gone-{scene_number}", pause_s=0)  # spinning, so that idleness frees no turn
    return [loaded_at_s, leaving_at_s]


def held_through(wait):
    weights = torch_load()
    wait()
    return float(weights["w"].detach().sum())


def spin_on(handle):
    """As a rank does that waits for NCCL."""
    while not handle.is_completed():
        pass


def join_group():
    store = dist.FileStore(str(arguments.folder / "store"), world_size)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=world_size)


def failed_load():
    try:
        torch.load(arguments.folder / "torn.pt")
    except Exception as error:
        meet_by_files("failed", pause_s=0)
        return type(error).__name__
    return None


def first_to_load_dies():
    def die_if_first(storage, _):
        try:
            (arguments.folder / "died").touch(exist_ok=False)
        except FileExistsError:
            return storage
        return os.kill(os.getpid(), 9)

    return float(torch.load(arguments.folder / "weights.pt", map_location=die_if_first)["w"].sum())


SCENES = {
    "torch_load": lambda: held_then_gone(torch_load),
    "device_map": lambda: held_then_gone(lambda: pretrained(device_map="auto")),
    "quantised": lambda: held_then_gone(quantised),
    "diffusers": lambda: held_then_gone(diffusion),
    "init_process_group": lambda: held_through(join_group),
    "barrier": lambda: held_through(lambda: spin_on(dist.barrier(async_op=True))),
    "all_reduce": lambda: held_through(lambda: spin_on(all_reduce(torch.ones(1), async_op=True))),
    "ddp": lambda: held_through(
        lambda: torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    ),
    "file_barrier": lambda: held_through(lambda: meet_by_files("late", pause_s=0.05)),
    "failed_load": failed_load,
    "death": first_to_load_dies,
}

results = {}
for scene_number, scene in enumerate(arguments.scenes):
    meet_by_files(f"start-{scene_number}", pause_s=0.01)
    results[scene] = SCENES[scene]()
    (arguments.folder / f"rank{rank}.json").write_text(json.dumps(results))
os._exit(0)  # a peer may be dead, and gloo would wait for it
