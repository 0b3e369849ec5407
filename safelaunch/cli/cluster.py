"""The parts of a launch that exist only under Slurm, in a pod, or on several nodes."""

import os
import signal
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct

from safelaunch.cli.request import Request
from safelaunch.errors import UsageError
from safelaunch.failures.policy.ending import Ending
from safelaunch.host.pod import is_in_a_pod, lost_with_the_pod
from safelaunch.host.policy import POD_GRACE_S
from safelaunch.job.policy import Job, ScriptHints
from safelaunch.journal.policy.identity import variable_marks, without_stamps
from safelaunch.memory.budget import own_allocation
from safelaunch.multinode.one_node import Nodes
from safelaunch.protocol.debug import log_swallowed
from safelaunch.settings import Settings
from safelaunch.slurm.controller import Controller, number_in, own_step

if TYPE_CHECKING:
    from safelaunch.slurm.time_limit import TimeLimit

_SLURM_ENDS_A_JOB_WITHIN_S = 10


class NodeGroup(Struct, frozen=True):
    nodes: Nodes
    node: int = 0  # known even where the nodes have not met
    obstacle: str | None = None  # why they have not


class Cluster:
    def __init__(self, request: Request, say: Callable[[str], None]) -> None:
        """`request` gains what srun knows of the job's nodes."""
        self.request = request
        self._say = say
        self._controller = Controller.of(os.environ)
        self._step = own_step(os.environ)
        self._has_counted_nodes = False
        if self._step and self._controller:
            from safelaunch.multinode.placement import place_by_srun

            placed = place_by_srun(
                request.command,
                self._step,
                os.environ,
                Path.cwd(),
                force=request.settings.force,
                address_of=self._controller.address_of,
            )
            os.environ.update(placed.variables)
            self.request = replace(request, command=placed.command)
            self._has_counted_nodes = placed.counted_nodes
            if placed.note:
                say(placed.note)

    def find_nodes(self, job: Job, hints: ScriptHints) -> NodeGroup:
        command, environ = self.request.command, os.environ
        if job.nodes == 1:
            allocated = number_in(environ, "SLURM_JOB_NUM_NODES")
            if allocated > 1 and "SLURM_STEP_ID" not in environ and command.launcher != "none":
                self._say(f"this uses 1 of the job's {allocated} nodes; `srun safelaunch` uses all")
            return NodeGroup(Nodes())
        from safelaunch.multinode.meeting import NoMeetingError, meet
        from safelaunch.multinode.placement import NoPlacementError, read_placement

        try:
            placement = read_placement(command, environ, Path.cwd())
        except NoPlacementError as error:
            log_swallowed()
            return NodeGroup(Nodes(), obstacle=str(error))
        variables = sorted(
            f"{x}={mark}" for x, mark in variable_marks(environ).items() if x in hints.variables
        )
        words = [command.script, *command.script_args, *variables] * self._has_counted_nodes
        try:
            nodes = meet(
                placement,
                self.request.settings,
                environ,
                script=command.script,
                words_to_match=list(map(without_stamps, words)),
                speaks=placement.node == 0 or self._step is None,
                say=self._say,
            )
        except NoMeetingError as error:
            if self._has_counted_nodes:  # the other tasks may be running something else
                raise UsageError(
                    f"not launching: {error}\n--num_machines {placement.nodes} launches on all of "
                    "srun's nodes all the same, and --num_machines 1 on this one alone"
                ) from error
            return NodeGroup(Nodes(), placement.node, str(error))
        return NodeGroup(nodes, placement.node)

    def warn_of_a_new_pod(self, state_folder: Path, output_folder: str | None) -> None:
        if not is_in_a_pod(os.environ):
            return
        # A script whose output folder we do not know is likeliest to save beneath this one.
        contents = "the checkpoints" if output_folder else "whatever the script saves"
        folders = {"the journal": state_folder, contents: Path(output_folder or Path.cwd())}
        if losses := lost_with_the_pod(folders):
            advice = "keep --state-dir and the script's output on a persistent volume"
            self._say("\n".join(["a new pod would lose", *losses, advice]))
        if self.request.settings.grace_period == Settings.grace_period:
            self._say(
                f"by default Kubernetes kills a pod {POD_GRACE_S} s after SIGTERM, saved or not\n"
                "raise terminationGracePeriodSeconds, and give a little less as --grace-period"
            )

    def time_limit(self) -> "TimeLimit | None":
        if self._controller is None:
            return None
        from safelaunch.slurm.time_limit import TimeLimit

        return TimeLimit(self._controller, self.request.settings, os.environ, self._say)

    def requeue(self, ending: Ending, group: NodeGroup) -> None:
        if self._controller is None or group.node or ending.is_stop_wanted:
            return
        from safelaunch.slurm.requeue import Requeuer

        # Other tasks of the same srun would be cut off in the middle of their own saves.
        is_alone = self._step is None or self._step.tasks == group.nodes.count
        allocation = partial(own_allocation, os.environ)
        requeuer = Requeuer(self._controller, self.request.settings, os.environ, allocation)
        if lines := requeuer.after(ending, is_whole_job=is_alone):
            self._say("\n".join(lines))
        if requeuer.has_requeued:  # or the batch script's next line would get an unfinished model
            signal.sigtimedwait({signal.SIGTERM}, _SLURM_ENDS_A_JOB_WITHIN_S)
