"""A run's heartbeat, and what it says about whether the run is alive.

Clocks differ between machines, so a heartbeat's time only chooses how long to watch it. A run is
dead once its process is seen to be gone, or its heartbeat is seen to stand still.
"""

from enum import Enum, auto

import msgspec
from msgspec import Struct

HEARTBEAT_FORMAT = 1
BEAT_EVERY_S = 5.0
# 90 s: more than the 60 s for which NFS and object stores may cache what they know of a file.
_SILENT_BEATS = 18
# One that looks long dead is watched only for long enough to rule out a wrong clock.
_LONG_DEAD_BEATS = 60
CONFIRMING_BEATS = 3


class Heartbeat(msgspec.Struct, frozen=True):
    """Fields with defaults may be added. Any other change needs a new format."""

    format: int
    host: str
    pid: int
    time_s: float  # by the writer's clock
    every_s: float
    count: int = 0
    boot_id: str = ""
    pid_scope: str = ""
    start_ticks: int | None = None
    folder: str = ""  # tells the run from a copy of its files
    has_local_lock: bool = False  # on the journal, which lies on a disk of the writer's own
    is_stopping: bool = False
    has_ended: bool = False


class Sighting(Struct, frozen=True):
    """What one reader knows. None stands for what it cannot see."""

    heartbeat: Heartbeat
    now_s: float
    is_process_alive: bool | None = None
    is_locked: bool | None = None  # given only where a lock ends with its holder
    is_same_kernel: bool = False
    unchanged_s: float = 0.0  # for so long this reader has seen the same heartbeat
    has_changed: bool = False  # before that


class Liveness(Enum):
    LIVE = auto()
    LIKELY_LIVE = auto()
    LIKELY_DEAD = auto()
    DEAD = auto()

    @property
    def is_live(self) -> bool:
        return self in (Liveness.LIVE, Liveness.LIKELY_LIVE)


def _is_lock_free(sighting: Sighting) -> bool:
    return sighting.heartbeat.has_local_lock and sighting.is_locked is False


def _age_in_beats(sighting: Sighting) -> float:
    return (sighting.now_s - sighting.heartbeat.time_s) / sighting.heartbeat.every_s


def is_recent(heartbeat: Heartbeat, age_s: float) -> bool:
    return age_s < _SILENT_BEATS * heartbeat.every_s


def patience_s(sighting: Sighting) -> float:
    """How long a heartbeat must stand still for its run to count as dead."""
    looks_dead = _is_lock_free(sighting) or _age_in_beats(sighting) > _LONG_DEAD_BEATS
    beats = CONFIRMING_BEATS if looks_dead and not sighting.has_changed else _SILENT_BEATS
    return beats * sighting.heartbeat.every_s


def judge(sighting: Sighting) -> Liveness:
    """A reader that looks only once may get a LIKELY answer. One that keeps looking gets more."""
    if sighting.heartbeat.has_ended or sighting.is_process_alive is False:
        return Liveness.DEAD
    if sighting.is_process_alive:
        return Liveness.LIVE
    if sighting.is_same_kernel and _is_lock_free(sighting):  # a container that was restarted
        return Liveness.DEAD
    if sighting.is_same_kernel and sighting.heartbeat.has_local_lock and sighting.is_locked:
        return Liveness.LIVE
    if sighting.unchanged_s >= patience_s(sighting):
        return Liveness.DEAD
    if sighting.has_changed:
        return Liveness.LIVE
    age_s = sighting.now_s - sighting.heartbeat.time_s
    return Liveness.LIKELY_LIVE if is_recent(sighting.heartbeat, age_s) else Liveness.LIKELY_DEAD
