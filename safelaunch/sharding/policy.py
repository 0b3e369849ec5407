"""What DeepSpeed's settings say, what remedies change, and whether it may make host copies.

The stage is never touched, and offload is never turned on: an earlier checkpoint would not load.
Nor would it after a move to NVMe, which is why that is only for a run that has none.
"""

from collections.abc import Mapping
from typing import Any

from safelaunch.job.policy import Job
from safelaunch.remedies import engines as remedies
from safelaunch.remedies.row import Adjustments, ZeroUsage
from safelaunch.sizes import MIB

# Serialising may copy once more, and malloc does not reuse all that a gather frees.
_SAFETY_FACTOR = 2
# Room for the checkpoint as well, since it may be on the same disk.
_DISK_FACTOR = 2
_KEPT_FREE_BYTES = 64 * MIB

Section = Mapping[str, Any]

_OFFLOADS = ("offload_optimizer", "offload_param")
# Each may be written with or without `stage3_` before it.
_LIVE_LIMITS = ("max_live_parameters", "max_reuse_distance", "prefetch_bucket_size")


def is_always_low_memory(setting: str, is_forced: bool) -> bool:
    return setting == "on" or (setting == "auto" and is_forced)


def is_low_memory(setting: str, is_forced: bool, spike_bytes: int, headroom_bytes: int) -> bool:
    is_tight = spike_bytes * _SAFETY_FACTOR + _KEPT_FREE_BYTES > headroom_bytes
    return is_always_low_memory(setting, is_forced) or (setting == "auto" and is_tight)


def ranks_at_once(
    setting: str, is_forced: bool, size_bytes: int, headroom_bytes: int
) -> int | None:
    """How many may flatten together. None means any number."""
    if setting == "off":
        return None
    if is_always_low_memory(setting, is_forced):
        return 1
    return max(1, (headroom_bytes - _KEPT_FREE_BYTES) // max(1, size_bytes * _SAFETY_FACTOR))


def spill_folder(free_bytes_by_folder: Mapping[str, int], spill_bytes: int) -> str | None:
    """The first that has room."""
    needed_bytes = spill_bytes * _DISK_FACTOR + _KEPT_FREE_BYTES
    return next((name for name, free in free_bytes_by_folder.items() if free >= needed_bytes), None)


def _offloads(section: Section) -> dict[str, Section]:
    names = _OFFLOADS if section.get("stage") == 3 else _OFFLOADS[:1]
    parts = {name: part for name in names if isinstance(part := section.get(name), dict)}
    return {name: part for name, part in parts.items() if part.get("device") in ("cpu", "nvme")}


def _key(section: Section, name: str) -> str:
    return name if name in section else f"stage3_{name}"


def usage_of(section: Section, trains_on_host: bool, pins_by_default: bool) -> ZeroUsage:
    offloads, stage = _offloads(section), section.get("stage")
    return ZeroUsage(
        stage=stage if isinstance(stage, int) else 0,
        trains_on_host=trains_on_host,
        offloads_to=frozenset(part["device"] for part in offloads.values()),
        offloads_optimizer="offload_optimizer" in offloads,
        pins=any(part.get("pin_memory", pins_by_default) for part in offloads.values()),
        keeps_gathered_weights=stage == 3
        and any(section.get(_key(section, name)) != 0 for name in _LIVE_LIMITS),
        gathers_on_save=section.get(_key(section, "gather_16bit_weights_on_model_save")) is True,
        pipelines_loading=bool(section.get("pipeline_loading_checkpoint")),
    )


def _smaller_sub_groups(section: Section, most_weights: int) -> dict[str, int]:
    """Four buffers of a sub-group's size stay in RAM: with one sub-group, as much as before."""
    stated = section.get("sub_group_size")
    is_small = isinstance(stated, int | float) and stated <= most_weights
    # A journal that has 1 is that of a run which kept the stated size.
    return {} if is_small or most_weights == 1 else {"sub_group_size": most_weights}


def adjusted(section: Section, adjustments: Adjustments, nvme_folder: str | None) -> dict[str, Any]:
    result = dict(section)
    is_stage_3 = section.get("stage") == 3
    for name, part in _offloads(section).items():
        result[name] = part = dict(part)
        if remedies.UNPINNED in adjustments:
            part["pin_memory"] = False
        if part["device"] != "cpu":
            continue
        if remedies.NVME_OFFLOAD in adjustments and is_stage_3:
            # The weights stay: NVMe's buffers for them take a GB, and fail on a large embedding.
            if name == "offload_optimizer":
                part |= {"device": "nvme", "nvme_path": nvme_folder}
                result |= _smaller_sub_groups(section, adjustments[remedies.NVME_OFFLOAD])
        elif remedies.NO_OFFLOAD in adjustments:
            result[name] = {"device": "none"}
    if is_stage_3 and remedies.LIVE_PARAMETERS in adjustments:
        result |= {_key(section, name): 0 for name in _LIVE_LIMITS}
    if is_stage_3 and remedies.PIPELINED_LOADING in adjustments:
        result["pipeline_loading_checkpoint"] = True
    return result


def init_config(job: Job) -> dict[str, Any] | None:
    """What `zero.Init` needs to shard a model for this job. None if it is not to be used."""
    engine = job.engine
    if engine.zero_stage != 3 or engine.parameter_offload == "nvme" or job.loading.quantised_bits:
        return None
    section: dict[str, Any] = {"stage": 3}
    if engine.parameter_offload:
        section["offload_param"] = {"device": "cpu", "pin_memory": bool(engine.pins_parameters)}
    precision = engine.precision or job.training.mixed_precision
    return {
        "train_micro_batch_size_per_gpu": 1,
        "zero_optimization": section,
        "bf16": {"enabled": precision == "bfloat16"},
        "fp16": {"enabled": precision == "float16"},
    }
