"""Where this node stands among a job's nodes, and where their supervisors meet."""

import hashlib
import json

from msgspec import Struct

from safelaunch.slurm.policy import Step

# Odd, so that it never lands on a port from `port_of_step`, and far from a launcher's port + 1.
_PEER_PORT_OFFSET = 613
_FIRST_PORT, _PORTS = 20_000, 9_000  # below the launchers' 29400 and the kernel's own range
_LAST_PORT = 65_535

UNWATCHED = "the other nodes have no memory limit, watchdog or save on a signal either"
PROTECTED_FORM = (
    "one safelaunch on each node has all of these: use `srun safelaunch`, or --machine_rank"
)


class Placement(Struct, frozen=True):
    node: int
    nodes: int
    host: str  # node 0's
    port: int  # the launcher's

    @property
    def peer_port(self) -> int:
        above = self.port + _PEER_PORT_OFFSET
        return above if above <= _LAST_PORT else self.port - _PEER_PORT_OFFSET


def port_of_step(step: Step) -> int:
    """Jobs that share a node have close numbers, and so get different ports."""
    return _FIRST_PORT + 2 * ((step.job_id + 997 * step.number) % (_PORTS // 2))


def job_name(placement: Placement, *marks: str | None) -> str:
    """The same on all of a job's nodes, which may each know node 0 by another address."""
    identity = json.dumps([placement.nodes, placement.port, *marks])
    return hashlib.sha256(identity.encode()).hexdigest()[:16]


def is_where_expected(
    node: int, nodes: int, *, rank: int, local_rank: int, world_size: int, local_world_size: int
) -> bool:
    """A rendezvous may number the nodes in its own way, and differently in the next attempt."""
    is_in_order = rank - local_rank == node * local_world_size
    return is_in_order and world_size == nodes * local_world_size
