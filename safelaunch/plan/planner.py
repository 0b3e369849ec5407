"""The check before launch, and the plan that is made again when the script shows its model."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from safelaunch.errors import RefusedError
from safelaunch.host.policy import Budget
from safelaunch.job.policy import Job
from safelaunch.job.read import as_reported
from safelaunch.memory.policy.swap import Spike
from safelaunch.plan.policy.advice import space_warnings
from safelaunch.plan.policy.forecast import Forecast, Measured, Verdict
from safelaunch.plan.policy.plan import (
    Plan,
    foreseen_spike,
    make_plan,
    refusal_lines,
    warning_lines,
)
from safelaunch.protocol import Message, Phase, Proceed
from safelaunch.protocol.debug import log_swallowed
from safelaunch.protocol.engines import WhichEngine, Zero3ToCome
from safelaunch.protocol.facts import AboutToTrain, LatePlan
from safelaunch.protocol.process import RankInfo
from safelaunch.ranks.server import Rank
from safelaunch.remedies.engines import UNPINNED
from safelaunch.remedies.loaders import LOADER_WORKERS, PREFETCH
from safelaunch.remedies.table import describe
from safelaunch.sharding.policy import init_config
from safelaunch.sizes import format_size
from safelaunch.wording import during, format_count

_MOSTLY_FIRM = 0.9  # of the peak; below that, the figure would be largely a guess
_PAST_PHASES = (Phase.DATA, Phase.LOAD)
_STILL_POSSIBLE_AFTER_LOADING = (UNPINNED, PREFETCH, LOADER_WORKERS)


def _need(plan: Plan) -> str:
    if not (phase := plan.adjusted.peak_phase):
        return "its need is not yet known"
    size = format_size(plan.adjusted.peak.likely)
    training = plan.job.training
    is_length_open = training.rows_fall_short or not training.sequence_length
    firm_bytes = max(each.firm_bytes for each in plan.adjusted.phases.values() if each.counts)
    if is_length_open and firm_bytes < plan.adjusted.peak.likely * _MOSTLY_FIRM:
        return f"needs about {format_size(firm_bytes)}, and more the longer its rows are"
    guess = " (a guess)" if plan.verdict == Verdict.UNKNOWN else ""
    return f"needs about {size} at its peak, {during(phase)}{guess}"


class Planner:
    def __init__(
        self,
        job: Job,
        budget: Budget,
        measured: Sequence[Measured],
        *,
        share_weights: str,
        force: bool,
        say: Callable[[str], None],
        disabled: Collection[str] = (),
    ) -> None:
        self._job, self._budget, self._measured = job, budget, measured
        self._share_weights, self._force, self._say = share_weights, force, say
        self._disabled = disabled
        self._configured = self._plan = self._make_plan(job)
        if not job.devices_here and not job.training.on_cpu:
            # It will train on the CPU, unless it has devices of a kind that we do not know.
            # That is reason enough for remedies and a warning, but not for a refusal.
            self._plan = self._make_plan(job.without_gpus)
        self._latest_plan = self._plan  # for the job as its ranks report it, once they have
        self._has_warned = self._has_reported = False
        self._late_plans: dict[str, LatePlan] = {}
        self.summary = _need(self._plan)
        self.late_adjustments: dict[str, int] = {}

    @property
    def spike(self) -> Spike | None:
        return foreseen_spike(self._plan)

    @property
    def estimated_bytes_by_phase(self) -> dict[str, int]:
        """The likely peaks, with the plan's remedies."""
        return {
            name: int(phase.size.likely)
            for name, phase in self._latest_plan.adjusted.phases.items()
        }

    def _make_plan(self, job: Job) -> Plan:
        try:
            return make_plan(
                job,
                self._budget,
                self._measured,
                share_weights=self._share_weights,
                disabled=self._disabled,
            )
        except Exception as error:  # a job needs no estimate to run
            log_swallowed()
            self._say(f"going on without an estimate: {type(error).__name__}: {error}")
            return make_plan(Job(job.script), self._budget)

    def check(self) -> dict[str, int]:
        """The adjustments that the job needs. Raises RefusedError if it cannot fit even so."""
        if self._configured.refuses and not self._force:
            raise RefusedError("\n".join(refusal_lines(self._configured)))
        self._warn_if_over(self._plan)
        for warning in space_warnings(self._plan.job):
            self._say(warning)
        return dict(self._plan.adjustments)

    def _warn_if_over(self, plan: Plan) -> None:
        for line in () if self._has_warned else warning_lines(plan):
            self._has_warned = True
            self._say(line)

    def handle(self, rank: Rank, message: Message) -> bool:
        if isinstance(message, WhichEngine):
            job = self._latest_plan.job
            config = None if job.engine.is_guess else init_config(job)
            rank.answer(Zero3ToCome(config) if config else Proceed())
            return True
        if not isinstance(message, AboutToTrain):
            return False
        # The ranks of a job report the same, and get the same answer.
        if (key := repr(message)) not in self._late_plans:
            try:
                self._plan_again(message, rank.info)
            except Exception as error:  # the rank is waiting, and the job needs no plan to run
                log_swallowed()
                self._say(f"going on without a plan: {type(error).__name__}: {error}")
            self._late_plans[key] = LatePlan(dict(self.late_adjustments))
        rank.answer(self._late_plans[key])
        return True

    def _plan_again(self, facts: AboutToTrain, rank: RankInfo | None) -> None:
        plan = self._make_plan(as_reported(self._job, facts, rank))
        if (model := plan.job.model) is None:
            return
        self._latest_plan = plan
        to_come = {name: x for name, x in plan.adjusted.phases.items() if name not in _PAST_PHASES}
        plan = replace(plan, adjusted=Forecast(to_come))
        # A warning must not bring a figure that contradicts the last one that the user saw.
        brings_news = warning_lines(plan) and not self._has_warned
        if (self._plan.adjusted.peak_phase is None or brings_news) and not self._has_reported:
            self._has_reported = True
            self._say(
                f"{model.name} has {format_count(model.parameters)} parameters: it {_need(plan)}"
            )
            for warning in set(space_warnings(plan.job)) - set(space_warnings(self._plan.job)):
                self._say(warning)
        before = dict(self.late_adjustments)  # ranks with rows of other lengths ask one by one
        for name in _STILL_POSSIBLE_AFTER_LOADING:
            if name in plan.adjustments:
                self.late_adjustments[name] = plan.adjustments[name]
        if self.late_adjustments != before:
            self._say(f"to make it fit: {', '.join(describe(self.late_adjustments))}")
        self._warn_if_over(plan)
