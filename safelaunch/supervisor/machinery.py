"""What a launch sets up once, and every attempt uses."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from safelaunch.supervisor.leftovers import Runtime
from safelaunch.supervisor.limits.containment import Containment
from safelaunch.supervisor.planning import Planner
from safelaunch.supervisor.signals import Signals
from safelaunch.supervisor.tree import ProcessTree
from safelaunch.supervisor.watch.watchdog import Spikes

if TYPE_CHECKING:
    from safelaunch.supervisor.time_limit import TimeLimit


@dataclass(frozen=True)
class Machinery:
    runtime: Runtime
    tree: ProcessTree
    signals: Signals
    containment: Containment
    planner: Planner
    time_limit: "TimeLimit | None" = None
    spikes: Spikes = field(default_factory=Spikes)
