"""What an attempt showed about DeepSpeed or FSDP, for the remedies to go by."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ZeroUsage:
    """The settings that were in force."""

    stage: int = 0
    trains_on_host: bool = False
    offloads_to: frozenset[str] = frozenset()  # cpu or nvme; of the optimizer and the weights
    offloads_optimizer: bool = False
    pins: bool = False
    keeps_gathered_weights: bool = False
    pipelines_loading: bool = False
    gathers_on_save: bool = False


@dataclass(frozen=True)
class EngineUsage:
    zero: ZeroUsage = ZeroUsage()
    had_its_way: bool = False  # at the latest spike, which we had expected to fit
    read_whole_files: bool = False
    loaded_whole: bool = False  # under ZeRO-3, on every rank
    can_relay: bool = False  # several ranks, all on this node, that each load a shard of their own
    has_nothing_to_resume: bool = False  # for certain
    has_nvme_folder: bool = False
