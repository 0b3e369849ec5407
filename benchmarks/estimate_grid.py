"""Real training runs under the plain launcher, each measured in a cgroup of its own."""

import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from safelaunch.job.command import Command
from safelaunch.job.read import read_job
from safelaunch.policy.estimate.forecast import Forecast, forecast
from tests.jobs.plan_models import write_llama

SCRIPT = Path(__file__).parent.parent / "tests" / "jobs" / "plan_train.py"
RECORDED = Path(__file__).parent.parent / "tests" / "data" / "grid_peaks.json"
RECORDED_WITH = {"torch": (2, 13), "transformers": (5, 27), "deepspeed": (0, 20, 3)}
SAMPLE_SECONDS = 0.01

# Llama models, as (hidden size, MLP size, layers, vocabulary), stored in bfloat16.
MODELS = {
    "30M": (512, 1376, 4, 16000),
    "80M": (768, 2048, 8, 16000),
    "140M": (1024, 2752, 6, 32000),
    "250M": (1024, 2816, 14, 32000),
}


@dataclass(frozen=True)
class Point:
    model: str
    dtype: str
    ranks: int
    zero_stage: int = 0
    offload: str = ""  # "optimizer", or "both" for parameters too
    lora: str = ""  # "qv", or "all" for every projection and a trained head
    workers: int = 0
    resume: bool = False
    held_out: bool = False  # not looked at while the terms were written

    @property
    def name(self) -> str:
        plain = "ddp" if self.ranks > 1 else "single"
        words = [
            f"{self.model} {self.dtype} x{self.ranks}",
            f"zero{self.zero_stage}" if self.zero_stage else plain,
            self.offload and f"offload-{self.offload}",
            self.lora and f"lora-{self.lora}",
            self.workers and f"workers-{self.workers}",
            self.resume and "resume",
        ]
        return " ".join(word for word in words if word)


GRID = (
    Point("30M", "float32", 1),
    Point("140M", "float32", 1),
    Point("140M", "bfloat16", 1),
    Point("140M", "float32", 2),
    Point("250M", "float32", 2, lora="qv"),
    Point("250M", "bfloat16", 1, lora="qv"),
    Point("80M", "float32", 2, workers=2),
    Point("140M", "bfloat16", 2, zero_stage=1),
    Point("140M", "bfloat16", 2, zero_stage=2),
    Point("140M", "bfloat16", 2, zero_stage=2, offload="optimizer"),
    Point("250M", "bfloat16", 2, zero_stage=2, lora="qv"),
    Point("140M", "bfloat16", 2, zero_stage=3),
    Point("140M", "bfloat16", 2, zero_stage=3, offload="both"),
    Point("250M", "bfloat16", 2, zero_stage=3, lora="qv"),
    Point("80M", "bfloat16", 1, zero_stage=3, offload="optimizer", resume=True),
    Point("80M", "float32", 2, resume=True),
    Point("250M", "float32", 1, held_out=True),
    Point("80M", "bfloat16", 3, held_out=True),
    Point("30M", "float32", 4, workers=1, held_out=True),
    Point("140M", "float32", 4, lora="qv", held_out=True),
    Point("140M", "bfloat16", 2, lora="all", held_out=True),
    Point("80M", "float32", 3, zero_stage=1, held_out=True),
    Point("140M", "bfloat16", 3, zero_stage=1, lora="all", held_out=True),
    Point("80M", "bfloat16", 4, zero_stage=2, held_out=True),
    Point("250M", "bfloat16", 1, zero_stage=2, offload="optimizer", held_out=True),
    Point("80M", "bfloat16", 2, zero_stage=2, resume=True, held_out=True),
    Point("80M", "bfloat16", 3, zero_stage=3, held_out=True),
    Point("250M", "bfloat16", 2, zero_stage=3, offload="optimizer", held_out=True),
    Point("30M", "float32", 2, zero_stage=3, offload="both", held_out=True),
    Point("140M", "bfloat16", 2, zero_stage=3, offload="optimizer", lora="all", held_out=True),
)

_MAKE_MODEL = """
import sys, torch, transformers
hidden, mlp, layers, vocabulary = map(int, sys.argv[2:])
config = transformers.LlamaConfig(hidden_size=hidden, intermediate_size=mlp, vocab_size=vocabulary,
                                  num_hidden_layers=layers, num_attention_heads=hidden // 64)
transformers.LlamaForCausalLM(config).to(torch.bfloat16).save_pretrained(sys.argv[1])
"""


def _model_folder(name: str, work: Path) -> Path:
    folder = work / name
    if not (folder / "model.safetensors").exists():
        command = [sys.executable, "-c", _MAKE_MODEL, str(folder), *map(str, MODELS[name])]
        subprocess.run(command, check=True, capture_output=True)
    return folder


def _deepspeed_config(point: Point) -> dict[str, object]:
    zero: dict[str, object] = {
        "stage": point.zero_stage,
        "reduce_bucket_size": "auto",
        "stage3_gather_16bit_weights_on_model_save": True,
    }
    if point.zero_stage == 3:
        zero |= {
            "stage3_prefetch_bucket_size": "auto",
            "stage3_param_persistence_threshold": "auto",
        }
    if point.offload:
        zero["offload_optimizer"] = {"device": "cpu"}
    if point.offload == "both":
        zero["offload_param"] = {"device": "cpu"}
    return {
        "zero_optimization": zero,
        "bf16": {"enabled": "auto"},
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_accumulation_steps": "auto",
    }


def launch_arguments(point: Point, work: Path, *, resume: bool) -> list[str]:
    """What follows `accelerate launch`, or `safelaunch plan`."""
    words = ["--num_processes", str(point.ranks)]
    if point.ranks > 1:
        words += ["--multi_gpu", "--main_process_port", "29731"]
    words += [str(SCRIPT), "--model_name_or_path", str(_model_folder(point.model, work))]
    words += ["--torch_dtype", point.dtype, "--use_cpu", "--output_dir", str(work / "out")]
    words += ["--max_steps", "4", "--save_steps", "2", "--report_to", "none"]
    words += ["--per_device_train_batch_size", "1", "--max_seq_length", "32"]
    words += ["--dataloader_num_workers", str(point.workers)]
    if point.lora:
        words += ["--use_peft", "--lora_r", "16", "--lora_target_modules", "q_proj", "v_proj"]
    if point.lora == "all":
        words += ["k_proj", "o_proj", "up_proj", "gate_proj", "down_proj"]
        words += ["--lora_modules_to_save", "lm_head"]
    if point.zero_stage:
        config = work / "deepspeed.json"
        config.write_text(json.dumps(_deepspeed_config(point)))
        words += ["--deepspeed", str(config), "--bf16", str(point.dtype == "bfloat16")]
    if resume:
        words += ["--resume_from_checkpoint", str(work / "out" / "checkpoint-2")]
    return words


@contextmanager
def _child_cgroup() -> Iterator[Path]:
    lines = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
    paths = {controllers: path for _, controllers, path in lines}
    own = f"memory{paths['memory']}" if "memory" in paths else paths[""].lstrip("/")
    group = Path("/sys/fs/cgroup", own, f"estimate-grid-{os.getpid()}")
    group.mkdir()
    try:
        yield group
    finally:
        while (group / "cgroup.procs").read_text():
            time.sleep(0.1)
        group.rmdir()


def _unreclaimable_bytes(group: Path) -> int:
    stat = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
    if "anon" in stat:
        kernel = int(stat["kernel"]) - int(stat["slab_reclaimable"])
        return int(stat["anon"]) + int(stat["shmem"]) + kernel
    kernel = int((group / "memory.kmem.usage_in_bytes").read_text())
    return int(stat["rss"]) + int(stat["shmem"]) + kernel


def _run(point: Point, work: Path, *, resume: bool) -> dict[str, int]:
    log = work / "phases.log"
    log.write_text("0 data\n")
    extensions = Path.home() / ".cache" / "safelaunch-tests" / "torch-extensions"
    tools = Path(sys.executable).parent
    environ = {"TORCH_EXTENSIONS_DIR": str(extensions), **os.environ}
    environ |= {"PHASE_LOG": str(log), "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    environ["PATH"] = f"{tools}{os.pathsep}{environ['PATH']}"
    if point.zero_stage and point.ranks == 1:  # accelerate starts one process without these
        environ |= {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}
        environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29731"}
    command = [str(tools / "accelerate"), "launch", *launch_arguments(point, work, resume=resume)]
    samples = []
    with _child_cgroup() as group, (work / "output.log").open("w") as output:
        enter = ["sh", "-c", 'echo $$ > "$0" && exec "$@"', str(group / "cgroup.procs")]
        job = subprocess.Popen(enter + command, env=environ, stdout=output, stderr=output)
        while job.poll() is None:
            samples.append((time.time(), _unreclaimable_bytes(group)))
            time.sleep(SAMPLE_SECONDS)
    if job.returncode:
        raise RuntimeError(f"{point.name} failed:\n{(work / 'output.log').read_text()[-4000:]}")
    marks = [(float(at), phase) for at, phase in map(str.split, log.read_text().splitlines())]
    peaks: dict[str, int] = {}
    for at, used_bytes in samples:
        phase = max(mark for mark in marks if mark[0] <= at)[1]
        peaks[phase] = max(peaks.get(phase, 0), used_bytes)
    return peaks


def measure(point: Point, work: Path) -> dict[str, int]:
    """The peak of unreclaimable memory in each phase. A resume counts as set-up."""
    shutil.rmtree(work / "out", ignore_errors=True)
    peaks = _run(point, work, resume=False)
    if point.resume:
        shutil.rmtree(work / "out" / "checkpoint-4")
        peaks = _run(point, work, resume=True)
    shutil.rmtree(work / "out")
    return peaks


def estimate(point: Point, work: Path) -> Forecast:
    """From the same command line that was run, with the model's headers alone."""
    size = MODELS[point.model]
    write_llama(work / point.model, (*size, size[0]))
    words = launch_arguments(point, work, resume=point.resume)
    options = {"num_processes": str(point.ranks), "multi_gpu": point.ranks > 1}
    script_args = tuple(words[words.index(str(SCRIPT)) + 1 :])
    command = Command("accelerate", (), options, str(SCRIPT), script_args)
    job = read_job(command, environ={"HF_HOME": str(work)}, cwd=work, parameters=None)
    return forecast(replace(job, versions=RECORDED_WITH), {})
