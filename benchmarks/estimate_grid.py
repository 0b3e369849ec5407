"""Real training runs under the plain launcher, each measured in a cgroup of its own."""

import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace

import msgspec

from safelaunch.host.policy import Budget
from safelaunch.job.command import Command
from safelaunch.job.policy import Job, Model
from safelaunch.job.read import as_reported, read_job
from safelaunch.plan.planner import Planner
from safelaunch.plan.policy.plan import make_plan
from safelaunch.plan.policy.terms import Span
from safelaunch.protocol.facts import AboutToTrain
from safelaunch.protocol.process import RankInfo
from safelaunch.remedies.table import REMEDIES
from safelaunch.sizes import GIB
from tests.jobs.plan_models import write_llama

SCRIPT = Path(__file__).parent.parent / "tests" / "jobs" / "plan_train.py"
SFT_SCRIPT = SCRIPT.with_name("plan_sft.py")
RECORDED = Path(__file__).parent.parent / "tests" / "data" / "grid_runs.json"
RECORDED_WITH = {"torch": (2, 13), "transformers": (5, 27), "deepspeed": (0, 20, 3), "trl": (1, 21)}
SAMPLE_SECONDS = 0.01

# Llama models, as (hidden size, MLP size, layers, vocabulary), stored in bfloat16.
MODELS = {
    "30M": (512, 1376, 4, 16000),
    "80M": (768, 2048, 8, 16000),
    "140M": (1024, 2752, 6, 32000),
    "250M": (1024, 2816, 14, 32000),
}
# Published models, which TRL's trainer is run on.
HUB_MODELS = {
    "distilgpt2": "distilbert/distilgpt2",
    "SmolLM2": "HuggingFaceTB/SmolLM2-135M-Instruct",
}


@dataclass(frozen=True)
class Point:
    model: str
    dtype: str
    ranks: int
    zero_stage: int = 0
    offload: str = ""  # "optimizer", or "both" for parameters too
    lora: str = ""  # "default", "qv", or "all" for every projection and a trained head
    workers: int = 0
    resume: bool = False
    batch: tuple[int, int] = (1, 32)  # rows, and tokens in each
    evaluation: tuple[str, int, int] | None = None  # what its metrics take, its rows, its batch
    held_out: bool = False  # no term was set from it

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
            self.model in HUB_MODELS and "trl",
            self.batch != (1, 32) and "batch-{}x{}".format(*self.batch),
            self.evaluation and "eval-{}-{}-by-{}".format(*self.evaluation),
        ]
        return " ".join(word for word in words if word)


class Run(msgspec.Struct, omit_defaults=True):
    peaks: dict[str, int]  # of unreclaimable memory in each phase; a resume counts as set-up
    facts: list | None = None  # the fields of the AboutToTrain that rank 0 would have sent
    hub_model: Model | None = None  # so that comparing needs no download


_MODELLED_ON = (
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
    Point("80M", "bfloat16", 3, zero_stage=3),
    Point("250M", "bfloat16", 2, zero_stage=3, offload="optimizer"),
    Point("30M", "float32", 2, zero_stage=3, offload="both"),
    Point("140M", "bfloat16", 2, zero_stage=3, offload="optimizer", lora="all"),
    Point("80M", "bfloat16", 2, zero_stage=3, offload="optimizer", lora="all"),
    Point("140M", "float32", 2, zero_stage=3, lora="all"),
    Point("80M", "float32", 2, zero_stage=3),
    Point("30M", "float32", 1, batch=(8, 256)),
    Point("80M", "float32", 1, lora="qv", batch=(4, 96)),
    Point("30M", "float32", 1, batch=(2, 64), evaluation=("logits", 128, 8)),
    Point("30M", "float32", 1, batch=(2, 128), evaluation=("logits", 48, 16)),
    Point("30M", "float32", 1, lora="qv", batch=(1, 64), evaluation=("logits", 64, 2)),
    Point("30M", "float32", 2, workers=2, batch=(1, 128), evaluation=("loss", 64, 32)),
    Point("30M", "float32", 2, lora="qv", batch=(2, 64), evaluation=("logits", 64, 4)),
    Point("distilgpt2", "float32", 2, lora="default", batch=(8, 32)),
    Point("distilgpt2", "float32", 1, batch=(4, 192)),
    Point("distilgpt2", "float32", 1, lora="default", batch=(2, 48)),
    Point("distilgpt2", "bfloat16", 1, lora="default", batch=(2, 16)),
    Point("SmolLM2", "float32", 1, lora="default", batch=(4, 128)),
)
_HELD_OUT = (
    Point("250M", "float32", 1),
    Point("80M", "bfloat16", 3),
    Point("30M", "float32", 4, workers=1),
    Point("140M", "float32", 4, lora="qv"),
    Point("140M", "bfloat16", 2, lora="all"),
    Point("80M", "float32", 3, zero_stage=1),
    Point("140M", "bfloat16", 3, zero_stage=1, lora="all"),
    Point("80M", "bfloat16", 4, zero_stage=2),
    Point("250M", "bfloat16", 1, zero_stage=2, offload="optimizer"),
    Point("80M", "bfloat16", 2, zero_stage=2, resume=True),
    Point("140M", "bfloat16", 2, zero_stage=3, lora="all"),
    Point("140M", "float32", 2, zero_stage=3, offload="optimizer"),
    Point("80M", "float32", 2, zero_stage=3, lora="qv"),
    Point("30M", "float32", 1, workers=4, batch=(4, 128)),
    Point("80M", "float32", 1, lora="qv", batch=(2, 48), evaluation=("logits", 96, 8)),
    Point("80M", "float32", 1, batch=(1, 128), evaluation=("tokens", 32, 32)),
    Point("30M", "float32", 2, workers=1, batch=(2, 96), evaluation=("logits", 48, 4)),
    Point("distilgpt2", "float32", 2, batch=(2, 48), evaluation=("loss", 16, 8)),
    Point("distilgpt2", "float32", 1, lora="default", workers=2, batch=(8, 96)),
    Point("SmolLM2", "float32", 1, lora="default", batch=(4, 64)),
    Point("SmolLM2", "float32", 2, lora="default", batch=(2, 40)),
)
GRID = (*_MODELLED_ON, *(replace(point, held_out=True) for point in _HELD_OUT))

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
    rows, tokens = map(str, point.batch)
    if point.model in HUB_MODELS:  # TRL loads in float32, and computes in bfloat16 unless told
        words += [str(SFT_SCRIPT), "--model_name_or_path", HUB_MODELS[point.model]]
        words += ["--words", tokens, *["--bf16", "False"] * (point.dtype == "float32")]
    else:
        words += [str(SCRIPT), "--model_name_or_path", str(_model_folder(point.model, work))]
        words += ["--torch_dtype", point.dtype, "--max_seq_length", tokens]
    words += ["--use_cpu", "--output_dir", str(work / "out")]
    words += ["--max_steps", "4", "--save_steps", "2", "--report_to", "none"]
    words += ["--per_device_train_batch_size", rows]
    words += ["--dataloader_num_workers", str(point.workers)]
    if point.evaluation:
        metrics_from, eval_rows, eval_batch = map(str, point.evaluation)
        words += ["--eval_strategy", "steps", "--eval_steps", "3", "--max_eval_samples", eval_rows]
        words += ["--per_device_eval_batch_size", eval_batch]
        words += ["--metrics_from", metrics_from] * (metrics_from != "loss")
    if point.lora:
        words += ["--use_peft", "--lora_r", "16"]
    if point.lora in ("qv", "all"):
        words += ["--lora_target_modules", "q_proj", "v_proj"]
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


def _read(point: Point, work: Path, environ: Mapping[str, str]) -> Job:
    words = launch_arguments(point, work, resume=point.resume)
    script = str(SFT_SCRIPT if point.model in HUB_MODELS else SCRIPT)
    options = {"num_processes": str(point.ranks), "multi_gpu": point.ranks > 1}
    command = Command("accelerate", (), options, script, tuple(words[words.index(script) + 1 :]))
    return read_job(command, environ=environ, cwd=work, parameters=None)


def measure(point: Point, work: Path) -> Run:
    shutil.rmtree(work / "out", ignore_errors=True)
    peaks = _run(point, work, resume=False)
    if point.resume:
        shutil.rmtree(work / "out" / "checkpoint-4")
        peaks = _run(point, work, resume=True)
    shutil.rmtree(work / "out")
    model = _read(point, work, os.environ).model if point.model in HUB_MODELS else None
    return Run(peaks, json.loads((work / "facts.json").read_text()), model)


def read_runs() -> dict[str, Run]:
    return msgspec.json.decode(RECORDED.read_bytes(), type=dict[str, Run])


def write_runs(runs: Mapping[str, Run]) -> None:
    lines = (
        f"{json.dumps(name)}: {msgspec.json.encode(run).decode()}" for name, run in runs.items()
    )
    RECORDED.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def job_before_launch(point: Point, run: Run, work: Path) -> Job:
    """From the same command line that was run, with the model's headers alone."""
    if size := MODELS.get(point.model):
        write_llama(work / point.model, (*size, size[0]))
    job = _read(point, work, {"HF_HOME": str(work), "HF_HUB_OFFLINE": "1"})
    if run.hub_model:
        job = replace(job, model=run.hub_model, guesses=(), may_need_more=False)
    return replace(job, versions=RECORDED_WITH, shm_free_bytes=None, disk_free_bytes=None)


@dataclass(frozen=True)
class Estimate:
    peak: Span
    error: float
    request_ratio: float  # the memory to ask for, over the real peak


@dataclass(frozen=True)
class Score:
    peak_bytes: int
    before: Estimate  # from the command line
    running: Estimate  # once the script has shown its model and data
    is_length_stated: bool  # or else `before` is declared to be a guess
    warnings: list[str]  # of a launch, under a limit of which the peak is 80%


def _estimate(job: Job, peak_bytes: int) -> Estimate:
    plan = make_plan(job, Budget(1024 * GIB, "the benchmark's"), share_weights="off")
    peak = plan.as_launched.peak
    return Estimate(peak, peak.likely / peak_bytes - 1, plan.request_bytes / peak_bytes)


def score(point: Point, run: Run, work: Path) -> Score:
    """With no remedies, as the run had none."""
    peak_bytes, job = max(run.peaks.values()), job_before_launch(point, run, work)
    remedies = [remedy.name for remedy in REMEDIES]
    said: list[str] = []
    limit = Budget(int(peak_bytes / 0.8), "the benchmark's")
    planner = Planner(
        job, limit, [], share_weights="off", force=False, say=said.append, disabled=remedies
    )
    planner.check()
    running = job
    if run.facts:
        info, facts = RankInfo(0, 0, point.ranks, point.ranks), AboutToTrain(*run.facts)
        planner.handle(SimpleNamespace(info=info, answer=lambda _: None), facts)
        running = as_reported(job, facts, info)
    before, after = _estimate(job, peak_bytes), _estimate(running, peak_bytes)
    return Score(peak_bytes, before, after, not job.training.rows_fall_short, said)
