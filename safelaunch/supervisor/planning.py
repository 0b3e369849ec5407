"""The check before launch, and the plan that is made again when the script shows its model."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from safelaunch.errors import RefusedError
from safelaunch.job.reported import as_reported
from safelaunch.policy.budget import Budget
from safelaunch.policy.engine_settings import init_config
from safelaunch.policy.estimate.advice import space_warnings
from safelaunch.policy.estimate.forecast import Forecast, Measured
from safelaunch.policy.job import Job
from safelaunch.policy.plan import Plan, make_plan, refusal_lines, ways_out
from safelaunch.policy.remedies.engines import UNPINNED
from safelaunch.policy.remedies.loaders import LOADER_WORKERS, PREFETCH
from safelaunch.policy.remedies.table import describe
from safelaunch.policy.swap import Spike
from safelaunch.policy.swap_forecast import foreseen_spike
from safelaunch.policy.wording import PHASE_CLAUSES, format_count
from safelaunch.protocol import Message, Phase, Proceed
from safelaunch.protocol.engines import WhichEngine, Zero3ToCome
from safelaunch.protocol.facts import AboutToTrain, LatePlan
from safelaunch.protocol.process import RankInfo
from safelaunch.sizes import format_size
from safelaunch.supervisor.server import Rank

_PAST_PHASES = (Phase.DATA, Phase.LOAD)
_STILL_POSSIBLE_AFTER_LOADING = (UNPINNED, PREFETCH, LOADER_WORKERS)


def _need(plan: Plan) -> str:
    if not (phase := plan.adjusted.peak_phase):
        return "its need is not yet known"
    size = format_size(plan.adjusted.peak.likely)
    return f"needs about {size} at its peak, {PHASE_CLAUSES[phase]}"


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
        phase = plan.adjusted.first_over(self._budget.bytes)
        if self._has_warned:
            return
        if phase is None:
            resume = plan.adjusted.phases.get(Phase.RESUME)
            if resume and plan.job.training.saves and resume.size.likely > self._budget.bytes:
                self._has_warned = True
                size_text = format_size(resume.size.likely)
                self._say(
                    f"the job should fit, but resuming it may not: that takes about {size_text}"
                )
            return
        self._has_warned = True
        size = plan.adjusted.counted[phase]
        self._say(
            f"this job may run out of host RAM {PHASE_CLAUSES[phase]}: we estimate"
            f" {format_size(size.likely)} (at least {format_size(size.low)}), and"
            f" {format_size(self._budget.bytes)} is available"
        )
        self._say(f"  any one of these fits: {', '.join(ways_out(plan))}")

    def handle(self, rank: Rank, message: Message) -> bool:
        if isinstance(message, WhichEngine):
            config = init_config(self._latest_plan.job)
            rank.answer(Zero3ToCome(config) if config else Proceed())
            return True
        if not isinstance(message, AboutToTrain):
            return False
        # The ranks of a job report the same, and get the same answer.
        if (key := repr(message)) not in self._late_plans:
            try:
                self._plan_again(message, rank.info)
            except Exception as error:  # the rank is waiting, and the job needs no plan to run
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
        if self._plan.adjusted.peak_phase is None and not self._has_reported:
            self._has_reported = True
            self._say(
                f"{model.name} has {format_count(model.parameters)} parameters: it {_need(plan)}"
            )
            for warning in set(space_warnings(plan.job)) - set(space_warnings(self._plan.job)):
                self._say(warning)
        for name in _STILL_POSSIBLE_AFTER_LOADING:
            if name in plan.adjustments:
                self.late_adjustments[name] = plan.adjustments[name]
        if self.late_adjustments:
            self._say(f"to make it fit: {', '.join(describe(self.late_adjustments))}")
        self._warn_if_over(plan)
