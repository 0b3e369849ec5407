"""The order of a job's cases, and what each takes from those before it."""

from collections.abc import Iterator

from safelaunch.doctor.self_test import policy
from safelaunch.doctor.self_test.policy import FAULTS, Case, Job, Outcome, Seen, Verdict
from safelaunch.doctor.self_test.setup import Setup
from safelaunch.doctor.self_test.trial import Trial
from safelaunch.doctor.self_test.workspace import Workspace
from safelaunch.memory.budget import machine_budget


def _undisturbed(workspace: Workspace, job: Job, ranks: int) -> tuple[Verdict, Seen]:
    def trial() -> Trial:
        return Trial(workspace, job, Case.UNDISTURBED, ranks)

    plain = [trial().plain()]
    if verdict := policy.judge_plain(plain[0]):
        return verdict, plain[0]
    ours = trial().supervised()
    if not policy.why_unfinished(ours) and ours.weights != plain[0].weights:
        plain.append(trial().plain())
    return policy.judge_plain(plain[-1]) or policy.judge_undisturbed(ours, plain), ours


def run_cases(workspace: Workspace, job: Job, setup: Setup) -> Iterator[tuple[Case, Verdict]]:
    if missing := [each for each in job.libraries if each not in setup.versions]:
        skipped = Verdict(Outcome.SKIPPED, f"{missing[0]} is not installed")
        yield from ((case, skipped) for case in Case)
        return
    control, undisturbed = _undisturbed(workspace, job, setup.ranks)
    yield Case.UNDISTURBED, control
    weights = undisturbed.weights if control.outcome is Outcome.PASSED else None
    leak = policy.plan_leak(undisturbed.peak_bytes)
    for case in FAULTS:
        verdict = None
        if control.outcome is Outcome.FAILED:
            verdict = Verdict(Outcome.SKIPPED, "the undisturbed run failed")
        elif case is Case.LEAK:
            verdict = policy.refuse_leak(leak, machine_budget(workspace.environ).bytes)
        if verdict is None:
            trial = Trial(workspace, job, case, setup.ranks)
            seen = trial.supervised(leak if case is Case.LEAK else None)
            verdict = policy.judge_fault(case, seen, leak, weights)
        yield case, verdict
