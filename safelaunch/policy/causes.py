"""The ways in which an attempt can end. These names appear in the journal and in JSON output."""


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
    DISK_FULL = "disk_full"
    BAD_CHECKPOINT = "bad_checkpoint"
    HOOK_FAILED = "hook_failed"
    SCRIPT_ERROR = "script_error"
    INTERRUPTED = "interrupted"
    TERMINATED = "terminated"
    TIME_LIMIT = "time_limit"
    NODE_LOST = "node_lost"
    SUPERVISOR_LOST = "supervisor_lost"
    DIFFERENT_JOB = "different_job"


MEMORY_CAUSES = (Cause.OUT_OF_MEMORY, Cause.RESCUED)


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
