"""Checkpoints with the structure of real ones, made without torch."""

import json
import struct
import zipfile

from safelaunch.sizes import MIB


def write_file(path, fill=b"a"):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".safetensors":
        header = json.dumps(
            {"w": {"dtype": "U8", "shape": [MIB], "data_offsets": [0, MIB]}}
        ).encode()
        path.write_bytes(struct.pack("<Q", len(header)) + header + fill * MIB)
    elif path.suffix == ".json":
        path.write_text("{}")
    else:
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr(zipfile.ZipInfo("archive/data/0"), fill * 1000)


def write_checkpoint(folder, names, fill=b"a"):
    for name in names:
        write_file(folder / name, fill)
    return folder


TRAINER_STATE = [
    "optimizer.pt",
    "scheduler.pt",
    "rng_state_0.pth",
    "rng_state_1.pth",
    "trainer_state.json",
]
TRAINER = ["model.safetensors", *TRAINER_STATE]
PEFT = ["adapter_model.safetensors", "adapter_config.json", *TRAINER_STATE]
SAVE_STATE = ["model.safetensors", "optimizer.bin", "random_states_0.pkl", "random_states_1.pkl"]
