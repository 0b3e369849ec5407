"""What a command says about its nodes, and what `srun` adds where it says nothing."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from safelaunch.errors import UsageError
from safelaunch.job.command import Command
from safelaunch.job.launchers import Launch, read_launch
from safelaunch.multinode.policy.placement import PROTECTED_FORM, UNWATCHED, Placement, port_of_step
from safelaunch.slurm.policy import Step

_DEFAULT_PORT = 29500
_DEFAULT_RENDEZVOUS_PORT = 29400
# The number of nodes, this one's rank, and node 0's address and port.
_NAMES = {
    "accelerate": ("num_machines", "machine_rank", "main_process_ip", "main_process_port"),
    "torchrun": ("nnodes", "node_rank", "master_addr", "master_port"),
    "deepspeed": ("num_nodes", "node_rank", "master_addr", "master_port"),
    "none": ("NNODES", "NODE_RANK", "MASTER_ADDR", "MASTER_PORT"),
}
_MPI_LAUNCHERS = ("mpirun", "mpiexec", "mpiexec.hydra")


class NoPlacementError(Exception):
    """The job has several nodes, but no supervisor on each that we could find."""


@dataclass(frozen=True)
class Placed:
    command: Command
    variables: Mapping[str, str] = field(default_factory=dict)
    note: str | None = None
    counted_nodes: bool = False  # the user never said that the tasks are one job


def _given(command: Command, launch: Launch, environ: Mapping[str, str]) -> list[str | None]:
    names = _NAMES[command.launcher]
    if command.launcher == "accelerate":
        return [launch.settings.text(name) for name in names]
    if command.launcher == "none":
        return [environ.get(name) or None for name in names]

    def option(name: str) -> str | None:
        variable = environ.get(f"PET_{name.upper()}") if command.launcher == "torchrun" else None
        return str(command.options.get(name) or variable or "") or None

    nodes, node, host, port = map(option, names)
    if endpoint := re.fullmatch(r"\[?(.+?)\]?(?::(\d+))?", option("rdzv_endpoint") or ""):
        host, port = endpoint[1], endpoint[2] or str(_DEFAULT_RENDEZVOUS_PORT)
    return [nodes, node, host, port]


def _starts_other_nodes(command: Command, launch: Launch) -> str | None:
    """The program through which the launcher itself reaches the other nodes."""
    settings = launch.settings
    if command.launcher == "deepspeed" and not command.options.get("no_ssh"):
        return str(command.options.get("launcher", "pdsh")).lower()
    if command.launcher == "none" and Path(command.script).name in _MPI_LAUNCHERS:
        return "mpirun"
    if command.launcher != "accelerate":
        return None
    if settings.text("mpirun_hostfile", "mpirun_config.mpirun_hostfile"):
        return "mpirun"
    runner = settings.word("deepspeed_multinode_launcher") or "pdsh"
    is_remote = settings.word("engine") == "deepspeed" and runner not in ("standard", "nossh")
    return runner if is_remote else None


def read_placement(command: Command, environ: Mapping[str, str], cwd: Path) -> Placement:
    """For a job on several nodes."""
    launch = read_launch(command, environ, cwd, [])
    if runner := _starts_other_nodes(command, launch):
        how = ""
        if command.launcher == "deepspeed":
            how = " (here --node_rank), with --no_ssh"
        elif runner != "mpirun":
            how = ", with --deepspeed_multinode_launcher standard"
        raise NoPlacementError(
            f"{runner} starts the job's nodes, so {UNWATCHED}\n{PROTECTED_FORM}{how}"
        )
    nodes, node, host, port = _given(command, launch, environ)
    least, _, most = (nodes or "").partition(":")
    if most not in ("", least):
        raise NoPlacementError("the job's number of nodes may change while it runs")
    if command.launcher == "none" and environ.get("LOCAL_WORLD_SIZE") == "1":
        node = node or environ.get("RANK")
    if node is None and environ.get("SLURM_STEP_NUM_TASKS") == str(launch.nodes):
        node = environ.get("SLURM_NODEID")
    port = port or str(_DEFAULT_PORT)
    _, node_name, host_name, port_name = (
        name if command.launcher == "none" else f"--{name}" for name in _NAMES[command.launcher]
    )
    if node is None or not node.isdecimal() or int(node) >= launch.nodes:
        needed = f"{node_name} from 0 to {launch.nodes - 1}"
    elif host is None:
        needed = host_name
    elif not port.isdecimal() or not 0 < int(port) < 1 << 16:
        needed = f"a fixed {port_name}"
    else:
        return Placement(int(node), launch.nodes, host, int(port))
    raise NoPlacementError(f"the job spans several nodes, which need {needed} to find each other")


def _with_flags(command: Command, flags: Mapping[str, str]) -> Command:
    """In front, since what the user typed may end in `--`."""
    words = [word for name, value in flags.items() for word in (f"--{name}", value)]
    return replace(
        command,
        launcher_args=(*words, *command.launcher_args),
        options={**command.options, **flags},
    )


def _is_distributed(command: Command, launch: Launch) -> bool:
    if command.launcher == "accelerate":
        return launch.local_ranks * launch.nodes > 1 or bool(command.options.get("multi_gpu"))
    if command.launcher == "torchrun":
        return not command.options.get("standalone")
    return launch.nodes > 1 if command.launcher == "none" else bool(command.options.get("no_ssh"))


def _with_several_tasks_a_node(command: Command, step: Step, is_meant: bool) -> Placed:
    fact = f"srun has started {step.tasks} tasks on {step.nodes} node{'s' * (step.nodes > 1)}"
    advice = "use --ntasks-per-node=1: safelaunch starts the rank of each GPU itself"
    if is_meant:
        return Placed(command, note=f"{fact}, and each trains by itself\nfor one job, {advice}")
    raise UsageError(
        f"{fact}, and each would start all of its node's ranks\n{advice}\n"
        "--force launches anyway, if the tasks are separate jobs"
    )


def place_by_srun(
    command: Command,
    step: Step,
    environ: Mapping[str, str],
    cwd: Path,
    *,
    force: bool,
    address_of: Callable[[str], str],
) -> Placed:
    """Raises UsageError for one task a GPU."""
    launch = read_launch(command, environ, cwd, [])
    names = _NAMES[command.launcher]
    given = dict(zip(names, _given(command, launch, environ), strict=True))
    nodes_name, node_name = names[:2]
    if command.launcher == "accelerate":  # `accelerate config` writes these into every file
        if launch.nodes == 1 and nodes_name not in command.options:
            given[nodes_name] = None
        if given[node_name] == "0" and node_name not in command.options:
            given[node_name] = None
    is_one_job = _is_distributed(command, launch) and given[nodes_name] != "1"
    if step.tasks > step.nodes:
        if command.launcher == "none" or (launch.nodes == step.tasks and given[node_name]):
            return Placed(command)
        return _with_several_tasks_a_node(command, step, is_meant=force or not is_one_job)
    if not is_one_job or (given[nodes_name] and launch.nodes != step.nodes):
        return Placed(command)

    host = given[names[2]] or address_of(step.first_node)
    from_slurm = map(str, (step.nodes, step.node, host, port_of_step(step)))
    added = {name: x for name, x in zip(names, from_slurm, strict=True) if given[name] is None}
    if command.launcher == "none":
        return Placed(command, added)
    if command.launcher == "deepspeed":  # its host file gives the count
        added.pop(nodes_name, None)
    if "rdzv_endpoint" in command.options and command.options.get("rdzv_backend") == "c10d":
        added.pop(node_name, None)
    if command.launcher == "accelerate":
        added |= _for_accelerate(launch, step)
    flags = " ".join(f"--{name} {value}" for name, value in added.items())
    return Placed(
        _with_flags(command, added),
        note=f"from Slurm: {flags}" if added and step.node == 0 else None,
        counted_nodes=nodes_name in added,
    )


def _for_accelerate(launch: Launch, step: Step) -> dict[str, str]:
    settings, added = launch.settings, {}
    ranks = settings.count("num_processes", least=1)
    if ranks is None:  # its own default is this node's GPUs, spread over all the nodes
        added["num_processes"] = str(launch.local_ranks * step.nodes)
    elif ranks % step.nodes:
        raise UsageError(
            f"num_processes is {ranks}, which srun's {step.nodes} nodes cannot share equally\n"
            "it counts the ranks of all nodes together; --num_machines 1 makes each node a job"
        )
    if settings.word("engine") == "deepspeed" and not settings.word("deepspeed_multinode_launcher"):
        added["deepspeed_multinode_launcher"] = "standard"
    return added
