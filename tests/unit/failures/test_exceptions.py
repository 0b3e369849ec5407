"""Real exceptions, as the agent describes them and the supervisor judges them."""

import errno
import io
import socket
import ssl
import subprocess
import urllib.error
from types import SimpleNamespace

import httpx
import pytest
import requests

from safelaunch.agent.process.exceptions import chain_of, text_of
from safelaunch.causes import Cause, Failure, Link
from safelaunch.errors import UsageError
from safelaunch.failures.policy.diagnosis import Evidence, diagnose
from safelaunch.failures.policy.exceptions import is_named_by
from safelaunch.settings import resolve_settings

REQUEST = httpx.Request("GET", "http://127.0.0.1/")


def links(error):
    return tuple(Link(**each) for each in chain_of(error))


def cause_of(error, **evidence):
    text = f"{type(error).__name__}: {text_of(error)}"
    failure = Failure(0, 0, "train", 1, 1, text, True, True, links(error))
    return diagnose(Evidence(1, 1.0, (failure,), **evidence)).cause


def chained(error, cause=None, context=None):
    error.__context__ = context
    if cause:
        error.__cause__ = cause
    return error


def of_urllib(status):
    return urllib.error.HTTPError("http://127.0.0.1/", status, "Oh", {}, io.BytesIO())


def of_requests(status):
    return requests.HTTPError("", response=SimpleNamespace(status_code=status, request=None))


def of_httpx(status):
    return httpx.HTTPStatusError("", request=REQUEST, response=httpx.Response(status))


def from_worker(kind, last_line):
    """As torch's ExceptionWrapper raises it."""
    frames = '  File "data.py", line 3, in fetch\n    rows: list = get()\n' * 99
    heading = f"Caught {kind.__name__} in DataLoader worker process 0.\nOriginal Traceback:\n"
    return kind(f"{heading}{frames}{last_line}\n")


TRANSIENT = [
    *(make(status) for make in (of_urllib, of_requests, of_httpx) for status in (429, 502)),
    *(OSError(number, "") for number in (errno.ESTALE, errno.EIO, errno.EMFILE, errno.ECONNRESET)),
    ConnectionResetError(errno.ECONNRESET, "Connection reset by peer"),
    urllib.error.URLError(socket.gaierror(-3, "Temporary failure in name resolution")),
    requests.ReadTimeout(),
    httpx.ConnectError(""),
    chained(ValueError("cannot load the data"), cause=httpx.ReadTimeout("")),
    chained(OSError("cannot load the model"), context=of_httpx(503)),
    OSError("Stale file handle (os error 116)"),
    RuntimeError("received 0 items of ancdata"),
    RuntimeError("DataLoader worker (pid 5) exited unexpectedly with exit code 1."),
    RuntimeError("DataLoader worker (pid 5) is killed by signal: Aborted."),
    from_worker(OSError, "OSError: [Errno 5] Input/output error: 'a.jpg'"),
    from_worker(RuntimeError, "urllib.error.HTTPError: HTTP Error 502: Bad Gateway"),
    from_worker(requests.HTTPError, "requests.exceptions.HTTPError: 504 Server Error: for url"),
    from_worker(RuntimeError, "httpx.HTTPStatusError: Server error '500 Oh' for url\nFor more: x"),
]
BUGS = [
    *(make(404) for make in (of_urllib, of_requests, of_httpx)),
    FileNotFoundError(errno.ENOENT, "No such file", "HTTP Error 502: [Errno 5]"),
    BrokenPipeError(errno.EPIPE, "Broken pipe"),
    ValueError("HTTP Error 502: the connection timed out, [Errno 110]"),
    chained(KeyError("x"), context=ConnectionError()),
    requests.exceptions.SSLError(ssl.SSLCertVerificationError(1, "verify failed")),
    subprocess.CalledProcessError(503, "x"),
    from_worker(KeyError, "KeyError: 'text'"),
    from_worker(ValueError, "ValueError: bad row\nnote: [Errno 5] is in its text"),
    from_worker(RuntimeError, "urllib.error.HTTPError: HTTP Error 403: Forbidden"),
    RuntimeError("CUDA error: device-side assert triggered; NCCL communicator was aborted"),
    RuntimeError(
        "ncclSystemError: Call to ibv_reg_mr_iova2 failed with error Cannot allocate memory"
    ),
]


@pytest.mark.parametrize("error", TRANSIENT, ids=lambda error: repr(error)[:60])
def test_an_error_that_may_pass_is_no_fault_of_the_checkpoint_that_was_being_read(error):
    assert cause_of(error, resumed_from_ours=True) == Cause.TRANSIENT_ERROR


@pytest.mark.parametrize("error", BUGS, ids=lambda error: repr(error)[:60])
def test_types_and_numbers_count_before_text(error):
    assert cause_of(error) == Cause.SCRIPT_ERROR


@pytest.mark.parametrize(
    "text, cause",
    [
        ("CUDA error: uncorrectable NVLink error detected", Cause.DEVICE_FAULT),
        ("CUDA error: unspecified launch failure", Cause.DEVICE_FAULT),
        ("CUDA error: CUDA-capable device(s) is/are busy or unavailable", Cause.DEVICE_FAULT),
        ("ncclRemoteError: A call failed possibly due to a network error", Cause.DEVICE_FAULT),
        ("NCCL communicator was aborted on rank 1", Cause.DEVICE_FAULT),
        ("Triton Error [CUDA]: out of memory", Cause.GPU_OUT_OF_MEMORY),
        ("CUDA driver error: out of memory", Cause.GPU_OUT_OF_MEMORY),
        ("ncclUnhandledCudaError: Cuda failure 2 'out of memory'", Cause.GPU_OUT_OF_MEMORY),
        ("mmap: Cannot allocate memory", Cause.OUT_OF_MEMORY),
    ],
)
def test_the_words_of_cuda_and_nccl(text, cause):
    assert cause_of(RuntimeError(text)) == cause


def test_a_chain_that_loops_or_cannot_be_printed_is_still_described():
    class Unprintable(Exception):
        def __str__(self):
            raise TypeError

    first = Unprintable()
    first.__cause__ = chained(TimeoutError(), cause=first)
    assert [link.types[0].split(".")[1] for link in links(first)] == ["Unprintable", "TimeoutError"]


@pytest.mark.parametrize(
    "typed, is_named",
    [
        ("ANY", True),
        ("HTTPError", True),
        ("requests.exceptions.HTTPError", True),
        ("KeyError,OSError", True),
        ("cannot load", True),
        ("KeyError", False),
    ],
)
def test_retry_on_takes_a_class_a_base_a_cause_or_words(typed, is_named):
    chain = links(chained(ValueError("cannot load it"), cause=of_requests(404)))
    assert is_named_by(resolve_settings({"retry_on": typed}, {}).retry_on, chain) == is_named


def test_a_pattern_that_is_none_is_refused():
    with pytest.raises(UsageError, match="--retry-on: 'a\\(' is no regular expression"):
        resolve_settings({"retry_on": "a("}, {})
