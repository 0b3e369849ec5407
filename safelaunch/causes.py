"""The ways in which an attempt can end. These names appear in the journal and in JSON output."""

from collections.abc import Sequence
from dataclasses import dataclass

from msgspec import Struct


class Cause:
    SUCCESS = "success"
    OUT_OF_MEMORY = "out_of_memory"
    RESCUED = "rescued"  # saved and stopped before memory ran out
    KILLED = "killed"
    SHARED_MEMORY_FULL = "shared_memory_full"
    GPU_OUT_OF_MEMORY = "gpu_out_of_memory"
    COLLECTIVE_TIMEOUT = "collective_timeout"
    STALLED = "stalled"
    CRASH = "crash"
    TRANSIENT_ERROR = "transient_error"
    DEVICE_FAULT = "device_fault"
    DISK_FULL = "disk_full"
    BAD_CHECKPOINT = "bad_checkpoint"
    UNSUPPORTED_VERSIONS = "unsupported_versions"  # of libraries, which refuse a good checkpoint
    HOOK_FAILED = "hook_failed"
    SCRIPT_ERROR = "script_error"
    INTERRUPTED = "interrupted"
    TERMINATED = "terminated"
    STOPPED = "stopped"  # by `safelaunch stop`
    TIME_LIMIT = "time_limit"
    NODE_LOST = "node_lost"
    SUPERVISOR_LOST = "supervisor_lost"
    DIFFERENT_JOB = "different_job"


MEMORY_CAUSES = (Cause.OUT_OF_MEMORY, Cause.RESCUED)
STOP_CAUSES = (Cause.STOPPED, Cause.INTERRUPTED, Cause.TERMINATED, Cause.TIME_LIMIT)
STOP_REQUEST = -1  # `safelaunch stop`, where a wait would return the number of a signal
RETRY_ON_ANY = "any"  # as the value of --retry-on


class Sign:
    """How we know that memory ran out, or was about to."""

    CGROUP_KILL = "cgroup_kill"
    HOST_KILL = "host_kill"
    USER_SPACE_KILLER = "user_space_killer"
    ALLOCATOR = "allocator"
    NO_TIME_TO_SAVE = "no_time_to_save"
    OVER_CAP = "over_cap"
    THRASHING = "thrashing"
    FORECAST = "forecast"


class Link(Struct, frozen=True):
    """One exception in a chain of causes."""

    types: Sequence[str]  # its class and the bases, as `package.Class`
    text: str
    errno: int | None = None
    status: int | None = None  # HTTP's


@dataclass(frozen=True)
class Failure:
    """A rank that raised, exited with an error, or vanished."""

    time_s: float
    rank: int | None
    phase: str
    step: int | None
    status: int | None = None  # negative for a signal; None if nobody saw it
    exception: str | None = None
    said_goodbye: bool = False
    was_loading_checkpoint: bool = False
    chain: tuple[Link, ...] = ()  # the exception, and then its causes
