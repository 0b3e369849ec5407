"""What the scenarios share. They run as root in the guest, and change the machine at will."""

import glob
import json
import os
import subprocess
import sys
import tempfile
import time
import traceback
from contextlib import contextmanager
from pathlib import Path

assert os.environ.get("IN_GUEST") == "1", "these scenarios are for the guest only"

MIB = 2**20
USER = 1500
CGROUPS = Path("/sys/fs/cgroup")
JOB = Path(__file__).with_name("guest_job.py")
KERNEL_KILLS = {"SAFELAUNCH_WATCHDOG": "off"}
RETRYING = ["--checkpoint-dir", "out"]


def sh(script):
    return subprocess.run(["sh", "-ec", script], check=True, stdout=subprocess.PIPE).stdout.decode()


def wait_until(condition, what, timeout_s=300):
    deadline_s = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline_s, f"timed out waiting for {what}"
        time.sleep(0.1)


def oom_kills():
    return int(Path("/proc/vmstat").read_text().split("oom_kill ")[1].split()[0])


def job(*words):
    return ["--launcher", "none", "python", JOB, *words]


@contextmanager
def cgroup(name, settings=None, owner=0):
    """The settings are the memory controller's. Leaving fails if anything is left in the group."""
    path = CGROUPS / name
    if (above := path.parent / "cgroup.subtree_control").exists():
        above.write_text("+memory")
    path.mkdir()
    for key, value in (settings or {}).items():
        (path / f"memory.{key}").write_text(str(value))
    if owner:
        for each in (".", "cgroup.procs", "cgroup.subtree_control", "cgroup.threads"):
            os.chown(path / each, owner, owner)
    yield path
    path.rmdir()


@contextmanager
def neighbour(group, mib=0):
    """Another process in the group."""
    script = f"held = bytes([1]) * {mib * MIB}; print(flush=True); input()"
    argv = [sys.executable, "-S", "-c", script]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(argv, preexec_fn=lambda: enter(group), **pipes) as process:
        process.stdout.readline()
        try:
            yield process
        finally:
            process.kill()


def enter(group):
    (group / "cgroup.procs").write_text("0")


def leftovers():
    """Anything of a launch's: cgroups, runtime folders, swap files and processes."""
    # Unlike pathlib's, these skip a folder that systemd or the janitor removes meanwhile.
    found = glob.glob(f"{CGROUPS}/**/safelaunch-*", recursive=True)
    found += glob.glob("/tmp/guest-temp-*/safelaunch-*") + glob.glob("/scratch/*.own")
    for process in map(Path, glob.glob("/proc/[0-9]*")):
        try:
            found += [process] * (b"GUEST_LAUNCH=1" in (process / "environ").read_bytes())
        except OSError:
            continue
    return found


class Launch:
    def __init__(self, args, group=None, user=0, env=None, through=(), program="safelaunch"):
        self.folder = Path(tempfile.mkdtemp(prefix="guest-temp-"))
        self.folder.chmod(0o777)
        self._kills_before = oom_kills()

        def prepare():
            if group:
                enter(group)
            if user:
                os.setgroups([])
                os.setgid(user)
                os.setuid(user)

        ours = {"GUEST_LAUNCH": "1", "TMPDIR": str(self.folder)}
        with open(self.folder / "stdout", "w") as out, open(self.folder / "stderr", "w") as err:
            self.process = subprocess.Popen(
                list(map(str, [*through, program, *args])),
                cwd=self.folder,
                env=os.environ | ours | (env or {}),
                stdout=out,
                stderr=err,
                preexec_fn=prepare,
            )

    @property
    def said(self):
        return (self.folder / "stderr").read_text()

    def wait_for(self, condition, what):
        wait_until(lambda: condition() or self.process.poll() is not None, what)
        assert condition(), self.said
        return self

    def waiting(self):
        return self.wait_for((self.folder / "waiting").exists, "the job")

    def go(self):
        (self.folder / "go").touch()
        return self

    def finish(self, status=0, is_last=True):
        self.process.wait(timeout=1500)
        self.kills = oom_kills() - self._kills_before
        self.printed = (self.folder / "stdout").read_text()
        print(f"$ {' '.join(self.process.args)}\n{self.printed[:1500]}{self.said[-3000:]}")
        assert self.process.returncode == status, self.process.returncode
        assert "going on without" not in self.said
        if is_last:
            # The janitor and systemd clear up in their own time.
            wait_until(lambda: not leftovers(), f"the removal of {leftovers()}", timeout_s=120)
        return self


def killed_and_retried(containment, flags=(), **options):
    args = [*flags, *RETRYING, *job("leak")]
    run = Launch(args, env=KERNEL_KILLS | options.pop("env", {}), **options).finish()
    assert run.kills == 1
    assert containment in run.said
    assert "rank 0 ran out of host RAM while training" in run.said
    assert "the kernel counted 1 OOM kill" in run.said
    assert "finished in attempt 2" in run.said
    assert "resumed" in run.printed
    return run


def doctor(**options):
    return json.loads(Launch(["doctor", "--json", "--quick"], **options).finish().printed)


def finding(report, topic):
    return next(each for each in report["findings"] if each["topic"] == topic)


def run_all(*main, further=()):
    """The main scenarios, unless the command line says `further` or names single ones."""
    names = sys.argv[1:]
    named = [each for each in (*main, *further) if each.__name__ in names]
    for scenario in named or (further if names == ["further"] else main):
        began_s = time.monotonic()
        try:
            scenario()
        except Exception:
            traceback.print_exc(file=sys.stdout)
            sys.exit(f"failed: {scenario.__name__}")  # what it left would mislead the others
        print(f"passed: {scenario.__name__}, in {time.monotonic() - began_s:.0f} s\n", flush=True)
