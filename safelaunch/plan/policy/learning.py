"""Which earlier runs were of this same job, and the peaks that they measured."""

import hashlib
from collections.abc import Iterable

from safelaunch.causes import Cause
from safelaunch.job.policy import Job, ScriptHints
from safelaunch.journal.policy.history import History
from safelaunch.journal.policy.records import AttemptEnded, Launched
from safelaunch.plan.policy.forecast import Measured


def with_shape(config_digest: str, job: Job) -> str:
    """One command may run another model, or on other ranks, whose peaks would mislead.

    The form is DIGEST-PARAMETERSxRANKSxNODES-NAME. Until the weights are on disk, the count is 0.
    """
    model = job.model
    parameters = model.parameters if model and model.exact and model.is_on_disk else 0
    name = hashlib.sha256(job.model_name.encode(errors="replace")).hexdigest()[:8]
    return f"{config_digest}-{parameters}x{job.local_ranks}x{job.nodes}-{name}"


def _parts(shaped_digest: str) -> tuple[str, str, str, str]:
    digest, _, rest = shaped_digest.partition("-")
    shape, _, name = rest.partition("-")
    parameters, _, layout = shape.partition("x")
    return digest, layout, parameters, name


def _is_same_job(launch: Launched, hints: ScriptHints) -> bool:
    *setting_then, parameters_then, name_then = _parts(launch.config_digest)
    *setting, parameters, name = _parts(hints.config_digest)
    if launch.script_digest != hints.digest or setting_then != setting:
        return False
    if not name_then:  # as released
        return parameters_then == parameters
    return name_then == name and (
        parameters_then == parameters or "0" in (parameters_then, parameters)
    )


def _is_cut_off(ended: AttemptEnded, phase: str) -> bool:
    return ended.cause != Cause.SUCCESS and ended.phase in (None, phase)


def learned_peaks(histories: Iterable[History], hints: ScriptHints) -> list[Measured]:
    """From the runs that had this script, config and model throughout."""
    return [
        Measured(phase, peak_bytes, _is_cut_off(ended, phase), ended.adjustments)
        for history in histories
        if history.launches and all(_is_same_job(each, hints) for each in history.launches)
        for ended in history.endings
        for phase, peak_bytes in ended.peak_bytes_by_phase.items()
    ]
