"""Where our lines land among the job's: on a terminal, in a log file and through a pipe."""

import fcntl
import os
import re
import struct
import termios
from contextlib import suppress

import pytest

from tests import harness
from tests.e2e.support import DIRECT, wait_until_said

SINKS = ("terminal", "file", "pipe")
ERASE_BELOW = "\x1b[J"
# The agent speaks while a bar is redrawn without a pause. Then the script fails, with a bar open.
REDRAWING = """
import os, sys, tqdm
from safelaunch.agent.link import link
for step in (bar := tqdm.tqdm(range(2000), mininterval=0, miniters=1)):
    if step % 20 == 10:
        link.notice(f"note {step}")
    if step == 1999:
        os._exit(3)
"""


def output_of(args, folder, sink):
    """The status, and stdout and stderr together."""
    if sink == "file":
        writer = os.open(folder / "log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        reader = os.open(folder / "log", os.O_RDONLY)
    elif sink == "pipe":
        reader, writer = os.pipe()
    else:
        reader, writer = os.openpty()
        fcntl.ioctl(writer, termios.TIOCSWINSZ, struct.pack("4H", 24, 100, 0, 0))
    env = {"TERM": "xterm"}
    job = harness.start_safelaunch(args, folder, env=env, stdout=writer, stderr=writer)
    os.close(writer)
    if sink == "file":
        job.process.wait(harness.TIMEOUT_S)
    output = b""
    with suppress(OSError):  # how a terminal ends
        while chunk := os.read(reader, 1 << 16):
            output += chunk
    os.close(reader)
    text = output.decode(errors="replace")
    return job.finish().status, text.replace("\r\n", "\n") if sink == "terminal" else text


def last_block(output):
    """Our lines after the last of anyone else's. Fails if any of ours shares its line."""
    lines = output.replace(ERASE_BELOW, "").removesuffix("\n").split("\n")
    ours = [line for line in lines if "safelaunch:" in line]
    assert [x for x in ours if not x.startswith("safelaunch:") or "\r" in x] == []
    theirs = [number for number, line in enumerate(lines) if line not in ours]
    return "\n".join(lines[max(theirs, default=-1) + 1 :])


@pytest.mark.parametrize("sink", SINKS)
def test_no_line_lands_in_a_bar_that_is_being_redrawn(tmp_path, sink):
    status, output = output_of([*DIRECT, "-c", REDRAWING], tmp_path, sink)
    assert (status, output.count("safelaunch: note")) == (3, 100)
    assert "failed" in last_block(output)
    assert (ERASE_BELOW in output) == (sink == "terminal")


@pytest.mark.parametrize("sink", SINKS)
def test_a_healthy_run_has_no_blank_line(tmp_path, sink):
    status, output = output_of([*DIRECT, "-c", "print('one'); print('two')"], tmp_path, sink)
    assert (status, output.endswith("\none\ntwo\n")) == (0, True)
    assert "\n\n" not in f"\n{output}"


def test_a_log_that_a_killed_job_left_in_the_middle_of_a_bar(tmp_path):
    (tmp_path / "log").write_text("\r 40%|####")
    _, output = output_of([*DIRECT, "-c", "raise KeyError"], tmp_path, "file")
    assert output.startswith("\r 40%|####\nsafelaunch: ")
    assert "KeyError\nsafelaunch: " in output


@pytest.mark.parametrize("sink", SINKS)
def test_the_verdict_is_below_what_stragglers_and_the_users_command_print(tmp_path, sink):
    script = "(trap 'printf late; exit' TERM; touch ready; sleep 600 & wait) &"
    script += " until test -e ready; do sleep 0.01; done; exit 3"
    flags = ["--on-event", "printf sent; printf ' ok' >&2; exit 1", "--launcher", "none"]
    status, output = output_of([*flags, "sh", "-c", script], tmp_path, sink)
    assert (status, "late\n" in output, "\nsent ok\n" in output) == (3, True, True), output
    assert re.match("safelaunch: the --on-event command exited 1\n.* failed", last_block(output))


def test_a_stop_between_attempts_has_a_verdict(tmp_path):
    script = "raise ConnectionResetError(104, 'Connection reset by peer')"
    job = harness.start_safelaunch([*DIRECT, "-c", script], tmp_path)
    wait_until_said(job, ": waiting")
    job.process.terminate()
    run = job.finish()
    assert run.status == 143
    assert run.said.endswith("SIGTERM between attempts: the same command continues the run")


def two_ranks(launcher, folder):
    port = harness.free_port()
    if launcher == "accelerate":
        return harness.ddp_flags(2)
    if launcher == "torchrun":
        return ["--launcher=torchrun", "--nproc-per-node=2", f"--master-port={port}"]
    (folder / "hostfile").write_text("localhost slots=2\n")
    flags = ["-H", "hostfile", "--no_ssh_check", "--master_addr", "127.0.0.1", "--master_port"]
    return ["--launcher=deepspeed", *flags, port]


VERDICTS = {
    "error": r"rank 1 failed .*\(KeyError\).*\n(.*\n)*.*--resume continues from",
    "kill": r"rank 1 .*SIGKILL.*\n(.*\n)*.*the same command continues from",
    "stop": r"stopped by SIGTERM, after all ranks saved.*\n(.*\n)*.*the same command continues",
}


# Each ending meets each launcher and each sink.
@pytest.mark.parametrize(
    "ending, launcher, sink",
    [
        (ending, launcher, SINKS[(row + column) % 3])
        for row, ending in enumerate(VERDICTS)
        for column, launcher in enumerate(("accelerate", "torchrun", "deepspeed"))
    ],
)
def test_a_trainers_verdict_comes_last(tmp_path, ending, launcher, sink):
    job = [harness.JOBS / "bar_job.py", harness.tiny_model(), ending]
    flags = ["--retries", 0, *two_ranks(launcher, tmp_path)]
    _, output = output_of([*flags, *job], tmp_path, sink)
    assert "/400 [" in output, output[-4000:]
    assert re.search(VERDICTS[ending], last_block(output)), output[-4000:]
