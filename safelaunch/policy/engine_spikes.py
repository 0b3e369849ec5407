"""Whether an engine may make its host copies, and where a light save's bytes wait instead."""

from collections.abc import Mapping

from safelaunch.sizes import MIB

# Serialising may copy once more, and malloc does not reuse all that a gather frees.
_SAFETY_FACTOR = 2
# Room for the checkpoint as well, since it may be on the same disk.
_DISK_FACTOR = 2
_KEPT_FREE_BYTES = 64 * MIB


def is_always_light(setting: str, is_forced: bool) -> bool:
    return setting == "on" or (setting == "auto" and is_forced)


def is_light(setting: str, is_forced: bool, spike_bytes: int, headroom_bytes: int) -> bool:
    is_tight = spike_bytes * _SAFETY_FACTOR + _KEPT_FREE_BYTES > headroom_bytes
    return is_always_light(setting, is_forced) or (setting == "auto" and is_tight)


def ranks_at_once(
    setting: str, is_forced: bool, size_bytes: int, headroom_bytes: int
) -> int | None:
    """How many may flatten together. None means any number."""
    if setting == "off":
        return None
    if is_always_light(setting, is_forced):
        return 1
    return max(1, (headroom_bytes - _KEPT_FREE_BYTES) // max(1, size_bytes * _SAFETY_FACTOR))


def spill_folder(free_bytes_by_folder: Mapping[str, int], spill_bytes: int) -> str | None:
    """The first that has room."""
    needed_bytes = spill_bytes * _DISK_FACTOR + _KEPT_FREE_BYTES
    return next((name for name, free in free_bytes_by_folder.items() if free >= needed_bytes), None)
