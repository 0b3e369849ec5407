"""A private Slurm cluster, whose daemons and jobs see only a loopback network.

It needs the standard library alone, so that it also runs in the guest. There it enforces --mem.
"""

import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

NODE_MIB = 8000
_PROGRAMS = ("slurmctld", "slurmd", "sbatch", "munged", "ip", "unshare", "nsenter")
_SEARCH_PATH = f"{Path(sys.executable).parent}:{os.environ.get('PATH', '')}:/usr/sbin:/sbin"
_ENDED = ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "OUT_OF_MEMORY", "NODE_FAIL", "PREEMPTED")
# Slurm's name lookups fail while 127.0.0.1 is the only address.
_NETWORK = "ip link set lo up && ip address replace 127.0.0.2/8 dev lo"
# slurmd must not find the machine's own cgroups.
_NO_CGROUPS = "mount -t tmpfs -o ro none /sys/fs/cgroup"


def why_unavailable():
    if missing := [name for name in _PROGRAMS if not shutil.which(name, path=_SEARCH_PATH)]:
        return f"needs {missing[0]}: apt-get install slurmctld slurmd slurm-client munge iproute2"
    if subprocess.run(["unshare", "--net", "--mount", "true"], capture_output=True).returncode:
        return "needs the right to make network and mount namespaces: run as root"
    return None


def _wait(condition, describe, timeout_s=900):
    deadline_s = time.monotonic() + timeout_s
    while True:
        asked_s = time.monotonic()
        if condition():
            return
        assert time.monotonic() < deadline_s, describe()
        time.sleep(max(0.25, 4 * (time.monotonic() - asked_s)))  # in the guest, squeue is costly


class Cluster:
    def __init__(self, folder, nodes=2, enforces_memory=False, node_mib=NODE_MIB):
        """`enforces_memory` writes to the root cgroup, so it is for the guest only."""
        self._folder = Path(folder)
        self._names = [f"n{number}" for number in range(1, nodes + 1)]
        self._enforces_memory = enforces_memory
        self._node_mib = node_mib
        self._daemons = []
        self._enter = []
        self.environ = os.environ | {
            "PATH": _SEARCH_PATH,
            "SLURM_CONF": str(self._folder / "slurm.conf"),
            "OMP_NUM_THREADS": "1",
            "GLOO_SOCKET_IFNAME": "lo",
            "XDG_STATE_HOME": str(self._folder / "home"),
        }
        self.environ.pop("PYTHONDONTWRITEBYTECODE", None)

    def __enter__(self):
        try:
            self._isolate()
            self._configure()
            self._start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        with suppress(AssertionError, subprocess.SubprocessError):
            if len(self._daemons) > len(self._names) + 1:
                self.run("scancel", "--full", "--signal=KILL", "--user=root", check=False)
                self.run("scancel", "--user=root")
                _wait(lambda: not self.run("squeue", "--noheader"), str, timeout_s=60)
        for daemon in reversed(self._daemons):
            daemon.kill()
            daemon.wait()

    def _isolate(self):
        if self._enforces_memory:
            subprocess.run(_NETWORK, shell=True, check=True, env=self.environ)
            system = Path("/sys/fs/cgroup/system.slice")
            system.mkdir(exist_ok=True)
            for group in (system.parent, system):
                (group / "cgroup.subtree_control").write_text("+cpuset +cpu +memory +pids")
            return
        holder = subprocess.Popen(
            ["unshare", "--net", "--mount", "sh", "-c", f"{_NETWORK} && {_NO_CGROUPS} && exec cat"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=self.environ,
            bufsize=0,
        )
        self._daemons.append(holder)
        holder.stdin.write(b"up\n")
        assert holder.stdout.readline() == b"up\n", "cannot set up the namespaces"
        self._enter = ["nsenter", f"--target={holder.pid}", "--net", "--mount"]

    def _configure(self):
        folder, host = self._folder, socket.gethostname().partition(".")[0]
        for name in ("state", *self._names):
            (folder / name).mkdir(parents=True)
        enforced = self._enforces_memory
        settings = {
            "ClusterName": "rig",
            "SlurmctldHost": f"{host}(127.0.0.1)",
            # A requeued job is held back until its credentials have expired.
            "AuthInfo": f"socket={folder}/munge,cred_expire=5",
            "StateSaveLocation": folder / "state",
            "SlurmdSpoolDir": folder / "%n",
            "SlurmctldPidFile": folder / "controller.pid",
            "SlurmdPidFile": folder / "%n.pid",
            "ProctrackType": "proctrack/cgroup" if enforced else "proctrack/linuxproc",
            "TaskPlugin": "task/cgroup" if enforced else "task/none",
            "SelectType": "select/cons_tres",
            "SelectTypeParameters": "CR_CPU_Memory",
            "SlurmdParameters": "config_overrides",
            "SchedulerParameters": "batch_sched_delay=0,sched_interval=1",
            "MessageTimeout": 60,
            "KillWait": 120,
            "MailProg": "/bin/true",
            "GresTypes": "gpu",
            "PreemptType": "preempt/partition_prio",
            "PreemptMode": "CANCEL",
        }
        lines = [f"{name}={value}" for name, value in settings.items()]
        gpus = "" if enforced else "Gres=gpu:4"
        lines += [
            f"NodeName={name} NodeHostname={host} NodeAddr=127.0.0.1 Port={6820 + number} "
            f"CPUs=8 RealMemory={self._node_mib} {gpus}"
            for number, name in enumerate(self._names)
        ]
        lines += [
            "PartitionName=main Nodes=ALL Default=YES DefMemPerCPU=200 GraceTime=600",
            "PartitionName=abrupt Nodes=ALL PreemptMode=REQUEUE",  # Slurm's default: no grace time
            "PartitionName=urgent Nodes=ALL PriorityTier=2",
        ]
        (folder / "slurm.conf").write_text("\n".join(lines) + "\n")
        if not enforced:  # Slurm counts a GPU only if it has a device file
            (folder / "gres.conf").write_text(
                "Name=gpu File=/dev/null,/dev/zero,/dev/full,/dev/random\n"
            )
        limits = "ConstrainRAMSpace=yes\nAllowedRAMSpace=99"
        cgroups = f"cgroup/v2\nIgnoreSystemd=yes\n{limits}" if enforced else "cgroup/v1"
        (folder / "cgroup.conf").write_text(f"CgroupPlugin={cgroups}\n")
        (folder / "key").touch(0o600)
        (folder / "key").write_bytes(secrets.token_bytes(128))

    def _spawn(self, log_name, *argv):
        with open(self._folder / f"{log_name}.log", "wb") as log:
            daemon = subprocess.Popen(
                [*self._enter, *argv], env=self.environ, stdout=log, stderr=log
            )
        self._daemons.append(daemon)

    def _logs(self):
        return "\n".join(path.read_text()[-1500:] for path in self._folder.glob("*.log"))

    def _start(self):
        files = {"key-file": "key", "socket": "munge", "pid-file": "munge.pid", "seed-file": "seed"}
        paths = [f"--{flag}={self._folder / name}" for flag, name in files.items()]
        self._spawn("munge", "munged", "--foreground", "--force", *paths)
        _wait((self._folder / "munge").exists, self._logs, timeout_s=120)
        self._spawn("controller", "slurmctld", "-D", "-c")
        for name in self._names:
            self._spawn(name, "slurmd", "-D", "-N", name)

        def is_up():
            states = self.run("sinfo", "-h", "-N", "-p", "main", "-o", "%t", check=False)
            return states.split() == ["idle"] * len(self._names)

        _wait(is_up, self._logs, timeout_s=120)

    def run(self, *argv, cwd="/", env=None, check=True):
        """A command beside the daemons. Returns its output."""
        done = subprocess.run(
            [*self._enter, "env", f"--chdir={cwd}", *map(str, argv)],
            env=self.environ | {name: str(value) for name, value in (env or {}).items()},
            capture_output=True,
            text=True,
            timeout=900,
        )
        assert done.returncode == 0 or not check, done.stderr
        return done.stdout.strip()

    def submit(self, *argv, cwd, env=None):
        """`sbatch`, with the output of all of the job's lives in one file."""
        flags = ["--parsable", "--open-mode=append", "--output=slurm.out"]
        return Job(self, self.run("sbatch", *flags, *argv, cwd=cwd, env=env), Path(cwd))


class Job:
    def __init__(self, cluster, job_id, folder):
        self._cluster = cluster
        self._folder = folder
        self.id = job_id

    def field(self, name):
        """Of an array, each task's value."""
        flags = ["--noheader", "--states=all", "--array", f"--Format={name}:64"]
        return " ".join(self._cluster.run("squeue", *flags, f"--jobs={self.id}").split())

    @property
    def output(self):
        path = self._folder / "slurm.out"
        return path.read_text(errors="replace") if path.exists() else ""

    def _has_ended(self):
        return all(state in _ENDED for state in self.field("State").split())

    def wait_for(self, condition):
        _wait(lambda: condition() or self._has_ended(), lambda: self.output[-6000:])
        assert condition(), self.output[-6000:]

    def finish(self):
        """The state in which it ended."""
        self.wait_for(self._has_ended)
        return self.field("State")
