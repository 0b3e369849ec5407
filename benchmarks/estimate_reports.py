"""Public reports of host RAM use, as jobs that we can estimate."""

from dataclasses import dataclass
from functools import reduce
from pathlib import Path

import msgspec

from safelaunch.host.policy import Budget
from safelaunch.job.policy import Engine, Job, Loading, Lora, Model, Training
from safelaunch.plan.policy.forecast import PHASES, forecast
from safelaunch.plan.policy.plan import make_plan
from safelaunch.plan.policy.terms import Span

GB = 10**9
REPORTS = Path(__file__).parent.parent / "tests" / "data" / "ram_reports.yaml"
# transformers and DeepSpeed, early in each year.
_VERSIONS = {
    2020: ((3, 1), (0, 3)),
    2021: ((4, 2), (0, 3)),
    2022: ((4, 19), (0, 6)),
    2023: ((4, 29), (0, 9)),
    2024: ((4, 39), (0, 14)),
    2026: ((5, 3), (0, 18, 7)),
}


@dataclass(frozen=True)
class Report:
    id: str
    url: str
    year: int
    billions: float
    engine: str
    phase: str
    outcome: str
    ranks: int = 1
    nodes: int = 1
    sharded: bool = False
    offload: str | None = None
    gathers: bool = True
    mixed: bool = False
    lora: bool = False
    bits: int | None = None
    dtype: str | None = None
    to_device: bool = False
    copies: int = 1
    ram_gb: float | None = None
    used_gb: float | None = None
    snapshot: bool = False
    assumed: str = ""
    vague: bool = False

    @property
    def job(self) -> Job:
        is_zero = self.engine.startswith("zero")
        transformers, deepspeed = _VERSIONS[self.year]
        return Job(
            script=self.id,
            local_ranks=self.ranks,
            nodes=self.nodes,
            model=Model(int(self.billions * GB), "the report", exact=False),
            loading=Loading(self.dtype, bool(self.dtype), self.bits, self.to_device, self.copies),
            engine=Engine(
                name="deepspeed" if is_zero else self.engine.rstrip("12"),
                zero_stage=int(self.engine[-1]) if is_zero else 0,
                fsdp_version=2 if self.engine == "fsdp2" else 1,
                optimizer_offload=self.offload and "cpu",
                parameter_offload="cpu" if self.offload == "both" else None,
                loads_sharded=self.sharded,
                gathers_on_save=self.gathers,
            ),
            training=Training(
                mixed_precision="bfloat16" if self.mixed else None,
                lora=Lora() if self.lora else None,
                optimizer_moments=2,
                uses_trainer=True,
            ),
            versions={"transformers": transformers, "deepspeed": deepspeed},
        )

    @property
    def estimate(self) -> Span:
        """Of the reported phase for a snapshot, else the peak up to the end of that phase."""
        counted = forecast(self.job, {}).counted
        phases = [self.phase] if self.snapshot else PHASES[: PHASES.index(self.phase) + 1]
        return reduce(Span.at_least, (counted[phase] for phase in phases if phase in counted))

    @property
    def estimate_gb(self) -> float:
        return self.estimate.likely / GB

    @property
    def deepspeed_gb(self) -> float:
        """`estimate_zero{2,3}_model_states_mem_needs`; stage 2's stands in for other engines."""
        loaded = 0 if self.engine == "zero3" and self.sharded else 4 * self.ranks
        offloaded = 0.0
        if self.offload:
            offloaded = 18 if self.engine == "zero3" and self.offload == "both" else 16
        if self.engine == "zero3":
            offloaded /= self.nodes
        return self.billions * max(loaded, offloaded) * 1.5

    @property
    def is_refused(self) -> bool:
        """On the RAM that the run had. Where that is not stated, on a tenth more than it used."""
        budget = Budget(int((self.ram_gb or (self.used_gb or 0) * 1.1) * GB), "the report's")
        return make_plan(self.job, budget, share_weights="off").refuses


def read_reports() -> list[Report]:
    return msgspec.yaml.decode(REPORTS.read_bytes(), type=list[Report])
