"""The remedy table's rows for DeepSpeed or FSDP."""

from collections.abc import Callable

from safelaunch.protocol import Phase
from safelaunch.remedies.row import AFTER_LOADING, EngineUsage, Remedy, Usage

LIGHT_ENGINE = "light_engine"
PIPELINED_LOADING = "pipelined_loading"
UNPINNED = "unpinned"
LIVE_PARAMETERS = "live_parameters"
ZERO_INIT = "zero_init"
NVME_OFFLOAD = "nvme_offload"
NO_OFFLOAD = "no_offload"

_NVME_SUB_GROUP_WEIGHTS = 10**8  # a tenth of DeepSpeed's default; its buffers take 1.5 GiB


def _when(applies: Callable[[EngineUsage], bool]) -> Callable[[Usage], int | None]:
    return lambda usage: 1 if applies(usage.engine) else None


def _can_pipeline(engine: EngineUsage) -> bool:
    # On several nodes, DeepSpeed's last local rank sends to one that does not receive.
    is_possible = engine.zero.stage == 3 and engine.can_relay
    return is_possible and engine.read_whole_files and not engine.zero.pipelines_loading


def _can_move_to_nvme(engine: EngineUsage) -> bool:
    # A checkpoint from before the move would not load after it.
    is_possible = engine.zero.stage == 3 and engine.has_nvme_folder and engine.has_nothing_to_resume
    # Without the gather the Trainer saves twice, and the second copy of the NVMe files raises.
    is_possible &= engine.zero.gathers_on_save
    return is_possible and engine.zero.offloads_optimizer and engine.zero.offloads_to == {"cpu"}


ENGINE_REMEDIES = (
    Remedy(
        name=LIGHT_ENGINE,
        phases=frozenset({Phase.SETUP, Phase.RESUME, Phase.SAVE, Phase.FINAL}),
        saves="the engine's copies at set-up, save and resume",
        costs="a slower set-up; temporary disk space at each save",
        next_value=_when(lambda engine: engine.had_its_way),
        describe=lambda _: "setting up, saving and resuming without the engine's host copies",
        by_hand=lambda _: "--light-engine on",
    ),
    Remedy(
        name=PIPELINED_LOADING,
        phases=frozenset({Phase.RESUME}),
        saves="the other ranks' optimizer shards, as read",
        costs="a slower resume",
        next_value=_when(_can_pipeline),
        describe=lambda _: "loading ZeRO-3's shards one rank after another",
    ),
    Remedy(
        name=UNPINNED,
        phases=AFTER_LOADING | {Phase.LOAD},
        saves="the rounding of pinned blocks up to powers of two",
        costs="slower copies to and from the GPU",
        next_value=_when(lambda engine: engine.zero.pins and not engine.zero.trains_on_host),
        describe=lambda _: "not pinning ZeRO's offloaded state",
    ),
    Remedy(
        name=LIVE_PARAMETERS,
        phases=frozenset({Phase.TRAIN, Phase.EVALUATE}),
        saves="the gathered weights of layers that are not running",
        costs="more gathers in each step",
        next_value=_when(
            lambda each: each.zero.trains_on_host and each.zero.keeps_gathered_weights
        ),
        describe=lambda _: "gathering each ZeRO-3 layer only while it runs",
    ),
    Remedy(
        name=ZERO_INIT,
        phases=frozenset({Phase.LOAD, Phase.SETUP}),
        saves="a whole model on each rank",
        costs="the script sees empty weights after loading; other random draws",
        next_value=_when(lambda engine: engine.loaded_whole),
        describe=lambda _: "sharding the model as it loads, with zero.Init",
        needs_opt_in=True,
    ),
    Remedy(
        name=NVME_OFFLOAD,
        phases=AFTER_LOADING,
        saves="the optimizer's state, but for its buffers",
        costs="slower steps; the checkpoints then resume only under safelaunch, on NVMe",
        next_value=lambda usage: (
            _NVME_SUB_GROUP_WEIGHTS if _can_move_to_nvme(usage.engine) else None
        ),
        describe=lambda _: "offloading the optimizer to NVMe in place of host RAM",
        needs_opt_in=True,
    ),
    Remedy(
        name=NO_OFFLOAD,
        phases=AFTER_LOADING | {Phase.LOAD},
        saves="all offloaded state",
        costs="GPU memory; a small drift; the checkpoints then load only without offload",
        next_value=_when(
            lambda each: each.zero.offloads_to == {"cpu"} and not each.zero.trains_on_host
        ),
        describe=lambda _: "keeping ZeRO's state on the GPU, without offload",
        needs_opt_in=True,
    ),
)
