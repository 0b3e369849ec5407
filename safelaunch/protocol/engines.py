"""Messages about DeepSpeed and FSDP: their settings, and the copies that they make in host RAM."""

from typing import Any

from safelaunch.protocol import Message


class ReadsZeroSettings(Message):
    """Request, whenever DeepSpeed parses a config. Answer: ZeroSettings."""

    section: dict[str, Any]  # `zero_optimization`
    trains_on_host: bool
    pins_by_default: bool = True
    loads_own_shard: bool = True  # no universal checkpoint, and no tensor parallelism


class ZeroSettings(Message):
    section: dict[str, Any]


class WhichEngine(Message):
    """Request, before a load that `zero.Init` will not shard. Answer: Zero3ToCome, or Proceed."""


class Zero3ToCome(Message):
    init_config: dict[str, Any]  # as much of a DeepSpeed config as `zero.Init` needs


class LoadsWhole(Message):
    """Request: ZeRO-3 gets a model that each rank loads whole. Answer: ShardAtLoad, or Proceed."""


class ShardAtLoad(Message):
    pass


class SaveCost(Message):
    """What a save adds to this rank's host RAM, once the engine is set up."""

    plain_bytes: int
    low_memory_bytes: int


class WantToFlatten(Message):
    """Request, before ZeRO-1/2 flatten weights on the host. Answer: Proceed, once it may."""

    size_bytes: int


class Flattened(Message):
    """The copies have left host RAM, or the rank is about to wait for another."""


class AboutToSave(Message):
    """Request, before the engine copies state to the host. Answer: LowMemorySave, or Proceed."""

    spike_bytes: int  # on this node, if the engine has its way; 0 from a rank that copies nothing
    spill_bytes: int  # what a low-memory save writes to a temporary file in its place


class LowMemorySave(Message):
    spill_folder: str | None  # None: no disk has room, so leave out only the needless copies


class AboutToRead(Message):
    """Request, before the engine reads a checkpoint's file whole. Answer: HowToRead, or Proceed."""

    size_bytes: int


class HowToRead(Message):
    is_mapped: bool
