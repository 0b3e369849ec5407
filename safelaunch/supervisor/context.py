"""What stays the same through all attempts of one launch."""

from collections.abc import Callable
from dataclasses import dataclass, field

from safelaunch.journal import Journal
from safelaunch.policy.history import History
from safelaunch.policy.records import StoodBack
from safelaunch.policy.script import ScriptHints
from safelaunch.settings import Settings
from safelaunch.supervisor.disk.outputs import Outputs
from safelaunch.supervisor.disk.vault import Vault
from safelaunch.supervisor.nodes import Nodes


@dataclass(frozen=True)
class RunContext:
    settings: Settings
    hints: ScriptHints
    journal: Journal
    vault: Vault
    outputs: Outputs
    say: Callable[[str], None]  # prints a text once, however many ranks or saves give rise to it
    report: Callable[[str], None]  # prints how an attempt ended
    nodes: Nodes = field(default_factory=Nodes)

    @property
    def history(self) -> History:
        return self.journal.history

    def stand_back(self, reason: str) -> None:
        """From here on we neither retry this run, nor resume it, nor move its files."""
        if not self.history.stood_back:
            self.journal.append(StoodBack(reason), durable=True)
            self.say(f"there will be no retry or resume: {reason}")
            self.nodes.stand_back(reason)
