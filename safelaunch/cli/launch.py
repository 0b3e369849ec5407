"""`safelaunch launch`: check the job, set up its containment, and supervise it."""

import os
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path

from safelaunch.cli.cluster import Cluster, Company
from safelaunch.cli.console import Console, write
from safelaunch.cli.request import Request
from safelaunch.errors import EXIT_UNFINISHED, RefusedError, SafelaunchError, UsageError
from safelaunch.policy.budget import Budget
from safelaunch.policy.causes import Cause
from safelaunch.policy.ending import Ending, LaunchOverError
from safelaunch.policy.events import refusal_event
from safelaunch.policy.job import Job
from safelaunch.policy.records import Estimated, LaunchEnded
from safelaunch.policy.script import ScriptHints
from safelaunch.policy.slurm import is_slurms
from safelaunch.settings import Settings
from safelaunch.sizes import format_size
from safelaunch.supervisor.context import RunContext
from safelaunch.supervisor.disk.outputs import Outputs
from safelaunch.supervisor.disk.vault import Vault
from safelaunch.supervisor.invocation import launcher_argv
from safelaunch.supervisor.leftovers import Runtime, sweep
from safelaunch.supervisor.limits.containment import Containment
from safelaunch.supervisor.limits.swap_hints import swap_hints
from safelaunch.supervisor.machinery import Machinery
from safelaunch.supervisor.planning import Planner
from safelaunch.supervisor.run import Supervisor
from safelaunch.supervisor.runs import is_live_on_several_nodes, key_of, open_run
from safelaunch.supervisor.signals import Signals
from safelaunch.supervisor.state_folder import writable_state_folder
from safelaunch.supervisor.tree import ProcessTree


def launch(request: Request) -> int:
    console = Console()
    # A missing launcher fails before anything is made.
    launcher_argv(request.command, restarts_are_ours=True)
    max_restarts = str(request.command.options.get("max_restarts"))
    if request.settings.retries is None and max_restarts.isdecimal():
        request = replace(request, settings=replace(request.settings, retries=int(max_restarts)))
    cluster = Cluster(request, console.say)
    job, hints = cluster.request.read()
    company = cluster.find_company(job, hints)
    with closing(company.nodes) as nodes:
        try:
            ending = _check_and_supervise(cluster, company, job, hints, console)
        except SafelaunchError as error:
            Signals()  # a requeue's SIGTERM must not end us
            lines = tuple(str(error).splitlines())
            ending = Ending(Cause.DIFFERENT_JOB, error.exit_status, lines)
            ending = error.ending if isinstance(error, LaunchOverError) else ending
            if ending.is_ours:
                nodes.leave(ending)
            if nodes.speaks or ending.cause == Cause.NODE_LOST:
                write(str(error))
            command = request.settings.on_event
            if command and nodes.number == 0 and ending.exit_status == RefusedError.exit_status:
                from safelaunch.supervisor.notifier import notify

                notify(command, refusal_event(request.command.script), console.say)
        nodes.part(lambda: cluster.requeue(ending, company))
    return ending.exit_status


def _check(
    planner: Planner, budget: Budget, settings: Settings, say: Callable[[str], None]
) -> dict[str, int]:
    hints = swap_hints(planner.spike, settings)
    try:
        planned = planner.check()
    except RefusedError as error:
        lines = tuple("\n  ".join([str(error), *hints]).splitlines())
        ending = Ending(Cause.OUT_OF_MEMORY, error.exit_status, lines)
        if is_slurms(budget):
            need_bytes = max(planner.estimated_bytes_by_phase.values(), default=0)
            ending = replace(ending, shortfall_bytes=max(0, need_bytes - budget.bytes))
        raise LaunchOverError(ending) from error
    if hints:
        say("\n".join(hints))
    return planned


def _not_launching(why: str) -> LaunchOverError:
    advice = "the same command on every node continues the run, and --fresh starts anew"
    lines = (*f"not launching: {why}".splitlines(), advice)
    return LaunchOverError(Ending(Cause.NODE_LOST, EXIT_UNFINISHED, lines))


def _stand_back(run: RunContext, obstacle: str) -> None:
    """For a job whose nodes have not met. Its launcher would start over, on top of its saves."""
    if run.history.has_joint_checkpoint:
        run.journal.append(LaunchEnded(Cause.NODE_LOST))
        raise _not_launching(obstacle)
    run.stand_back(obstacle)


def _check_and_supervise(
    cluster: Cluster, company: Company, job: Job, hints: ScriptHints, console: Console
) -> Ending:
    request, nodes, environ = cluster.request, company.nodes, dict(os.environ)
    settings, command = request.settings, request.command
    prefix = "" if nodes.speaks else f"node {nodes.number}: "

    def say(text: str) -> None:
        nodes.say(text, lambda: console.say(prefix + text))

    def report(text: str) -> None:
        console.report(prefix + text)

    for note in job.notes if nodes.speaks else ():
        say(note)
    sweep()
    budget, cap = request.budgets()
    state_folder = writable_state_folder(settings.state_dir, environ, say, company.node)
    measured = request.measured_peaks(state_folder, hints)
    planner = Planner(
        job,
        budget,
        measured,
        share_weights=settings.share_weights,
        force=settings.force,
        say=say,
        disabled=settings.disable_remedies,
    )
    planned = _check(planner, budget, settings, say)

    if company.obstacle and is_live_on_several_nodes(
        state_folder, key_of(command, settings, environ)
    ):
        # A new run beside it would hide it from every later launch.
        raise _not_launching(f"{company.obstacle}\nthe last launch of this command has yet to end")

    signals = Signals()
    with ExitStack() as stack:
        try:
            opener = partial(open_run, state_folder, command, settings, hints, environ, say)
            journal = stack.enter_context(closing(nodes.open_run(opener)))
            runtime = stack.enter_context(closing(Runtime()))
        except OSError as error:
            raise UsageError(f"cannot write {error.filename}: {error.strerror}") from error
        if peaks_bytes := planner.estimated_bytes_by_phase:
            journal.append(Estimated(peaks_bytes))
        if settings.on_event and nodes.number == 0:
            from safelaunch.supervisor.notifier import Notifier

            stack.enter_context(closing(Notifier(settings.on_event, journal, say)))
        containment = stack.enter_context(
            closing(Containment(runtime.name, budget, cap, settings, environ, say, planner.spike))
        )
        if time_limit := cluster.time_limit() if company.node == 0 else None:
            stack.enter_context(closing(time_limit))
        tree = ProcessTree()
        if nodes.speaks:
            say(
                f"{format_size(budget.bytes)} of host RAM to use; the limit is {budget.source}, "
                f"and {containment.summary}\nestimate: {planner.summary}"
            )
        outputs = Outputs(journal, say)
        if job.output_dir:
            outputs.note(Path(os.path.realpath(job.output_dir)))
        run = RunContext(settings, hints, journal, Vault(journal, say), outputs, say, report, nodes)
        nodes.attach(run)
        if company.obstacle:
            _stand_back(run, company.obstacle)
        machinery = Machinery(runtime, tree, signals, containment, planner, time_limit)
        return Supervisor(run, machinery, command, environ).supervise(planned)
