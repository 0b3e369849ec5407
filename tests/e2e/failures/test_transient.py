"""Errors that may pass are retried, and others only if the user asks."""

import http.server
import threading

import pytest

from tests import harness
from tests.e2e import nodes
from tests.e2e.loops import support as loops
from tests.e2e.support import DIRECT, endings_in, result_in

FAILS_AT_FIRST = """
import os, sys
open("ran", "a").write("+")
if len(open("ran").read()) <= int(sys.argv[1]):
    exec(sys.argv[2])
"""


def failing(folder, times, code, *flags):
    (folder / "train.py").write_text(FAILS_AT_FIRST)
    return harness.safelaunch([*flags, "train.py", times, code], folder)


@pytest.fixture
def server():
    """Answers with each of its `statuses` once, and then with 200."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(found.statuses.pop(0) if found.statuses else 200)
            self.end_headers()

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as found:
        threading.Thread(target=found.serve_forever, daemon=True).start()
        yield found
        found.shutdown()


STREAMED = """
import urllib.request
direct = urllib.request.build_opener(urllib.request.ProxyHandler({{}}))

class Rows(parts.Noisy):
    def __getitem__(self, index):
        if index == 9:
            direct.open("http://127.0.0.1:{port}/")
        return super().__getitem__(index)

parts.seed()
model = parts.Net()
optimizer = torch.optim.AdamW(model.parameters())
for epoch in range(3):
    for index, batch in enumerate(parts.loader(dataset=Rows(), shuffle=False, num_workers=1)):
        parts.begins(6 * epoch + index + 1)
        parts.loss_of(model, batch).backward()
        optimizer.step()
        optimizer.zero_grad()
parts.finish(model)
"""


def test_a_502_in_a_loader_worker_is_outlasted_and_the_same_command_continues(tmp_path, server):
    typed = loops.script(tmp_path, STREAMED.format(port=server.server_port))
    server.statuses = []
    harness.run(typed, tmp_path).ok()
    expected, folder = result_in(tmp_path), tmp_path / "ours"
    server.statuses = [502, 200, 503, 429]
    flags, env = ["--checkpoint-every=1s", "--retries=1"], {"SAFETY": "wait=6"}
    first = loops.launch(folder, typed, flags, env=env)
    assert first.status == 1
    assert "HTTP status 502 may pass" in first.said and "waiting 1 s" in first.said
    assert "the same command continues from the safety checkpoint" in first.said
    again = loops.launch(folder, typed, flags).ok()
    assert "continuing the last run" in again.said
    assert endings_in(folder) == [*["transient_error"] * 3, "success"]
    assert result_in(folder) == expected


def test_the_wait_grows_and_an_error_at_start_up_counts_too(tmp_path):
    run = failing(tmp_path, 2, "raise OSError(116, 'Stale file handle')", *DIRECT).ok()
    assert "an I/O error may pass" in run.said
    assert "waiting 1 s" in run.said and "waiting 4 s" in run.said
    assert run.wall_s > 5


def test_a_device_fault_is_retried(tmp_path):
    code = "raise RuntimeError('CUDA error: uncorrectable ECC error encountered')"
    assert "met a fault of a GPU" in failing(tmp_path, 1, code, *DIRECT).ok().said
    assert endings_in(tmp_path) == ["device_fault", "success"]


@pytest.mark.parametrize(
    "flags, code, runs, status",
    [
        ([], "raise KeyError('x')", 1, 1),
        (["--retry-on", "any"], "sys.exit(7)", 3, 0),
        (["--retry-on", "any", "--retries", 1], "sys.exit(7)", 2, 7),
        (["--retry-on", "ValueError, LookupError"], "raise KeyError('x')", 3, 0),
        (["--retry-on", "loss is [Nn]a[Nn]"], "raise ValueError('the loss is NaN')", 3, 0),
        (["--retry-on", "ValueError"], "raise KeyError('x')", 1, 1),
    ],
)
def test_a_bug_is_retried_only_if_asked_and_keeps_its_cause(tmp_path, flags, code, runs, status):
    run = failing(tmp_path, 2, code, *flags, *DIRECT)
    assert (run.status, len((tmp_path / "ran").read_text())) == (status, runs)
    assert endings_in(tmp_path)[0] == "script_error"
    assert ("is not retried" in run.said) == (runs == 1)


def test_max_restarts_retries_any_failure_as_often_as_the_plain_launcher(tmp_path):
    flags = ["--launcher=torchrun", "--standalone", "--max_restarts=1"]
    run = failing(tmp_path, 9, "raise KeyError('x')", *flags)
    assert (run.status, endings_in(tmp_path)) == (1, ["script_error"] * 2)


@pytest.mark.parametrize("flags, status", [([], 1), (["--retry-on=KeyError"], 0)])
def test_one_nodes_bug_is_retried_by_all_or_none(tmp_path, flags, status):
    script = """
import os, signal
if os.environ["SAFELAUNCH_ATTEMPT"] == "1":
    signal.pause() if os.environ["RANK"] == "0" else {}["x"]
"""
    runs = nodes.finish(nodes.start_nodes([tmp_path] * 2, ["-c", script], flags))
    assert [run.status for run in runs] == [status] * 2
