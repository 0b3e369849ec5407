"""A Trainer script that leaks, hangs or breaks as STRAIN says: `leak=20 crash=5@1`.

A number after `=` is a size in MiB or a step, and one after `@` is a rank. What ends the job
happens once, and leaves a `fired-*` file.
"""

import ctypes
import datetime
import gc
import itertools
import json
import mmap
import os
import signal
import sys
import time
from pathlib import Path

import common
import process_group
import torch
import transformers

MIB = 1 << 20
strain = {}
for entry in os.environ.get("STRAIN", "").split():
    name, _, value = entry.partition("=")
    number, _, rank = value.partition("@")
    if not rank or int(rank) == common.RANK:
        strain[name] = int(number or 0)
held = []
step_times_s = []


def once(name, step):
    if strain.get(name) != step or Path(f"fired-{name}").exists():
        return False
    Path(f"fired-{name}").touch()
    return True


def fill_to(share):
    """Of the limit of the cgroup that safelaunch has made for us."""
    from safelaunch.memory.cgroups.reading import own_cgroup

    group = own_cgroup()
    while group.used_bytes() > group.limit_bytes() * share and held:
        held.pop()
    while group.used_bytes() < group.limit_bytes() * share:
        held.append(mmap.mmap(-1, MIB, flags=mmap.MAP_PRIVATE | mmap.MAP_POPULATE))


def fill_page_cache(mib):
    with open("large-file", "wb") as file:
        for _ in range(mib):
            file.write(bytes(MIB))
        os.fsync(file.fileno())


def thrash():
    fill_page_cache(100)
    fill_to(0.97)
    with open("large-file", "rb") as file:
        pages = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
    while True:
        sum(pages[:: mmap.PAGESIZE])


def stuck_on_a_lock():
    while True:
        signal.pause()


def download(seconds):
    for _ in range(seconds * 10):
        Path("download").write_bytes(bytes(50_000))
        time.sleep(0.1)


def compute(seconds):
    deadline_s = time.monotonic() + seconds
    while time.monotonic() < deadline_s:
        product = torch.ones(200, 200) @ torch.ones(200, 200)
        product.tanh().sum()


def wait_for_the_test():
    Path(f"held-{common.RANK}").touch()
    while not Path("go").exists():
        time.sleep(0.01)


class Strain(transformers.TrainerCallback):
    def on_train_begin(self, args, state, control, **kwargs):
        if "garbage" in strain:
            gc.disable()
        if "cache" in strain:
            fill_page_cache(strain["cache"])

    def on_step_begin(self, args, state, control, **kwargs):
        step = state.global_step + 1
        common.fault(f"step-{step}")
        if "clock" in strain and common.RANK == 0:
            with open("clock", "a") as clock:
                print(os.getpid(), step, time.time(), file=clock)
        time.sleep(strain.get("pause_ms", 0) / 1000)  # stands for waiting on a GPU
        step_times_s.append(time.perf_counter())
        for _ in range(8 * ("churn" in strain)):  # as a collator or an offloaded optimizer does
            (torch.ones(strain["churn"] * MIB // 4) * 2).sum()
        if "leak" in strain:
            held.append(b"x" * strain["leak"] * MIB)
        if "garbage" in strain:
            cycle = [b"x" * strain["garbage"] * MIB]
            cycle.append(cycle)
        if "teeth" in strain:  # up to 95%, three times over, and then level there
            # A steeper tooth is rightly rescued when a busy disk has made a save slow.
            fill_to(0.95 if step > 30 else 0.914 + 0.004 * ((step - 1) % 10))
        if strain.get("hold") == step:
            wait_for_the_test()
        if once("crash", step):
            ctypes.string_at(0)
        if once("hang", step):
            stuck_on_a_lock()
        if once("thrash", step):
            thrash()
        if once("work", step):
            download(4)
            compute(4)
        if once("allocate", step):
            torch.empty(1 << 46, dtype=torch.uint8)
        if strain.get("gpu") == step and args.per_device_train_batch_size > 1:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
        if strain.get("slow") == step and timeout_s() < 60:
            time.sleep(timeout_s() * 3)
        common.note_step(step)

    def on_step_end(self, args, state, control, optimizer, **kwargs):
        # torch saves any object, and loads only those that it trusts.
        optimizer.param_groups[0].pop("started", None)
        if once("unloadable", state.global_step):
            optimizer.param_groups[0]["started"] = datetime.date.min

    def on_prediction_step(self, args, state, control, **kwargs):
        if "gpu_eval" in strain and args.eval_accumulation_steps != 1:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")

    def on_log(self, args, state, control, logs, **kwargs):
        if "log" in strain and common.RANK == 0:
            with open(Path(args.output_dir, "log"), "a") as log:
                print(state.global_step, file=log)


def timeout_s():
    backend = torch.distributed.group.WORLD._get_backend(torch.device("cpu"))
    return backend.options._timeout.total_seconds()


def save_slowly(value, path, *args, **kwargs):
    if str(path).endswith("optimizer.pt") and not Path("go").exists():
        wait_for_the_test()
    real_save(value, path, *args, **kwargs)


def save_unless_rescuing(value, path, *args, **kwargs):
    if any(part.startswith("rescue-") for part in Path(path).parts):
        raise PermissionError(f"{path} is outside the output folder")
    real_save(value, path, *args, **kwargs)


def tidy_up(*_):
    Path(f"tidied-{common.RANK}").touch()
    sys.exit(3)


if "no_rescue" in strain:
    real_save, torch.save = torch.save, save_unless_rescuing
if "hold_save" in strain:
    real_save, torch.save = torch.save, save_slowly
if "own_handlers" in strain:
    signal.signal(signal.SIGTERM, tidy_up)
    signal.signal(signal.SIGUSR1, lambda *_: Path("usr1").touch())
if "timeout" in strain:
    torch.distributed.init_process_group("gloo")  # however long the slower rank's imports take
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
    torch.distributed.init_process_group(
        "gloo",
        init_method=f"file://{Path.cwd()}/store-{os.environ.get('SAFELAUNCH_ATTEMPT')}",
        rank=common.RANK,
        world_size=2,
        timeout=datetime.timedelta(seconds=strain["timeout"]),
    )

arguments = {
    "output_dir": "out",
    "use_cpu": True,
    "per_device_train_batch_size": 2,
    "max_steps": 12,
    "save_steps": 4,
    "logging_steps": 1,
    "report_to": [],
    "disable_tqdm": True,
}
for word in sys.argv[2:]:
    arguments |= json.loads(word)
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
if "float" in strain:
    model = model.float()
if "lora" in strain:
    import peft

    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM"))
trainer = transformers.Trainer(
    model=model,
    args=transformers.TrainingArguments(**arguments),
    train_dataset=common.rows(12 * int(os.environ.get("WORLD_SIZE", 1))),
    eval_dataset=common.rows(4, seed=1),
    callbacks=[Strain()],
)
if "save-" in os.environ.get("FAULTS", ""):
    common.tear_saves(lambda: trainer.state.global_step)
resumes = "resume" in strain and os.path.isdir("out")
trainer.train(transformers.trainer_utils.get_last_checkpoint("out") if resumes else None)
trainer.save_model()
if "time" in strain:
    gaps_s = [after - before for before, after in itertools.pairwise(step_times_s)]
    Path("step-times.json").write_text(json.dumps(gaps_s))
common.write_result(
    weights=common.weights_digest(trainer.model),
    step=trainer.state.global_step,
    epoch=trainer.state.epoch,
    evaluations=[each["step"] for each in trainer.state.log_history if "eval_loss" in each],
)
process_group.leave()
