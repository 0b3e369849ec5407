"""A loop with no torch that saves as `case.json` says, and is killed where that says.

Its libraries are stand-ins with the names that the agent hooks. It notes each thing that it does
to a file in a ledger, and each attempt first compares the disk with that.
"""

import ctypes
import importlib.machinery
import io
import json
import os
import signal
import struct
import sys
import types
import zipfile
import zlib

from saving_ledger import Ledger

with open("case.json") as file:
    case = types.SimpleNamespace(**json.load(file))
ledger = Ledger(".")
ledger.begin_attempt()
libc = ctypes.CDLL(None)
hooks = {"pre": [], "post": []}
points = step = 0


def point():
    """A place where the job may be killed."""
    global points
    points += 1
    if ledger.attempts <= len(case.kills) and points == case.kills[ledger.attempts - 1]:
        if ledger.attempts in case.supervisor_dies:
            os.kill(os.getppid(), signal.SIGKILL)
        os.kill(os.getpid(), signal.SIGKILL)


def contents(path):
    note = json.dumps([step, ledger.attempts, points]).encode()
    if path.endswith(".json"):
        return note
    data = note.ljust(case.size_bytes)
    if path.endswith(".safetensors"):
        header = json.dumps({"w": {"data_offsets": [0, len(data)]}}).encode()
        return struct.pack("<Q", len(header)) + header + data
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("data", data)
    return buffer.getvalue()


def step_in(path):
    with open(path, "rb") as file:
        data = file.read()
    if zipfile.is_zipfile(buffer := io.BytesIO(data)):
        data = zipfile.ZipFile(buffer).read("data")
    return json.loads(data[data.rindex(b"[") :])[0]


def write(path, is_native=False, is_foreign=False):
    data = contents(path)
    point()
    flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
    descriptor = libc.open(path.encode(), flags, 0o644) if is_native else os.open(path, flags)
    for end in (len(data) // 2, len(data)):
        os.pwrite(descriptor, data[:end], 0)
        ledger.note("write", path, zlib.crc32(data[:end]), is_foreign)
        if end < len(data):
            point()
    os.close(descriptor)


def save_file(tensors, filename):
    """As safetensors 0.8 does, by way of a draft."""
    draft = os.path.join(os.path.dirname(filename), f".tmp{points:03}{ledger.attempts:03}")
    data = contents(filename)
    descriptor = libc.open(draft.encode(), os.O_WRONLY | os.O_CREAT, 0o644)
    os.write(descriptor, data)
    os.close(descriptor)
    point()
    libc.rename(draft.encode(), filename.encode())
    ledger.note("write", filename, zlib.crc32(data), False)


class Accelerator:
    project_configuration = types.SimpleNamespace(automatic_checkpoint_naming=False)
    distributed_type = types.SimpleNamespace(value="NO")
    mixed_precision, gradient_accumulation_steps, _dataloaders = "no", 1, ()
    prepare = get_state_dict = _prepare_deepspeed = print  # hooked, and never called

    def __init__(self, project_dir, project_config=None):
        pass

    def save_state(self, output_dir):
        ledger.note("call", folder := output_dir)
        for name in case.state_files:
            os.makedirs(os.path.dirname(path := f"{folder}/{name}"), exist_ok=True)
            if name.endswith(".safetensors"):
                safetensors.torch.save_file({}, path)
            else:
                torch.save({}, path)
            if case.meanwhile and name == case.state_files[0]:  # as another program would
                write(f"{folder}/{case.meanwhile.format(n=step)}", is_native=True, is_foreign=True)
        point()
        ledger.note("return")

    def load_state(self, input_dir):
        pass


class Libraries:
    members = {  # noqa: RUF012
        "torch": {
            "save": lambda obj, f: write(f, is_native=True),
            "load": lambda f, map_location=None: step_in(f),
            "zeros_like": print,
            "serialization": types.SimpleNamespace(),
        },
        "torch.optim": {},
        "torch.optim.optimizer": {
            "register_optimizer_step_pre_hook": hooks["pre"].append,
            "register_optimizer_step_post_hook": hooks["post"].append,
        },
        "accelerate": {},
        "accelerate.accelerator": {"Accelerator": Accelerator, "fsdp2_prepare_model": print},
        "safetensors": {},
        "safetensors.torch": {"save_file": save_file, "safe_open": print},
    }

    def find_spec(self, name, path, target=None):
        if name in self.members:
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        vars(module).update(self.members[module.__name__], manual_seed=id)


sys.meta_path.insert(1, Libraries())
import accelerate.accelerator  # noqa: E402
import safetensors.torch  # noqa: E402
import torch.optim.optimizer  # noqa: E402


def named(template):
    return template.format(n=step, epoch=(step - 1) // 4)


def write_beside(templates, folder):
    for path in (named(each).replace("FOLDER", folder) for each in templates):
        os.makedirs(os.path.dirname(path), exist_ok=True)
        torch.save([], path) if path.endswith(".pt") else write(path)


def remove(path):
    for name in os.listdir(path) if os.path.isdir(path) else ():
        remove(f"{path}/{name}")
    point()
    if os.path.lexists(path):
        os.rmdir(path) if os.path.isdir(path) else os.unlink(path)
        ledger.note("remove", path)


def save(accelerator, final):
    path = named(case.draft) if case.draft else final
    folder = path if accelerator or case.state_files != [""] else os.path.dirname(path)
    write_beside(case.before, folder)
    if accelerator:
        accelerator.save_state(path)
    for name in [] if accelerator else case.state_files:
        os.makedirs(folder, exist_ok=True)
        ledger.note("call", folder)
        torch.save({"step": step, "param_groups": []}, os.path.join(path, name).rstrip("/"))
        ledger.note("return")
    write_beside(case.after, folder)
    if case.draft:
        if os.path.isdir(final):
            remove(final)
        os.makedirs(os.path.dirname(final), exist_ok=True)
        point()
        os.replace(path, final)
        ledger.note("rename", path, final)


def resume(accelerator):
    if not (checkpoint := os.environ.get("SAFELAUNCH_CHECKPOINT")):
        return 0
    if accelerator:
        accelerator.load_state(checkpoint)
    names = case.state_files if os.path.isdir(checkpoint) else [""]
    paths = [os.path.join(checkpoint, name).rstrip("/") for name in names]
    paths += filter(os.path.exists, [f"{checkpoint}/position.json"])
    steps = set(map(step_in, paths))
    if len(steps) > 1:
        ledger.note("fault", f"{checkpoint} mixes steps {steps}")
    return min(steps)


def main():
    global step
    if case.refuses_used_folder and os.path.exists("out/log.txt") and not ledger.has_saved:
        ledger.note("refuse")
        sys.exit("the output folder is not empty")
    has_engine = case.saves_with == "save_state"
    accelerator = accelerate.accelerator.Accelerator(project_dir="out") if has_engine else None
    os.makedirs("out", exist_ok=True)
    write("out/log.txt")
    earlier = None
    for step in range(resume(accelerator) + 1, case.steps + 1):
        for hook in hooks["pre"] + hooks["post"]:
            hook(ledger)
        ledger.note("step")
        write_beside(case.between * (step % 2), "out")
        if step % 2:
            continue
        final = named(case.paths[step // 2 % len(case.paths)])
        is_old = earlier and not f"{final}/".startswith(f"{earlier}/") and earlier != "out"
        if is_old and case.rotates == "before":
            remove(earlier)
        save(accelerator, final)
        if is_old and case.rotates == "after" and not earlier.startswith(f"{final}/"):
            remove(earlier)
        earlier = final
        point()
    ledger.note("step")
