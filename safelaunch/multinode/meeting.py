"""Finding the other nodes' supervisors, at the start of a launch."""

import time
from collections.abc import Callable, Mapping
from pathlib import Path

from safelaunch.errors import UsageError
from safelaunch.journal.runs import secret_files
from safelaunch.multinode.between_attempts import ManyNodes
from safelaunch.multinode.channel import SECRET_VARIABLE, Meeting
from safelaunch.multinode.coordinator import Coordinator, StoreLine
from safelaunch.multinode.during_attempt import digest_of
from safelaunch.multinode.policy.agreement import Same
from safelaunch.multinode.policy.placement import Placement, job_name
from safelaunch.settings import Settings

_WAIT_WORTH_A_LINE_S = 30
_SLOWEST_IMPORT_S = 600  # of torch, from a cold network file system
_SLURM_MARKS = ("SLURM_JOB_ID", "SLURM_RESTART_COUNT")


class NoMeetingError(Exception):
    pass


def _missing(coordinator: Coordinator, meeting: Meeting) -> str:
    if meeting.node:
        return (
            "some other node" if coordinator.joined else f"node 0 at {meeting.host}:{meeting.port}"
        )
    first, *rest = sorted(set(range(1, meeting.nodes)) - coordinator.joined) or [1]
    return f"node {first}{f' and {len(rest)} more' * bool(rest)} on port {meeting.port}"


def _wait_for_all(coordinator: Coordinator, meeting: Meeting, say: Callable[[str], None]) -> Same:
    up_by_s = time.monotonic() + _SLOWEST_IMPORT_S
    while (verdict := coordinator.verdict(("met",), Same)) is None:
        waited_s = time.monotonic() - (coordinator.up_since_s or up_by_s)
        if coordinator.left:
            raise NoMeetingError(coordinator.left.text)
        if waited_s > meeting.timeout_s:
            raise NoMeetingError(
                f"we have not met {_missing(coordinator, meeting)} in {meeting.timeout_s:g} s\n"
                "--node-timeout sets the wait, and --peer-port a port that the nodes can reach"
            )
        for node in sorted(coordinator.strangers - coordinator.joined):
            say(
                f"something that calls itself node {node} does not have this node's secret\n"
                f"nodes with no home or state folder in common need the same {SECRET_VARIABLE}"
            )
        if waited_s > _WAIT_WORTH_A_LINE_S:
            say(f"waiting up to {meeting.timeout_s:g} s for {_missing(coordinator, meeting)}")
        coordinator.poll(0.1)
    return verdict


def meet(
    placement: Placement,
    settings: Settings,
    environ: Mapping[str, str],
    *,
    script: str,
    words_to_match: list[str],
    speaks: bool,
    say: Callable[[str], None],
) -> ManyNodes:
    """Raises NoMeetingError, or UsageError if the nodes' `words_to_match` differ."""
    if not settings.node_timeout:
        raise NoMeetingError("the job spans several nodes, and --node-timeout is 0")
    marks = Path(script).name, settings.run_id, *map(environ.get, _SLURM_MARKS)
    meeting = Meeting(
        host=placement.host,
        port=settings.peer_port or placement.peer_port,
        node=placement.node,
        nodes=placement.nodes,
        job=job_name(placement, *marks),
        secret=environ.get(SECRET_VARIABLE) or None,
        secret_files=list(map(str, secret_files(settings.state_dir, environ))),
        timeout_s=settings.node_timeout,
    )
    line = StoreLine(meeting)
    try:
        coordinator = Coordinator(line, placement.node, placement.nodes)
        coordinator.offer(("met",), Same(digest_of(words_to_match)))
        if (odd_node := _wait_for_all(coordinator, meeting, say).odd_node) is not None:
            raise UsageError(
                f"srun has given node {odd_node} other arguments or variables than node 0\n"
                f"--num_machines 1 makes each node a job, and {placement.nodes} makes them one"
            )
    except BaseException:
        line.close()
        raise
    return ManyNodes(line, coordinator, speaks=speaks)
