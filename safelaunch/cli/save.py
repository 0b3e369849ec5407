"""`safelaunch save`: have a live run save now, and go on."""

from collections.abc import Sequence

from safelaunch.cli.console import show
from safelaunch.cli.steering import Request, choose_run, nothing_to_do
from safelaunch.errors import SafelaunchError
from safelaunch.host.files import shown
from safelaunch.journal.policy.status import Reply, Wish
from safelaunch.report.status import checkpoint_in_words, state_in_words
from safelaunch.wording import printable


def save(argv: Sequence[str]) -> int:
    run = choose_run(Wish.SAVE, "Have a run save now, and go on.", argv)
    request = Request(run, Wish.SAVE)
    if (answer := request.wait()) is None:
        run = request.afterwards()
        if not request.was_heard:
            raise SafelaunchError(nothing_to_do(run, Wish.SAVE))
        raise SafelaunchError(
            f"run {run.id} ended first, and {state_in_words(run)}\n"
            f"its newest checkpoint: {checkpoint_in_words(run)}"
        )
    if answer.reply is Reply.REFUSED:
        raise SafelaunchError(f"run {run.id} cannot save: {answer.text}")
    show(printable(f"run {run.id} saved step {answer.step} in {shown(answer.text)}, and goes on"))
    return 0
