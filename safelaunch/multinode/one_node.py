"""Where a supervisor needs its job's other nodes. On one node, its own word is the verdict.

`during_attempt` and `between_attempts` have the form for several.
"""

from collections.abc import Callable, Hashable

from safelaunch.checkpoints.handlers.calls import CallHandler
from safelaunch.checkpoints.handlers.saves import SaveHandler
from safelaunch.checkpoints.manager import CheckpointManager
from safelaunch.checkpoints.read_back import ReadBack
from safelaunch.failures.policy.diagnosis import Diagnosis
from safelaunch.failures.policy.ending import Ending
from safelaunch.failures.policy.outcome import Outcome
from safelaunch.failures.policy.retry import Decision
from safelaunch.journal.file import Journal
from safelaunch.journal.policy.identity import LeadersRun
from safelaunch.journal.policy.records import WentPassive
from safelaunch.multinode.policy.placement import PROTECTED_FORM, UNWATCHED
from safelaunch.protocol import Message
from safelaunch.protocol.process import RankInfo
from safelaunch.ranks.server import Rank
from safelaunch.settings import Settings

Action = Callable[[], None]


class Nodes:
    number = 0
    count = 1
    speaks = True  # False where node 0's lines go to the same file

    # Before the first attempt.

    def open_run(self, open_journal: Callable[[LeadersRun | None], Journal]) -> Journal:
        return open_journal(None)

    def attach(
        self,
        journal: Journal,
        manager: CheckpointManager,
        settings: Settings,
        say: Callable[[str], None],
    ) -> None:
        self._history = journal.history
        self._journal = journal
        self._manager = manager
        self._settings = settings
        self._say = say

    # Between attempts. These wait for the other nodes, and raise LaunchOverError if one leaves.

    def agree_on_start(
        self, attempt: int, adjustments: dict[str, int]
    ) -> tuple[int, dict[str, int]]:
        return attempt, adjustments

    def agree_on_end(self, outcome: Outcome, own: Ending) -> tuple[Outcome, Ending]:
        return outcome, own

    def recover(
        self, clear: Callable[[], list[str]], read_back: ReadBack, restore: Callable[[], list[str]]
    ) -> list[str]:
        """Afterwards each call's newest good checkpoint is the same on every node."""
        lines = clear()
        read_back.run()
        return lines + restore()

    def agree_on_next(self, decision: Decision, ending: Ending) -> tuple[Decision, Ending]:
        return decision, ending

    def leave(self, ending: Ending) -> None:
        """End the launch for the other nodes too."""

    def part(self, last_act: Action) -> None:
        """`last_act` runs on node 0, after all have closed their journals and before any exits."""
        last_act()

    # During an attempt. These never block: an action runs at once, or from a later `tick`.

    def say(self, text: str, write: Action) -> None:
        write()

    def wake_descriptor(self) -> int | None:
        return None

    def tick(self) -> None:
        pass

    def save_handler(self, calls: CallHandler, loads_from_folder: bool | None) -> SaveHandler:
        return SaveHandler(self._journal, self._manager, calls, self._say, loads_from_folder)

    def why_misplaced(self, rank: RankInfo, is_training: bool) -> str | None:
        if rank.world_size <= rank.local_world_size:
            return None
        return f"the job spans several nodes, and {UNWATCHED}\n{PROTECTED_FORM}"

    def in_turn(self, rank: Rank, message: Message, handle: Action) -> None:
        """Some requests must wait until every node has finished the save before them."""
        handle()

    def once_same(self, call: int, start: Hashable, proceed: Action) -> None:
        """`proceed` only if this call starts from the same place on every node."""
        proceed()

    def once_saved(self, proceed: Action) -> None:
        """`proceed` when the latest save has finished on every node."""
        proceed()

    def vote_on_save(
        self, name: str, can: bool, wants: bool, answer: Callable[[bool], None]
    ) -> None:
        answer(can and wants)

    def choose_target(self, highest_boundary: int) -> int | None:
        """Where all ranks stop. None: keep them held, and ask again. 0: let them go for now."""
        return highest_boundary + 1

    def announce_safety_boundary(self, number: int, boundary: int) -> None:
        """On node 0: where the ranks meet for the attempt's safety checkpoint of this number."""

    def safety_boundary(self, number: int) -> int | None:
        """As node 0 has announced it."""
        return None

    def ask_to_stop(self, reason: Diagnosis) -> None:
        pass

    def asked_to_stop(self) -> Diagnosis | None:
        """By another node. Each request is returned once."""
        return None

    def is_idle_everywhere(self, is_idle_here: bool | None, may_ask: bool = True) -> bool:
        """Called at every tick, with what has just been found here, if anything."""
        return bool(is_idle_here and may_ask)

    def go_passive(self, reason: str) -> None:
        """From here on we neither retry this run, nor resume it, nor move its files."""
        if not self._history.passive_reason:
            self._journal.append(WentPassive(reason), durable=True)
            self._say(f"there will be no retry or resume: {reason}")

    def raise_alarm(self) -> None:
        """The attempt has failed here."""

    def alarmed_for_s(self) -> float | None:
        """How long ago it failed on some node."""
        return None

    def close(self) -> None:
        pass
