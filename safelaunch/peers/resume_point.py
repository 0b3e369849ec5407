"""After a failure: finding, for each call, the newest checkpoint that is good on every node."""

from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from safelaunch.peers.saves import marker_folder, remove_markers_in
from safelaunch.policy.agreement import Mark, Newest, OfferT, Ready
from safelaunch.policy.records import CallEnded, PassedOver, Saved
from safelaunch.supervisor.context import RunContext
from safelaunch.supervisor.naming import shown_save

_SAVED_WITHOUT_THE_OTHERS = (1 << 62,)  # above every real mark, so that it is passed over


class Agree(Protocol):
    def __call__(self, offer: OfferT, /) -> OfferT: ...


def _mark(save: Saved) -> Mark:
    return save.mark or _SAVED_WITHOUT_THE_OTHERS


def remove_markers(run: RunContext) -> None:
    """Call it only once no node can still be looking for one."""
    for began in run.history.unfinished.values():
        remove_markers_in(marker_folder(run, Path(began.path), began.is_private))


def _can_restore(run: RunContext, ended: CallEnded) -> bool:
    saves = (run.history.saves[each] for each in (ended.save, ended.best_save) if each)
    return all(map(run.vault.good_copy, saves)) and Path(ended.end_folder).is_dir()


def _pass_over(run: RunContext, newest: list[Saved], verdict: Newest) -> list[str]:
    history = run.history
    too_new = [
        save.serial
        for call, bound in verdict.marks.items()
        for save in history.candidates(call)
        if not save.is_adopted and _mark(save) > bound
    ]
    # A call's end can be restored only from its newest save.
    unended = [
        call
        for call, ended in history.ended_calls.items()
        if call not in verdict.ended_calls or ended.save in too_new
    ]
    if too_new or unended:
        run.journal.append(PassedOver(too_new, unended))
    why = f"node {verdict.lacking_node} has no good copy"
    return [
        f"{shown_save(save, save.path)} is passed over: {why}"
        for save in newest
        if save.serial in too_new
    ]


def settle_together(
    run: RunContext, settle_here: Callable[[], list[str]], agree: Agree
) -> list[str]:
    history, lines = run.history, []
    agree(Ready())
    if run.nodes.number == 0:
        remove_markers(run)
    while True:  # each turn rules out at least one save
        lines += settle_here()
        agree(Ready())  # a shared disk is at rest before anyone judges it
        found = filter(None, map(run.vault.newest_good, history.calls_with_saves()))
        newest = [save for save, _ in found if not save.is_adopted]
        ended = (call for call, each in history.ended_calls.items() if _can_restore(run, each))
        verdict = agree(Newest({save.call: _mark(save) for save in newest}, frozenset(ended)))
        lines += _pass_over(run, newest, verdict)
        if verdict.lacking_node is None:
            return lines
