"""Has the job's processes look at themselves while memory rises, and names what grows.

While memory is level, that costs a rank one shared word a step, and a worker one a batch. A value
is blamed if it has grown from each of three looks to the next, or of two if time is short. Only a
sweep of all Python objects can show that growth is native, and it needs room for the pages that it
makes a rank copy from its loader workers.
"""

from collections.abc import Callable
from pathlib import Path

from msgspec import Struct

from safelaunch.host import processes
from safelaunch.journal.file import Journal
from safelaunch.journal.policy.records import LeakNamed
from safelaunch.memory.gauge import Reading
from safelaunch.memory.policy import leaks, rise
from safelaunch.memory.policy.leaks import Cause, Process
from safelaunch.memory.policy.rise import Floor, Rise
from safelaunch.protocol import Message, decode
from safelaunch.protocol.debug import suppress
from safelaunch.protocol.leaks import LOOKS_COMPARED, WORKER_ANSWERS_NAME, Grown
from safelaunch.ranks.registry import RankRegistry
from safelaunch.ranks.server import Rank
from safelaunch.ranks.tree import ProcessTree
from safelaunch.sizes import MIB

_WARM_UP_BOUNDARIES = 2  # their peaks, of a compiler's say, would hide what comes after
_SHARE_FOR_LOOKS = 0.25  # of what the job can spare, for all of its processes together
_LEAST_LOOK_BYTES = MIB
_WORKERS_NAME = "pt_data_worker"  # which torch gives them


class _Request(Struct, frozen=True):
    number: int
    step: int
    own_bytes_by_pid: dict[int, int]


class LeakFinder:
    def __init__(
        self,
        registry: RankRegistry,
        tree: ProcessTree,
        journal: Journal,
        runtime_folder: Path,
        has_cgroup: bool,
        say: Callable[[str], None],
    ) -> None:
        self._registry, self._tree, self._journal, self._say = registry, tree, journal, say
        self._has_cgroup = has_cgroup
        self._workers_answers = runtime_folder / WORKER_ANSWERS_NAME
        self._workers_answers.unlink(missing_ok=True)
        self._answers: dict[int, Grown] = {}  # the latest, by pid
        self._workers: set[int] = set()
        self._programs: dict[int, str] = {}
        self._last_step: int | None = None  # of the training
        self._begin_anew()

    def _begin_anew(self) -> None:
        self._floor = Floor()
        self._step = self._headroom_bytes = self._used_bytes = 0
        self._levels: tuple[int, int] | None = None  # the least and the most in this step
        self._requests: list[_Request] = []  # during this rise
        self._look_at_bytes: float | None = None  # the peak at which the next one is due
        self._judged_at_bytes: int | None = None
        self._named: Rise | None = None
        self._reliefs_then = 0
        self._is_in_journal = False

    def handle(self, _: Rank, message: Message) -> bool:
        if isinstance(message, Grown):
            self._answers[message.pid] = message
        return isinstance(message, Grown)

    def observe(
        self, reading: Reading, last_step: int | None, spare_bytes: Callable[[], int]
    ) -> None:
        """For each reading while the ranks train."""
        if not reading.is_fresh or self._registry.boundaries() <= _WARM_UP_BOUNDARIES:
            return
        step = max(rank.step or 0 for rank in self._registry.ranks())
        if step < self._step:  # another training
            self._begin_anew()
        # Without a cgroup, only the headroom is measured at each reading.
        level = reading.used_bytes if self._has_cgroup else -reading.headroom_bytes
        low, high = self._levels or (level, level)
        self._levels = low, high = min(low, level), max(high, level)
        if step == self._step:
            return
        self._floor.add(step, low, high)
        self._step, self._levels, self._last_step = step, None, last_step
        self._used_bytes = reading.used_bytes
        self._headroom_bytes = reading.headroom_bytes - (high - level)
        if self._named:
            self._withdraw_if_over(self._named)
        elif self._judged_at_bytes is None or self._floor.peak_bytes > self._judged_at_bytes:
            self._judged_at_bytes = self._floor.peak_bytes
            self._follow_rise(spare_bytes)

    def _rise(self) -> Rise | None:
        if found := self._floor.rise():
            self._requests = [each for each in self._requests if each.step >= found.first_step]
        return found

    def _follow_rise(self, spare_bytes: Callable[[], int]) -> None:
        found, headroom_bytes = self._rise(), self._headroom_bytes
        if found is None or not rise.is_worth_a_look(found, headroom_bytes, self._used_bytes):
            return
        is_due = self._look_at_bytes is None or self._floor.peak_bytes >= self._look_at_bytes
        is_clear = rise.is_clear(found, headroom_bytes)
        causes = self._causes(found) if is_due or is_clear else []
        if is_clear and leaks.is_settled(causes, len(self._requests), self._looks_answered()):
            self._name(found, causes)
        if is_due and not self._named:
            more_bytes = rise.growth_until_next_look_bytes(found, headroom_bytes)
            self._look_at_bytes = self._floor.peak_bytes + more_bytes
            self._ask(spare_bytes(), leaks.wants_sweep(causes))

    def _looks_answered(self) -> int:
        """Of this rise's, by all that have answered any."""
        if not self._requests:
            return 0
        first, pids = self._requests[0].number, self._requests[-1].own_bytes_by_pid
        numbers = (each.look for each in self._answers.values() if each.pid in pids)
        return min(numbers, default=first) - first + 1

    def _ask(self, spare_bytes: int, wants_sweep: bool) -> None:
        state, pids = self._registry.step_state, [each.pid for each in self._tree.members()]
        if state is None:
            return
        self._programs = {pid: processes.name_of(pid) for pid in pids}
        own_bytes = {pid: processes.footprint_of(pid).anonymous_bytes for pid in pids}
        self._requests.append(_Request(state.looks + 1, self._step, own_bytes))
        state.oldest_look = self._requests[0].number
        rank_pids = {rank.pid for rank in self._registry.ranks()}
        lookers = len(rank_pids) + sum(processes.parent_of(pid) in rank_pids for pid in pids)
        state.look_bytes = int(spare_bytes * _SHARE_FOR_LOOKS / lookers)
        state.wants_sweep = wants_sweep
        if state.look_bytes >= _LEAST_LOOK_BYTES:
            state.looks += 1

    def _read_workers_answers(self) -> None:
        with suppress(FileNotFoundError):
            lines = self._workers_answers.read_bytes().splitlines()
            for line in lines:
                with suppress(ValueError):  # it is being written, or the disk is full
                    if isinstance(answer := decode(line), Grown):
                        self._answers[answer.pid] = answer
                        self._workers.add(answer.pid)

    def _causes(self, found: Rise) -> list[Cause]:
        if len(self._requests) < 2:
            return []
        self._read_workers_answers()
        first, *_, last = self._requests[-LOOKS_COMPARED:]
        numbers = {rank.pid: rank.number for rank in self._registry.ranks()}
        grown = []
        for pid, own_bytes in last.own_bytes_by_pid.items():
            answer, program = self._answers.get(pid), self._programs.get(pid, "")
            growth_bytes = own_bytes - first.own_bytes_by_pid.get(pid, own_bytes)
            process = Process(
                own_bytes_per_step=growth_bytes / (last.step - first.step),
                grown=answer if answer and answer.look > self._requests[0].number else None,
                rank=numbers.get(pid),
                is_worker=pid in self._workers or program == _WORKERS_NAME,
                program=program,
            )
            grown.append(process)
        return leaks.causes_of(found.bytes_per_step, grown)

    def _record(self, causes: list[Cause]) -> bool:
        """Whether it is news."""
        if is_news := bool(causes) and leaks.is_news(causes, self._journal.history.leak):
            self._journal.append(LeakNamed(leaks.finding(causes)))
        return is_news

    def _name(self, found: Rise, causes: list[Cause]) -> None:
        state = self._registry.step_state
        if not causes or state is None:
            return
        self._named, self._reliefs_then = found, state.reliefs
        self._is_in_journal = self._record(causes)
        if self._is_in_journal:
            runs_out_at = rise.step_of_running_out(found, self._step, self._headroom_bytes)
            self._say(leaks.notice(causes, runs_out_at, self._last_step))

    def _withdraw_if_over(self, named: Rise) -> None:
        state = self._registry.step_state
        was_relieved = state is None or state.reliefs != self._reliefs_then  # then we ended it
        if not was_relieved and self._floor.has_ended(named):
            if self._is_in_journal:
                self._journal.append(LeakNamed(""))
                self._say(f"memory has stopped growing by step {self._step}: that was no leak")
            self._named, self._requests = None, []

    def before_running_out(self, is_forecast: bool) -> None:
        """The attempt is about to end for want of RAM, so a short rise must do."""
        if self._named or (found := self._rise()) is None:
            return
        if is_forecast or rise.share_of_room(found, self._headroom_bytes) >= 0.5:
            self._name(found, self._causes(found))

    def after_success(self) -> None:
        found = None if self._named else self._rise()
        if found and rise.is_notable(found, self._used_bytes):
            self._record(self._causes(found))
