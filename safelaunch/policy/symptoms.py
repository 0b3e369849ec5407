"""What an exception's text says about its cause."""

import re

from safelaunch.policy.causes import Cause

# In order: a later pattern may also match an earlier one's text.
_PATTERNS = (
    (
        Cause.SHARED_MEMORY_FULL,
        r"killed by signal: Bus error|out of shared memory|insufficient shared memory"
        r"|unable to (allocate|write to|mmap).{0,60}(shared memory|</torch_)"
        r"|(/dev/shm|shared memory segment).{0,100}No space left",
    ),
    (
        Cause.OUT_OF_MEMORY,
        r"(^|after |Array)MemoryError|DefaultCPUAllocator: (can't|not enough)|std::bad_alloc"
        r"|Cannot allocate memory|in pin memory thread.*out of memory",
    ),
    (
        Cause.GPU_OUT_OF_MEMORY,
        r"OutOfMemoryError|(CUDA|HIP|XPU|NPU|MPS)( error:| backend)? out of memory"
        r"|CU(BLAS|DNN)_STATUS_ALLOC_FAILED",
    ),
    (Cause.DISK_FULL, r"No space left on device|Disk quota exceeded|Not enough disk space"),
    (
        Cause.COLLECTIVE_TIMEOUT,
        r"Timed out waiting \d+ms for|collective operation timeout|wait timeout after"
        r"|timed out in monitoredBarrier|failed to pass monitoredBarrier"
        r"|Timed out after \d+ seconds waiting for clients",
    ),
    (Cause.CRASH, r"DataLoader worker .* killed by signal: (Segmentation|Illegal|Floating)"),
)
_WORKER_KILLED = r"DataLoader worker .* is killed by signal: Killed"
_WORKER_GONE = (
    r"DataLoader worker .* exited unexpectedly(?! with exit code)|abruptly died|BrokenProcessPool"
)
_LOST_PEER = (
    r"Connection (closed|reset) by (remote )?peer|remote process exited|ncclRemoteError"
    r"|gloo/transport.*Broken pipe"
)
_FAILED_WRITE = r"file write failed|unexpected pos \d+ vs \d+|iostream error"
_ASKED_FOR = r"allocate ([\d.]+) (bytes|[KMGTPE]iB)"


def cause_in(exception: str | None) -> str | None:
    return next(
        (cause for cause, found in _PATTERNS if re.search(found, exception or "", re.S)), None
    )


def tells_of_killed_worker(exception: str | None) -> bool:
    return bool(re.search(_WORKER_KILLED, exception or ""))


def tells_of_lost_worker(exception: str | None) -> bool:
    return bool(re.search(_WORKER_GONE, exception or ""))


def tells_of_lost_peer(exception: str | None) -> bool:
    return bool(re.search(_LOST_PEER, exception or ""))


def tells_of_failed_write(exception: str | None) -> bool:
    return bool(re.search(_FAILED_WRITE, exception or ""))


def bytes_asked_for(exception: str | None) -> int:
    """By the allocation that failed; 0 if the text does not say."""
    if not (match := re.search(_ASKED_FOR, exception or "")):
        return 0
    return int(float(match[1]) * (1 << 10 * "bKMGTPE".index(match[2][0])))
