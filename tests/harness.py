"""Running real jobs, each in a cgroup of its own, and checking that they leave nothing behind."""

import atexit
import json
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

from safelaunch.host.files import read_text
from safelaunch.memory.cgroups.job import JobCgroup
from safelaunch.sizes import GIB

ROOT = Path(__file__).parents[1]
JOBS = ROOT / "tests" / "jobs"
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "safelaunch-tests"
TIMEOUT_S = 900


def can_make_cgroups():
    try:
        JobCgroup.create(f"test-{secrets.token_hex(8)}", GIB).remove()
    except OSError:
        return False
    return True


def require(is_there, package):
    if not is_there:
        pytest.skip(f"needs: apt-get install {package}")


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def ddp_flags(ranks):
    """accelerate's flags for several ranks on the CPU."""
    return ["--multi_gpu", "--num_processes", ranks, "--main_process_port", free_port()]


def wait_until(condition, what, timeout_s=TIMEOUT_S):
    deadline_s = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline_s, f"timed out waiting for {what}"
        time.sleep(0.01)
    return value


@dataclass(frozen=True)
class Result:
    status: int
    stdout: str
    stderr: str
    oom_kills: int  # of processes in the outer cgroup itself, on cgroup v1
    peak_bytes: int  # unreclaimable, sampled; 0 without a cgroup
    wall_s: float

    @property
    def said(self):
        """safelaunch's own lines."""
        lines = self.stderr.split("\n")
        return "\n".join(
            line[line.index("safelaunch:") :] for line in lines if "safelaunch:" in line
        )

    def ok(self):
        assert self.status == 0, self.stderr[-6000:]
        assert "going on without" not in self.said, self.said
        return self


class Running:
    """A command in a cgroup with this limit, or with none where cgroups cannot be made."""

    def __init__(self, argv, cwd, env=None, limit_bytes=None, python=None, **popen):
        self._mark = secrets.token_hex(8)
        self.temp = Path(tempfile.mkdtemp(prefix="test-"))
        self.temp.chmod(0o1777)
        self._cgroup = None
        try:
            self._cgroup = JobCgroup.create(f"test-{self._mark}", limit_bytes or 1 << 62)
        except OSError:
            assert limit_bytes is None, "this test needs the right to make a cgroup"
        self.environ = os.environ | {
            "PATH": f"{Path(python or sys.executable).parent}:{os.environ['PATH']}",
            "OMP_NUM_THREADS": "1",
            "GLOO_SOCKET_IFNAME": "lo",
            "TMPDIR": str(self.temp),
            "TORCH_EXTENSIONS_DIR": str(CACHE / "torch-extensions"),
            "TEST_JOB_MARK": self._mark,
        }
        self.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or every process compiles us anew
        self._stdout, self._stderr = self.temp / "stdout", self.temp / "stderr"
        also_first = popen.pop("preexec_fn", lambda: None)

        def prepare():
            self.enter_cgroup()
            for number in (signal.SIGINT, signal.SIGHUP):  # a background test run ignores these
                signal.signal(number, signal.SIG_DFL)
            also_first()

        atexit.register(self.close)  # for a test that fails before it has finished the job
        self._began_s = time.monotonic()
        with open(self._stdout, "wb") as stdout, open(self._stderr, "wb") as stderr:
            streams = {"stdin": subprocess.DEVNULL, "stdout": stdout, "stderr": stderr}
            self.process = subprocess.Popen(
                list(map(str, argv)),
                cwd=cwd,
                env=self.environ | {name: str(value) for name, value in (env or {}).items()},
                preexec_fn=prepare,
                **streams | popen,
            )

    def enter_cgroup(self):
        if self._cgroup:
            self._cgroup.join()

    def stderr(self):
        return self._stderr.read_text(errors="replace")

    def wait_for(self, path):
        """Until the job has made this file."""
        wait_until(lambda: path.exists() or self.process.poll() is not None, path)
        assert path.exists(), self.stderr()[-6000:]

    def processes(self):
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("TEST_JOB_MARK") == self._mark:
                    found.append(process)
        return found

    def leftovers(self):
        found = [*self.processes(), *self.temp.glob("safelaunch-????????????????*")]
        if self._cgroup:
            folder = self._cgroup.group.path
            found += [path for path in folder.iterdir() if path.is_dir()]
            found += read_text(folder / "cgroup.procs").split()
        return found

    def _inner_oom_kills(self):
        """On v1 a group's count leaves out its children's, and safelaunch removes its group."""
        if not self._cgroup or self._cgroup.group.version != 1:
            return 0
        group = self._cgroup.group
        names = (each.name for each in os.scandir(group.path) if each.is_dir())
        return sum(group.child(name).oom_kills() or 0 for name in names)

    def finish(self, expect_clean=True):
        peak_bytes, inner_oom_kills = 0, 0

        def has_ended():
            nonlocal peak_bytes, inner_oom_kills
            inner_oom_kills = max(inner_oom_kills, self._inner_oom_kills())
            peak_bytes = max(peak_bytes, self._cgroup.group.used_bytes() if self._cgroup else 0)
            return self.process.poll() is not None

        try:
            wait_until(has_ended, self.process.args)
            wall_s = time.monotonic() - self._began_s
            if expect_clean:
                if self.process.returncode < 0:  # the janitor is still at work
                    wait_until(lambda: not self.leftovers(), "the janitor", timeout_s=60)
                assert not self.leftovers(), (self.leftovers(), self.stderr()[-3000:])
            oom_kills = self._cgroup.group.oom_kills() + inner_oom_kills if self._cgroup else 0
            stdout = self._stdout.read_text(errors="replace")
            status = self.process.returncode
            return Result(status, stdout, self.stderr(), oom_kills, peak_bytes, wall_s)
        finally:
            self.close()

    def close(self):
        atexit.unregister(self.close)
        for process in self.processes():
            with suppress(psutil.Error):
                process.kill()
        if self._cgroup:
            self._cgroup.remove()
            self._cgroup = None
        shutil.rmtree(self.temp, ignore_errors=True)


def run(argv, cwd, **options):
    """Any command. It may leave processes behind; they are killed."""
    return Running(argv, cwd, **options).finish(expect_clean=False)


def start_safelaunch(args, cwd, **options):
    python = options.get("python") or sys.executable
    return Running([python, "-m", "safelaunch", *args], cwd, **options)


def safelaunch(args, cwd, **options):
    """Fails if a process, a cgroup or a runtime folder is left behind."""
    return start_safelaunch(args, cwd, **options).finish()


def plain(args, cwd, **options):
    return run(["accelerate", "launch", *args], cwd, **options)


def journal_records(cwd, kind):
    paths = sorted(Path(cwd).glob(".safelaunch/runs/*/journal.jsonl"))
    records = (
        json.loads(line)["record"] for path in paths for line in path.read_text().splitlines()
    )
    return [record for record in records if record["kind"] == kind]


def tiny_model():
    """A Llama with dropout and a 128-word tokenizer, made once."""
    folder = CACHE / "tiny-llama-1"
    if not folder.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        draft = tempfile.mkdtemp(dir=CACHE)
        run([sys.executable, ROOT / "demo" / "make_model.py", draft], CACHE).ok()
        Path(draft).chmod(0o755)
        with suppress(OSError):  # another worker was first
            os.rename(draft, folder)
        shutil.rmtree(draft, ignore_errors=True)
    return folder
