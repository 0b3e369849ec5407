"""The Slurm job that we run in: its variables, and what its controller says and does."""

import functools
import os
import re
import shutil
import subprocess
from collections.abc import Collection, Mapping
from pathlib import PurePath

from safelaunch.host.policy import Budget, LimitKind
from safelaunch.protocol.debug import suppress
from safelaunch.sizes import MIB, parse_size
from safelaunch.slurm.policy import MemoryLimit, SlurmJob, Step, allocation_bytes

_TIMEOUT_S = 60
# No field holds a space. Those that a user can fill with any text, such as the name, are left out.
_JOB_FIELDS = (
    "State,StartTime,EndTime,Requeue,BatchFlag,RestartCnt,PreemptTime,Partition,NumNodes,"
    "tres-alloc,Reason"
)


class SlurmError(Exception):
    """A command is missing, has refused, or has said something that we cannot read."""


def number_in(environ: Mapping[str, str], name: str) -> int:
    text = environ.get(name, "")
    return int(text) if text.isdecimal() else 0


def allocation_source(environ: Mapping[str, str]) -> str:
    return f"Slurm job {environ.get('SLURM_JOB_ID')}'s allocation"


def _stated_sizes_bytes(environ: Mapping[str, str]) -> set[int]:
    """Any of them may be left over from the job or the session that submitted this one."""
    sizes_mib = {
        number_in(environ, "SLURM_MEM_PER_NODE"),
        number_in(environ, "SLURM_MEM_PER_CPU") * number_in(environ, "SLURM_CPUS_ON_NODE"),
        number_in(environ, "SLURM_MEM_PER_GPU") * number_in(environ, "SLURM_GPUS_ON_NODE"),
    }
    return {mib * MIB for mib in sizes_mib if mib}


@functools.cache  # it stays the same for a job's life, so we ask once
def _granted_bytes(variables: frozenset[tuple[str, str]]) -> int | None:
    if controller := Controller.of(dict(variables)):
        with suppress(SlurmError):
            return controller.allocated_bytes()
    return None


def slurm_allocation(environ: Mapping[str, str], limits: Collection[MemoryLimit]) -> Budget | None:
    """This node's share of the job's memory, given the limits of the cgroups that hold us."""
    if "SLURM_JOB_ID" not in environ:
        return None
    size_bytes = allocation_bytes(
        _stated_sizes_bytes(environ), limits, lambda: _granted_bytes(frozenset(environ.items()))
    )
    return (
        Budget(size_bytes, allocation_source(environ), kind=LimitKind.SLURM) if size_bytes else None
    )


def is_in_jobs_cgroup(environ: Mapping[str, str], path: PurePath) -> bool:
    """From Slurm 26.05 the job's SLUID is its group's default name."""
    if "SLURM_JOB_ID" not in environ:
        return False
    names = {f"job_{environ['SLURM_JOB_ID']}", environ.get("SLURM_JOB_SLUID")}
    is_in_scope = any(each.name.endswith("slurmstepd.scope") for each in path.parents)
    return is_in_scope or not names.isdisjoint(path.parts)


@functools.cache
def _allowed_share(variables: frozenset[tuple[str, str]]) -> float:
    if controller := Controller.of(dict(variables)):
        with suppress(SlurmError):
            return controller.allowed_share()
    return 1


def is_slurms_limit(
    environ: Mapping[str, str], limit: MemoryLimit, allocation: Budget | None
) -> bool:
    """Where a cgroup namespace hides the group's name, its size tells."""
    if limit.is_in_jobs_cgroup or allocation is None:
        return limit.is_in_jobs_cgroup
    if limit.bytes >= allocation.bytes:
        return limit.bytes == allocation.bytes
    allowed_bytes = allocation.bytes * _allowed_share(frozenset(environ.items()))
    return abs(limit.bytes - allowed_bytes) < MIB  # the kernel rounds it to pages


def own_step(environ: Mapping[str, str]) -> Step | None:
    """None unless `srun` has started this command several times."""
    tasks, nodes = (number_in(environ, f"SLURM_STEP_NUM_{name}") for name in ("TASKS", "NODES"))
    # sbatch hands a job the variables of whichever step submitted it.
    is_stale = nodes > number_in(environ, "SLURM_JOB_NUM_NODES")
    is_typed_on_one_node = "SLURM_PTY_PORT" in environ and os.isatty(0)
    if tasks < 2 or not nodes or is_stale or is_typed_on_one_node:
        return None
    return Step(
        job_id=number_in(environ, "SLURM_JOB_ID"),
        number=number_in(environ, "SLURM_STEP_ID"),
        tasks=tasks,
        nodes=nodes,
        node=number_in(environ, "SLURM_NODEID"),
        first_node=first_host(environ.get("SLURM_STEP_NODELIST", "")),
    )


def first_host(node_list: str) -> str:
    """Of a list such as `gpu[07-09,12],big1`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", node_list).partition(",")[0]


def parse_job(line: str) -> SlurmJob:
    def time_s(text: str) -> float | None:
        return float(text) if text.isdecimal() else None

    try:
        state, start, end, requeue, batch, restarts, preempted, partition, nodes, tres, *reason = (
            line.split()
        )
        memory = re.search(r"\bmem=([\d.]+[MGT])", tres)
        return SlurmJob(
            state=state,
            reason=" ".join(reason),
            start_s=time_s(start),
            end_s=time_s(end),
            allows_requeue=requeue == "1",
            is_batch=batch != "0",
            restarts=int(restarts),
            is_preempted=(time_s(preempted) or -1) >= (time_s(start) or 0),  # in this life
            partition=partition,
            nodes=int(nodes),
            node_bytes=parse_size(memory[1]) // int(nodes) if memory else None,
        )
    except (ValueError, ZeroDivisionError) as error:
        raise SlurmError(f"squeue answered {' '.join(line.split())[:200]!r}") from error


class Controller:
    def __init__(self, environ: Mapping[str, str]) -> None:
        # The user's own defaults, such as SQUEUE_PARTITION, would filter the answers.
        self._environ = {
            name: value
            for name, value in environ.items()
            if not name.startswith(("SQUEUE_", "SINFO_", "SCONTROL_"))
        } | {"SLURM_TIME_FORMAT": "%s"}
        self.job_id = environ["SLURM_JOB_ID"]
        # One task of an array has the array's own number, which would stand for all of them.
        if task := environ.get("SLURM_ARRAY_TASK_ID"):
            self.job_id = f"{environ.get('SLURM_ARRAY_JOB_ID', self.job_id)}_{task}"

    @classmethod
    def of(cls, environ: Mapping[str, str]) -> "Controller | None":
        is_in_a_job = (
            environ.get("SLURM_JOB_ID", "").isdecimal() and "SLURM_JOB_NODELIST" in environ
        )
        return cls(environ) if is_in_a_job else None

    def has(self, name: str) -> bool:
        return shutil.which(name, path=self._environ.get("PATH", "")) is not None

    def _start(self, name: str, *arguments: str) -> subprocess.Popen[str]:
        if (program := shutil.which(name, path=self._environ.get("PATH", ""))) is None:
            raise SlurmError(f"{name} is not on PATH")
        try:
            return subprocess.Popen(
                [program, *arguments],
                env=self._environ,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
                errors="replace",
            )
        except OSError as error:
            raise SlurmError(f"{name} does not start ({error.strerror})") from error

    def _run(self, name: str, *arguments: str) -> str:
        with self._start(name, *arguments) as process:
            try:
                output, complaint = process.communicate(timeout=_TIMEOUT_S)
            except subprocess.TimeoutExpired as error:
                process.kill()
                raise SlurmError(f"{name} gave no answer in {_TIMEOUT_S} s") from error
        if process.returncode:
            last_line = (complaint.strip() or f"status {process.returncode}").splitlines()[-1]
            raise SlurmError(f"{name} refused ({last_line})")
        return output

    def _job_query(self) -> tuple[str, ...]:
        fields = ",".join(f"{name}:400" for name in _JOB_FIELDS.split(","))
        return "squeue", "--noheader", "--states=all", f"--jobs={self.job_id}", f"--Format={fields}"

    def job(self) -> SlurmJob:
        return parse_job(self._run(*self._job_query()))

    def start_job_query(self) -> subprocess.Popen[str]:
        """For a caller that cannot wait. `parse_job` reads the output."""
        return self._start(*self._job_query())

    def allocated_bytes(self) -> int | None:
        """On this node, since --mem=0 gives each its own size. None if Slurm keeps no count."""
        details = self._run("scontrol", "--details", "show", "job", self.job_id)
        shares = re.findall(r"(?m)^\s+Nodes=(\S+) CPU_IDs=\S+ Mem=(\d+)", details)
        here = self._environ.get("SLURMD_NODENAME")
        for names, mib in shares:
            if (
                len(shares) == 1
                or here in self._run("scontrol", "show", "hostnames", names).split()
            ):
                has_asked = re.search(r"\bMinMemory(Node|CPU)=[1-9]|\bMemPerTres=", details)
                return None if has_asked and not int(mib) else int(mib) * MIB
        return None

    def allowed_share(self) -> float:
        """Of a job's memory, at which Slurm sets its cgroup's limit."""
        found = re.search(r"AllowedRAMSpace\s*= ([\d.]+)", self._run("scontrol", "show", "config"))
        return float(found[1]) / 100 if found else 1

    def address_of(self, node: str) -> str:
        """A node's name in Slurm need not be one that resolves."""
        with suppress(SlurmError, IndexError):
            flags = "--noheader", "--Node", f"--nodes={node}", "--Format=NodeAddr:256"
            return self._run("sinfo", *flags).split()[0]
        return node

    def node_sizes_bytes(self, partition: str) -> list[int]:
        """What a job can have of each node."""
        flags = "--noheader", "--Node", f"--partition={partition}", "--format=%N"
        names = ",".join(self._run("sinfo", *flags).split())
        sizes_bytes = []
        for node in self._run("scontrol", "--oneliner", "show", "node", names).splitlines():
            if total := re.search(r"\bRealMemory=(\d+)", node):
                reserved = re.search(r"\bMemSpecLimit=(\d+)", node)
                sizes_bytes.append((int(total[1]) - int(reserved[1] if reserved else 0)) * MIB)
        if not names or not sizes_bytes:
            raise SlurmError(f"sinfo lists no node in partition {partition}")
        return sizes_bytes

    def partition_limit_bytes(self, partition: str) -> int | None:
        settings = self._run("scontrol", "show", "partition", partition)
        limit = re.search(r"\bMaxMemPerNode=(\d+)", settings)
        return int(limit[1]) * MIB if limit else None

    def requeue(self) -> None:
        """Slurm then sends SIGTERM to the whole job, which the caller must be ready for."""
        self._run("scontrol", "requeue", self.job_id)

    def hold(self) -> None:
        self._run("scontrol", "uhold", self.job_id)

    def set_memory(self, node_bytes: int) -> None:
        """Works only on a job that is back in the queue."""
        self._run(
            "scontrol", "update", f"JobId={self.job_id}", f"MinMemoryNode={node_bytes // MIB}"
        )
