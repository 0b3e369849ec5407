"""`safelaunch stop`: have a live run save and stop."""

from collections.abc import Sequence

from safelaunch.causes import Cause
from safelaunch.cli.console import show
from safelaunch.cli.steering import Request, by_hand, choose_run, nothing_to_do
from safelaunch.errors import SafelaunchError
from safelaunch.journal.policy.status import Wish
from safelaunch.report.policy.standing import RunState
from safelaunch.report.status import checkpoint_in_words, state_in_words
from safelaunch.wording import printable


def stop(argv: Sequence[str]) -> int:
    run = choose_run(Wish.STOP, "Have a run save and stop. The same command continues it.", argv)
    request = Request(run, Wish.STOP)
    if refusal := request.wait():
        raise SafelaunchError(
            f"run {run.id} goes on, since a stop would lose steps: {refusal.text}\n"
            f"{by_hand(run)} ends it all the same"
        )
    run = request.afterwards()
    if not request.was_heard:
        raise SafelaunchError(nothing_to_do(run, Wish.STOP))
    line = f"run {run.id} {state_in_words(run)}"
    if run.state != RunState.FINISHED:
        line += f"; its newest checkpoint: {checkpoint_in_words(run)}"
    if run.state in (RunState.DEAD, RunState.FAILED):
        raise SafelaunchError(line)
    show(printable(line))
    if run.outcome == Cause.STOPPED:
        show("the command that launched it continues it")
    return 0
