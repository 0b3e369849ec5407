"""`safelaunch launch`: check the job, set up its containment, and supervise it."""

import os
from contextlib import ExitStack, closing
from pathlib import Path

from safelaunch.cli.console import Console
from safelaunch.cli.request import Request
from safelaunch.errors import UsageError
from safelaunch.sizes import format_size
from safelaunch.supervisor.containment import Containment
from safelaunch.supervisor.context import RunContext
from safelaunch.supervisor.desks import MANY_NODES
from safelaunch.supervisor.invocation import launcher_argv
from safelaunch.supervisor.leftovers import Runtime, sweep
from safelaunch.supervisor.machinery import Machinery
from safelaunch.supervisor.outputs import Outputs
from safelaunch.supervisor.planning import Planner
from safelaunch.supervisor.run import Supervisor
from safelaunch.supervisor.runs import open_run
from safelaunch.supervisor.signals import Signals
from safelaunch.supervisor.state_folder import writable_state_folder
from safelaunch.supervisor.tree import ProcessTree
from safelaunch.supervisor.vault import Vault


def launch(request: Request) -> int:
    settings, command, environ = request.settings, request.command, dict(os.environ)
    console = Console()
    say = console.say
    launcher_argv(
        command, restarts_are_ours=True
    )  # a missing launcher fails before anything is made
    job, hints = request.read()
    for note in job.notes:
        say(note)
    sweep()
    budget, cap = request.budgets()
    state_folder = writable_state_folder(settings.state_dir, environ, say)
    measured = request.measured_peaks(state_folder, hints)
    planner = Planner(
        job, budget, measured, share_weights=settings.share_weights, force=settings.force, say=say
    )
    planned = planner.check()

    signals = Signals()
    with ExitStack() as stack:
        try:
            journal = open_run(state_folder, command, settings, hints, environ, say)
            stack.enter_context(closing(journal))
            runtime = stack.enter_context(closing(Runtime()))
        except OSError as error:
            raise UsageError(f"cannot write {error.filename}: {error.strerror}") from error
        containment = stack.enter_context(
            closing(Containment(runtime.name, budget, cap, settings, environ, say))
        )
        tree = ProcessTree()
        say(
            f"{format_size(budget.bytes)} of host RAM to use; the limit is {budget.source}, "
            f"and {containment.summary}\nestimate: {planner.summary}"
        )
        outputs = Outputs(journal, say)
        if job.output_dir:
            outputs.note(Path(os.path.realpath(job.output_dir)))
        run = RunContext(
            settings, hints, journal, Vault(journal, say), outputs, say, console.report
        )
        if job.nodes > 1:
            run.stand_back(MANY_NODES)
        machinery = Machinery(runtime, tree, signals, containment, planner)
        return Supervisor(run, machinery, command, environ).supervise(planned)
