"""`safelaunch launch`: check the job, set up its containment, and supervise it."""

import os
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path

from safelaunch.causes import Cause
from safelaunch.checkpoints.handlers.guard import ResumeGuard
from safelaunch.checkpoints.linking import take_link_away
from safelaunch.checkpoints.manager import CheckpointManager
from safelaunch.checkpoints.mover import Mover
from safelaunch.checkpoints.other_runs import LinkFoundError, LiveRunError, OtherRunError, OtherRuns
from safelaunch.checkpoints.outputs import Outputs
from safelaunch.cli.cluster import Cluster, NodeGroup
from safelaunch.cli.console import Console
from safelaunch.cli.request import Request
from safelaunch.errors import EXIT_UNFINISHED, RefusedError, SafelaunchError, UsageError
from safelaunch.failures.policy.ending import Ending, LaunchOverError
from safelaunch.host.files import shown
from safelaunch.host.policy import Budget, LimitKind
from safelaunch.job.policy import Job, ScriptHints
from safelaunch.journal.file import Journal
from safelaunch.journal.mailbox import Mailbox
from safelaunch.journal.policy.records import Estimated, LaunchEnded
from safelaunch.journal.runs import is_live_on_several_nodes, writable_state_folder
from safelaunch.journal.watcher import RunWatcher
from safelaunch.memory.containment import Containment
from safelaunch.memory.swap_supply import swap_hints
from safelaunch.memory.watchdog import Spikes
from safelaunch.multinode.one_node import Nodes
from safelaunch.plan.planner import Planner
from safelaunch.protocol.debug import log_swallowed
from safelaunch.ranks.tree import ProcessTree
from safelaunch.settings import Settings
from safelaunch.sizes import format_size
from safelaunch.supervisor.invocation import launcher_argv
from safelaunch.supervisor.notifier import refusal_event
from safelaunch.supervisor.run import Supervisor
from safelaunch.supervisor.run_finder import RunFinder, key_of
from safelaunch.supervisor.runtime import Runtime, sweep
from safelaunch.supervisor.signals import Signals
from safelaunch.supervisor.wiring import build_attempt


def launch(request: Request) -> int:
    console = Console()
    # A missing launcher fails before anything is made.
    launcher_argv(request.command, restarts_are_ours=True)
    max_restarts = str(request.command.options.get("max_restarts"))
    if max_restarts.isdecimal():
        request = replace(request, settings=request.settings.with_max_restarts(int(max_restarts)))
    cluster = Cluster(request, console.say)
    job, hints = cluster.request.read()
    group = cluster.find_nodes(job, hints)
    with closing(group.nodes) as nodes:
        try:
            ending = _check_and_supervise(cluster, group, job, hints, console)
        except SafelaunchError as error:
            log_swallowed()
            Signals()  # a requeue's SIGTERM must not end us
            lines = tuple(str(error).splitlines())
            ending = Ending(Cause.DIFFERENT_JOB, error.exit_status, lines)
            ending = error.ending if isinstance(error, LaunchOverError) else ending
            if ending.is_ours:
                nodes.leave(ending)
            if nodes.speaks or ending.cause == Cause.NODE_LOST:
                console.report(str(error))
            command = request.settings.on_event
            if command and nodes.number == 0 and ending.exit_status == RefusedError.exit_status:
                from safelaunch.supervisor.notifier import notify

                event = refusal_event(request.command.script)
                notify(command, event, console.say, console.repeat_verdict)
        nodes.part(lambda: cluster.requeue(ending, group))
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
        if budget.kind is LimitKind.SLURM:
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


def _go_passive(journal: Journal, nodes: Nodes, obstacle: str) -> None:
    """For a job whose nodes have not met. Its launcher would start over, on top of its saves."""
    if journal.history.has_joint_checkpoint:
        journal.append(LaunchEnded(Cause.NODE_LOST))
        raise _not_launching(obstacle)
    nodes.go_passive(obstacle)


def _cannot_write(error: OSError) -> UsageError:
    return UsageError(f"cannot write {error.filename}: {error.strerror}")


def _check_and_supervise(
    cluster: Cluster, group: NodeGroup, job: Job, hints: ScriptHints, console: Console
) -> Ending:
    request, nodes, environ = cluster.request, group.nodes, dict(os.environ)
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
    state_folder = writable_state_folder(settings.state_dir, environ, say, group.node)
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

    watcher = RunWatcher(say)
    if group.obstacle and is_live_on_several_nodes(
        state_folder, key_of(command, settings, environ), watcher
    ):
        # A new run beside it would hide it from every later launch.
        raise _not_launching(f"{group.obstacle}\nthe last launch of this command has yet to end")

    named = (str(each) for each in (job.output_dir, settings.checkpoint_dir) if each)
    folders = [os.path.realpath(each) for each in named]
    finder = RunFinder(
        state_folder,
        command,
        settings,
        hints,
        environ,
        watcher,
        say,
        output_folder=next(iter(folders), None),
        can_begin_again=job.nodes == 1,
    )
    if group.node:
        finder.start_watching()
    signals = Signals()
    with ExitStack() as stack:

        def open_run() -> Journal:
            try:
                journal = journals.enter_context(closing(nodes.open_run(finder.open_run)))
            except OSError as error:
                raise _cannot_write(error) from error
            if peaks_bytes := planner.estimated_bytes_by_phase:
                journal.append(Estimated(peaks_bytes))
            if settings.on_event and nodes.number == 0:
                from safelaunch.supervisor.notifier import Notifier

                notifier = Notifier(settings.on_event, journal, say, console.repeat_verdict)
                journals.enter_context(closing(notifier))
            return journal

        def supervise(journal: Journal) -> Ending:
            mailbox = journals.enter_context(closing(Mailbox(journal.folder, say)))
            signals.is_stop_wanted = mailbox.is_stop_wanted
            manager, outputs = CheckpointManager(journal, say), Outputs(journal, say)
            importer = finder.importer if nodes.number == 0 else None
            in_the_way = finder.in_the_way if nodes.number == 0 else lambda *_: None
            others = OtherRuns(journal, finder.belongs, in_the_way, watcher, say, importer)
            take_link_away(journal, say)
            nodes.attach(journal, manager, settings, say)
            if group.obstacle:
                _go_passive(journal, nodes, group.obstacle)
            for folder in folders:
                outputs.note(Path(folder))
                others.check_folder(folder)
            guard = ResumeGuard(
                journal,
                manager,
                outputs,
                others,
                hints,
                nodes,
                say,
                settings.resume,
                settings.checkpoint_every != "off",
                settings.save_loops,
            )
            build = partial(
                build_attempt,
                settings=settings,
                hints=hints,
                journal=journal,
                mailbox=mailbox,
                manager=manager,
                guard=guard,
                nodes=nodes,
                runtime=runtime,
                tree=tree,
                signals=signals,
                containment=containment,
                planner=planner,
                spikes=Spikes(),
                time_limit=time_limit,
                say=say,
                report=report,
            )
            supervisor = Supervisor(
                command,
                environ,
                settings,
                hints,
                journal,
                manager,
                outputs,
                nodes,
                containment,
                planner,
                runtime.folder,
                signals,
                build,
                say,
                report,
            )
            return replace(supervisor.supervise(planned), is_stop_wanted=mailbox.is_stop_wanted())

        journals = stack.enter_context(ExitStack())
        journal = open_run()
        try:
            runtime = stack.enter_context(closing(Runtime()))
        except OSError as error:
            raise _cannot_write(error) from error
        containment = stack.enter_context(
            closing(Containment(runtime.name, budget, cap, settings, environ, say, planner.spike))
        )
        tree = ProcessTree(console.note_job)
        if nodes.speaks:
            say(
                f"{format_size(budget.bytes)} of host RAM to use; the limit is {budget.source}, "
                f"and {containment.summary}\nestimate: {planner.summary}"
            )
            cluster.warn_of_a_new_pod(state_folder, next(iter(folders), None))
        if time_limit := cluster.time_limit() if group.node == 0 else None:
            stack.enter_context(closing(time_limit))
        try:
            return supervise(journal)
        except LinkFoundError as error:
            log_swallowed()
            if nodes.count > 1:  # they cannot begin again, so this raises
                finder.importer.check(error.link)
            finder.link = error.link
            say(f"the script saves beside {shown(error.link.path)}: starting it again, from there")
        except LiveRunError as error:
            Mover(journal).discard_run(is_duplicate=True)
            if job.nodes > 1:  # they cannot begin again
                raise
            log_swallowed()
            finder.run_name = error.run_name
            say(f"the script is stopped: it was about to save where run {finder.run_name} does")
        except OtherRunError as error:
            log_swallowed()
            finder.run_name = error.run_name
            say(f"the script saves where run {finder.run_name} did: starting it again, in that run")
        Mover(journal).discard_run()
        journals.close()
        return supervise(open_run())
