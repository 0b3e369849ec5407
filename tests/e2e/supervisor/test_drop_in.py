"""The script cannot tell safelaunch from its launcher."""

import fcntl
import json
import os
import pty
import sys
import termios
import venv

import pytest

from tests import harness
from tests.e2e.support import DIRECT

REPORTER = """
import gc, json, os, sys
if os.environ.get("RANK", "0") == "0":
    seen = {"argv": sys.argv[1:], "path": sys.path, "environ": dict(os.environ)}
    print(json.dumps(seen | {"collector": [gc.get_threshold(), gc.get_freeze_count()]}))
"""
OURS = {"PYTHONPATH", "PYTHONHASHSEED"}
DIFFER_BY_RUN = {"TEST_JOB_MARK", "TMPDIR", "TORCHELASTIC_ERROR_FILE", "TORCHINDUCTOR_CACHE_DIR"}
SCRIPT_ARGS = ["--num_processes", "9", "--retries", "x", "--", "-h", "a b", "$(touch injected)", ""]


@pytest.mark.parametrize(
    "flags, script",
    [
        (["-m", "--num-processes=1", "--mixed_precision", "no", "--"], "reporter"),
        (
            ["--multi_gpu", "--num-processes", "2", "--role", "host:", "--gpu_ids", "1,3"],
            "reporter.py",
        ),
    ],
)
def test_the_script_sees_what_it_sees_under_accelerate(tmp_path, flags, script):
    (tmp_path / "reporter.py").write_text(REPORTER)
    flags = ["--main_process_port", harness.free_port(), *flags]
    plain = json.loads(harness.plain([*flags, script, *SCRIPT_ARGS], tmp_path).ok().stdout)
    mixed = [*flags[:2], "--memory_limit=90%", "--retries", "1", *flags[2:]]
    run = harness.safelaunch([*mixed, script, *SCRIPT_ARGS], tmp_path).ok()
    ours = json.loads(run.stdout)
    assert ours["argv"] == plain["argv"] == SCRIPT_ARGS
    assert (ours["path"], ours["collector"]) == (plain["path"], plain["collector"])
    changed = {name for name, _ in ours["environ"].items() ^ plain["environ"].items()}
    assert {name for name in changed if not name.startswith("SAFELAUNCH_")} - DIFFER_BY_RUN == OURS
    assert len(run.said.splitlines()) <= 3


def test_a_script_error_is_shown_untouched_and_not_retried(tmp_path):
    script = "import os, signal\nif os.environ['RANK'] == '1':\n    raise KeyError('mine')\n"
    script += "signal.pause()"
    (tmp_path / "broken.py").write_text(script)
    run = harness.safelaunch([*harness.ddp_flags(2), "--retries", "3", "broken.py"], tmp_path)
    assert run.status == 1
    assert run.stderr.count("    raise KeyError('mine')\nKeyError: 'mine'\n") == 1
    assert "rank 1 failed while starting or preparing data (KeyError)" in run.said


def test_a_single_process_killed_from_elsewhere_is_retried_max_restarts_times(tmp_path):
    (tmp_path / "doomed.py").write_text(
        "import os; print('ran', flush=True); os.kill(os.getpid(), 9)"
    )
    run = harness.safelaunch(["--max_restarts=1", "doomed.py"], tmp_path)
    assert (run.status, run.stdout) == (137, "ran\nran\n")
    assert "are used up" in run.said


def test_the_terminal_stdin_and_ctrl_c_reach_the_script(tmp_path):
    script = """
import signal, sys
open("/dev/tty").close()
open("ready", "w").write(repr([input(), sys.stdin.isatty(), sys.stdout.isatty()]))
signal.signal(signal.SIGINT, lambda *_: open("interrupts", "a").write("x"))
open("waiting", "w")
while True:
    signal.pause()
"""
    terminal, device = pty.openpty()
    job = harness.start_safelaunch(
        [*DIRECT, "-c", script],
        tmp_path,
        stdin=device,
        stdout=device,
        start_new_session=True,
        preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
    )
    os.write(terminal, b"typed\n")
    job.wait_for(tmp_path / "waiting")
    os.write(terminal, b"\x03")
    job.wait_for(tmp_path / "interrupts")
    # The script ignores Ctrl-C, so only a further one ends it. Two at once would count as one.
    harness.wait_until(
        lambda: os.write(terminal, b"\x03") and job.process.poll() is not None, "the end"
    )
    assert job.finish().status == 130
    assert (tmp_path / "ready").read_text() == "['typed', True, True]"
    os.close(terminal)
    os.close(device)


def test_the_users_sitecustomize_still_runs_in_an_interpreter_without_safelaunch(tmp_path):
    venv.create(tmp_path / "bare", symlinks=True)
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("MARK = 'theirs'")
    script = (
        "import os, sitecustomize; print(sitecustomize.MARK, flush=True);"
        "os.environ['SAFELAUNCH_ATTEMPT'] == '1' and os.kill(os.getpid(), 9)"
    )
    command = ["--launcher", "none", tmp_path / "bare/bin/python", "-c", script]
    run = harness.safelaunch(command, tmp_path, env={"PYTHONPATH": tmp_path / "site"}).ok()
    assert run.stdout == "theirs\ntheirs\n"  # a retry shows that the agent reported in


def test_off_linux_the_job_is_passed_through(tmp_path):
    pretend = "import subprocess, sys; from safelaunch.cli.main import main;"
    pretend += "sys.platform = 'darwin'; exit(main())"
    job = "import os; print(os.environ.get('SAFELAUNCH_ATTEMPT')); exit(3)"
    run = harness.run([sys.executable, "-c", pretend, *DIRECT, "-c", job], tmp_path)
    assert (run.status, run.stdout, run.said.count("safelaunch:")) == (3, "None\n", 1)


def test_a_job_on_several_nodes_is_told_that_it_gets_no_retry(tmp_path):
    env = {"RANK": 0, "LOCAL_RANK": 0, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 1}
    run = harness.safelaunch(
        [*DIRECT, "-c", "import os; os.kill(os.getpid(), 9)"], tmp_path, env=env
    )
    assert run.status == 137
    assert "there will be no retry or resume: the job spans several nodes" in run.said
    assert "attempt 2" not in run.said


@pytest.mark.parametrize(
    "flags, message",
    [
        (["--num_proceses", "2"], "did you mean --num_processes?"),
        (["--config_file", "bad.yaml"], "bad.yaml"),
    ],
)
def test_bad_input_for_the_launcher_gets_one_line(tmp_path, flags, message):
    (tmp_path / "x.py").touch()
    (tmp_path / "bad.yaml").write_text("num_processes: [")
    run = harness.safelaunch([*flags, "x.py"], tmp_path)
    assert (run.status, run.stderr.count("\n")) == (2, 1), run.stderr
    assert message in run.stderr


UPLOAD = """
import huggingface_hub
class Api(huggingface_hub.HfApi):
    def create_commit(self, *, operations, **_):
        print(*sorted(each.path_in_repo for each in operations))
        raise SystemExit
Api().upload_folder(repo_id="a/b", folder_path=".", ignore_patterns=["_*", "checkpoint-*"])
"""


def test_an_upload_of_the_output_folder_leaves_our_folders_out(tmp_path):
    ours = [".set-aside/.kept-1/rescue-5/optimizer.pt", "state/runs/ab12-1/kept/2/optimizer.pt"]
    for name in (*ours, "config.json", "runs/events"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("{}")
    env = {"HF_HUB_OFFLINE": 1, "HF_HUB_DISABLE_XET": 1}
    plain = harness.run([sys.executable, "-c", UPLOAD], tmp_path, env=env).ok()
    assert set(ours) < set(plain.stdout.split())
    run = harness.safelaunch(["--launcher=none", "python", "-c", UPLOAD], tmp_path, env=env).ok()
    assert run.stdout.split() == ["config.json", "runs/events"]
