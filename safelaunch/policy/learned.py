"""The peaks that earlier runs teach the plan."""

from collections.abc import Iterable

from safelaunch.policy.causes import Cause
from safelaunch.policy.estimate.forecast import Measured
from safelaunch.policy.history import History
from safelaunch.policy.records import AttemptEnded
from safelaunch.policy.script import ScriptHints


def _is_cut_off(ended: AttemptEnded, phase: str) -> bool:
    return ended.cause != Cause.SUCCESS and ended.phase in (None, phase)


def learned_peaks(histories: Iterable[History], hints: ScriptHints) -> list[Measured]:
    """From the runs that had this script and config throughout."""
    return [
        Measured(phase, peak_bytes, _is_cut_off(ended, phase), ended.adjustments)
        for history in histories
        if {(each.script_digest, each.config_digest) for each in history.launches}
        == {(hints.digest, hints.config_digest)}
        for ended in history.endings
        for phase, peak_bytes in ended.peak_bytes_by_phase.items()
    ]
