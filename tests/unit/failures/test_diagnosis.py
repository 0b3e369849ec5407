import pytest

from safelaunch.causes import Cause, Failure, Link
from safelaunch.failures.policy.diagnosis import Evidence, diagnose
from safelaunch.host.policy import Space
from safelaunch.protocol import Phase

LOST_PEER = "RuntimeError: Connection closed by peer"
LOST_WORKER = "RuntimeError: DataLoader worker (pid 5) is killed by signal: Killed."
FAILED_WRITE = "RuntimeError: [enforce fail] unexpected pos 64 vs 0"
FULL, ROOMY = Space("/x", 0, 1 << 30), Space("/x", 1 << 29, 1 << 30)
IN_EMERGENCY = {"failed_feature": "rescue checkpoints"}
LONG_SILENCE = {"silence_s": 601, "collective_timeout_s": 600}
LATE_STEP = {"silence_s": 1, "ended_silence_s": 660, "collective_timeout_s": 600}
ABORTED = "DistBackendError: NCCL communicator was aborted on rank 0."
TIMED_OUT = {"collective_errors": {0: "COMM_ERROR", 1: "TIMEOUT"}}
OUR_OOM = {"oom_kills": 1, "last_oom_kill_s": 999.0, "counts_only_this_job": True}
SOMEONES_OOM = OUR_OOM | {"counts_only_this_job": False}


def rank(number, time_s=1000.0, **ending):
    return Failure(time_s, number, Phase.TRAIN, 3, **ending)


def raised(number, text="KeyError: 'x'", time_s=1000.0):
    return rank(number, time_s, status=1, exception=text, said_goodbye=True)


def exiting(number, status):
    return rank(number, status=status, said_goodbye=True)


@pytest.mark.parametrize(
    "status, failures, more, cause, blamed",
    [
        (1, [raised(0, LOST_PEER), rank(1, 1000.3, status=-9)], {}, Cause.KILLED, 1),
        (1, [raised(0, LOST_PEER), rank(1, 1000.3, status=-9)], OUR_OOM, Cause.OUT_OF_MEMORY, 1),
        (1, [raised(0), rank(1, 1030.0, status=-9)], {}, Cause.SCRIPT_ERROR, 0),
        (1, [rank(0, status=-9, exception="KeyError: 'x'")], {}, Cause.SCRIPT_ERROR, 0),
        (1, [raised(1), rank(0, 1000.1, status=-15)], {}, Cause.SCRIPT_ERROR, 1),
        (1, [raised(0)], SOMEONES_OOM, Cause.SCRIPT_ERROR, 0),
        (1, [raised(0)], OUR_OOM | {"last_oom_kill_s": 10.0}, Cause.SCRIPT_ERROR, 0),
        (1, [raised(0, LOST_WORKER)], SOMEONES_OOM, Cause.OUT_OF_MEMORY, 0),
        (1, [raised(0, LOST_WORKER)], {}, Cause.KILLED, 0),
        (1, [exiting(1, -9)], {}, Cause.KILLED, 1),
        (1, [exiting(1, -9), rank(0, 1000.1, status=-15)], {}, Cause.KILLED, 1),
        (1, [exiting(1, -9), raised(0, time_s=1010.0)], {}, Cause.SCRIPT_ERROR, 0),
        (1, [exiting(1, -15), rank(0, 1010.0, status=-9)], {}, Cause.KILLED, 0),
        (1, [exiting(1, -9), raised(0, LOST_PEER, 1000.1)], {}, Cause.SCRIPT_ERROR, 1),
        (137, [exiting(0, 137)], {}, Cause.SCRIPT_ERROR, 0),
        (247, [rank(0)], {}, Cause.KILLED, 0),
        (1, [rank(0)], {"other_statuses": (139,)}, Cause.CRASH, 0),
        (1, [rank(0, status=-11)], {}, Cause.CRASH, 0),
        (1, [raised(0, LOST_PEER), rank(1, 1000.3, status=-11)], {}, Cause.CRASH, 1),
        (1, [raised(0, LOST_PEER), raised(1, time_s=1000.3)], {}, Cause.SCRIPT_ERROR, 1),
        (1, [rank(0, status=-7)], {"shared_memory": FULL}, Cause.SHARED_MEMORY_FULL, 0),
        (1, [rank(0, status=-7)], {"shared_memory": ROOMY}, Cause.CRASH, 0),
        (1, [rank(0, status=-6)], LONG_SILENCE, Cause.COLLECTIVE_TIMEOUT, 0),
        (1, [rank(0, status=-6)], LONG_SILENCE | {"silence_s": 5}, Cause.CRASH, 0),
        (1, [rank(0, status=-6)], LATE_STEP, Cause.COLLECTIVE_TIMEOUT, 0),
        (1, [rank(0, status=-11)], LATE_STEP, Cause.CRASH, 0),
        (1, [raised(0, ABORTED)], LATE_STEP, Cause.COLLECTIVE_TIMEOUT, 0),
        (1, [raised(0, ABORTED)], {}, Cause.DEVICE_FAULT, 0),
        (1, [rank(0, status=-11)], TIMED_OUT, Cause.COLLECTIVE_TIMEOUT, 0),
        (1, [raised(0)], TIMED_OUT, Cause.SCRIPT_ERROR, 0),
        (1, [rank(1, status=-15)], {"oom_killer": "earlyoom"}, Cause.OUT_OF_MEMORY, 1),
        (1, [raised(0)], {"oom_killer": "earlyoom"}, Cause.SCRIPT_ERROR, 0),
        (1, [raised(0, FAILED_WRITE)], {"disk": FULL}, Cause.DISK_FULL, 0),
        (1, [raised(0, FAILED_WRITE)], {"disk": ROOMY}, Cause.SCRIPT_ERROR, 0),
        (1, [raised(0, "OSError: Disk quota exceeded")], IN_EMERGENCY, Cause.HOOK_FAILED, 0),
        (
            1,
            [raised(0, "DataLoader worker 5 exited unexpectedly with exit code 1")],
            {},
            Cause.SCRIPT_ERROR,
            0,
        ),
        (
            1,
            [raised(0, "in pin memory thread\nCUDA error: out of memory")],
            {},
            Cause.OUT_OF_MEMORY,
            0,
        ),
        (1, [raised(0)], {"failed_feature": "light saves"}, Cause.HOOK_FAILED, 0),
        (1, [raised(0, "MemoryError: ")], {"failed_feature": "x"}, Cause.OUT_OF_MEMORY, 0),
        (1, [raised(0, "OutOfMemoryError: CUDA out of memory")], {}, Cause.GPU_OUT_OF_MEMORY, 0),
        (1, [raised(0, "RuntimeError: CUDA error: out of memory")], {}, Cause.GPU_OUT_OF_MEMORY, 0),
        (0, [], {"stop_signal": 15}, Cause.TERMINATED, None),
        (0, [], {"stop_signal": 15, "stop_reached_script": False}, Cause.SUCCESS, None),
        (1, [rank(1, status=-15)], {}, Cause.TERMINATED, 1),
        (-9, [], {}, Cause.KILLED, None),
        (1, [rank(0, status=-9)], {"stop_signal": 2}, Cause.INTERRUPTED, None),
        (0, [], OUR_OOM, Cause.SUCCESS, None),
    ],
)
def test_the_cause_and_the_rank_to_blame(status, failures, more, cause, blamed):
    diagnosis = diagnose(Evidence(status, 1001.0, tuple(failures), **more))
    assert (diagnosis.cause, diagnosis.blamed.rank if diagnosis.blamed else None) == (cause, blamed)


def test_a_verdict_without_direct_evidence_is_a_guess():
    assert diagnose(Evidence(1, 1001.0, (rank(0),))).is_guess
    assert diagnose(Evidence(1, 1001.0, (rank(0, status=-9),), **SOMEONES_OOM)).is_guess
    assert not diagnose(Evidence(1, 1001.0, (rank(0, status=-9),), **OUR_OOM)).is_guess


@pytest.mark.parametrize(
    "text, cause",
    [
        ("we now require users to upgrade torch to at least v2.6", Cause.UNSUPPORTED_VERSIONS),
        ("Unsupported global: GLOBAL deepspeed.runtime.fp16.x", Cause.UNSUPPORTED_VERSIONS),
        ("Unsupported global: GLOBAL datetime.date", Cause.BAD_CHECKPOINT),
    ],
)
def test_a_checkpoint_is_not_blamed_for_what_the_libraries_refuse(text, cause):
    chain = (Link(["builtins.ValueError"], text),)
    failure = rank(0, exception="ValueError: ...", was_loading_checkpoint=True, chain=chain)
    assert diagnose(Evidence(1, 1001.0, (failure,), resumed_from_ours=True)).cause == cause
