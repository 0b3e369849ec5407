"""The stop decision: from one snapshot of an attempt, whether to go on, save, stop or kill."""

from dataclasses import dataclass, replace
from enum import Enum, auto
from signal import SIGHUP, SIGINT, SIGKILL, SIGQUIT, SIGTERM

from msgspec import Struct

from safelaunch.causes import Cause, Sign
from safelaunch.failures.policy.diagnosis import Diagnosis
from safelaunch.protocol.emergency import ENDING_SIGNALS, SAVE_SIGNALS
from safelaunch.wording import signal_name

STOP_SIGNALS = (SIGINT, SIGTERM, SIGHUP, SIGQUIT)
_INTERRUPT_LAPSES_AFTER_S = 60  # launchers give their ranks 30 s
_SEALING_S = 10  # from a save's last byte until the script's own callbacks have added theirs
_SAVES_END_WITHIN_S = 5  # of each other, on different nodes


class Action(Enum):
    GO_ON = auto()
    SAVE = auto()  # all ranks save at one step, and wait there
    STOP = auto()  # the job gets a signal, and time to end by itself
    KILL = auto()
    ENDED = auto()  # the job has ended, or failed, by itself


class Route(Enum):
    """Where a signal goes."""

    HANDLERS = auto()  # each script or driver that has a handler for it
    LAUNCHER = auto()
    AS_DEFERRED = auto()  # whichever process it was sent to
    WHOLE_JOB = auto()  # as it would have gone without us
    ALREADY_THERE = auto()  # the terminal has sent it to the launcher too
    RANK_HANDLERS = auto()  # the launchers go on deferring it
    SAVED_RANKS = auto()  # they have no handler, and are killed in its place


@dataclass(frozen=True)
class Signalled:
    number: int
    from_terminal: bool = False
    is_for_the_job: bool = False  # it was sent to a process that defers it, and not to us
    has_handler: bool = False  # in a script or a driver
    ranks_have_handler: bool = False
    is_oom_killers: bool = False  # one is running, and the host is short of RAM
    is_for_one_command: bool = False  # of several: `timeout`, or a sweep ending one trial


class Finding(Struct, frozen=True):
    """A reason to end the attempt, from the watchdog, the hang watch, Slurm or another node."""

    reason: Diagnosis
    has_time_to_save: bool
    line: str | None = None


@dataclass(frozen=True)
class Stop:
    """What has been decided so far."""

    reason: Diagnosis | None = None  # for which the ranks were asked to save
    signal: int | None = None
    has_reached_script: bool = False
    deadline_s: float = 0.0  # of the signal
    saving_s: float = 0.0  # when a save was last seen under way, past that deadline
    is_requested: bool = False  # the signal is ours, for `safelaunch stop`


@dataclass(frozen=True)
class Snapshot:
    now_s: float
    stop: Stop
    grace_period_s: float
    event: Signalled | Finding | None = None
    # The ranks.
    are_deferring: bool = False  # the save signals
    have_handler: bool = False  # for the stop's signal
    can_save_on_demand: bool = False
    next_own_save_s: float = 0.0  # how far away that is, in a loop that cannot
    is_finishing: bool = False
    is_writing: bool = False  # a save is under way; looked at only past the deadline
    has_saved: bool = False
    save_has_failed: bool = False
    # The job.
    launcher_status: int | None = None
    has_failed_rank: bool = False
    has_killed_rank: bool = False  # so that the launcher can add nothing
    failed_elsewhere_for_s: float | None = None
    is_over: bool = False  # only what it left running is there


class Decision(Struct, frozen=True):
    action: Action
    stop: Stop
    reason: Diagnosis | None = None  # why it ends, where the evidence would not show that
    status: int = -SIGKILL  # stands for the launcher's
    signal: int = 0
    route: Route | None = None
    line: str | None = None


def _begin(now: Snapshot, number: int) -> Stop:
    if now.stop.signal:
        return now.stop
    wait_s = _INTERRUPT_LAPSES_AFTER_S if number == SIGINT else now.grace_period_s
    return replace(now.stop, signal=number, deadline_s=now.now_s + wait_s)


def _deliver(stop: Stop, number: int, route: Route, line: str | None = None) -> Decision:
    stop = replace(stop, has_reached_script=True)
    return Decision(Action.STOP, stop, signal=number, route=route, line=line)


def _save(stop: Stop, reason: Diagnosis, line: str | None = None) -> Decision:
    return Decision(Action.SAVE, replace(stop, reason=reason), reason, line=line)


def _save_and_stop(now: Snapshot, number: int, ranks_have_handler: bool) -> Decision | None:
    if now.stop.signal:
        return None
    stop, name, grace = _begin(now, number), signal_name(number), f"{now.grace_period_s:g} s"
    if not now.can_save_on_demand and ranks_have_handler:
        return _deliver(stop, number, Route.RANK_HANDLERS)  # we cannot make it save, and it may
    if now.next_own_save_s > now.grace_period_s:
        line = f"{name}: the script's next save is more than {grace} away (--grace-period)"
        return _deliver(stop, number, Route.WHOLE_JOB, line)
    when = "at the next step" if now.can_save_on_demand else "at the script's next save"
    action = "letting the script finish" if now.is_finishing else f"saving and stopping {when}"
    line = f"{name}: {action}, within {grace}; Ctrl-C stops at once"
    return _save(stop, Diagnosis(Cause.TERMINATED, signal=number), line)


def _on_own_signal(now: Snapshot, event: Signalled) -> Decision | None:
    number = event.number
    if number not in ENDING_SIGNALS and number in SAVE_SIGNALS and event.has_handler:
        return Decision(Action.GO_ON, now.stop, signal=number, route=Route.HANDLERS)
    if number in SAVE_SIGNALS and now.are_deferring:
        return _save_and_stop(now, number, event.ranks_have_handler)
    if number not in STOP_SIGNALS:
        return Decision(Action.GO_ON, now.stop, signal=number, route=Route.LAUNCHER)
    # Slurm and `timeout` may send SIGTERM twice; only a person repeats Ctrl-C.
    if now.stop.signal and number == SIGINT:
        return Decision(Action.KILL, replace(now.stop, has_reached_script=True))
    route = Route.ALREADY_THERE if event.from_terminal else Route.WHOLE_JOB
    return _deliver(_begin(now, number), number, route)


def _on_jobs_signal(now: Snapshot, event: Signalled) -> Decision | None:
    if now.stop.signal or (event.number not in ENDING_SIGNALS and event.has_handler):
        return None
    if event.number == SIGTERM and event.is_oom_killers:
        return _save(now.stop, Diagnosis(Cause.RESCUED, is_guess=True, sign=Sign.USER_SPACE_KILLER))
    if event.is_for_one_command:
        return Decision(Action.GO_ON, now.stop, signal=event.number, route=Route.AS_DEFERRED)
    return _save_and_stop(now, event.number, event.ranks_have_handler)


def _on_finding(now: Snapshot, finding: Finding) -> Decision | None:
    if finding.reason.cause == Cause.STOPPED and not finding.has_time_to_save:
        # We saw nothing to save, but the script may have, and a handler for that.
        stop = replace(_begin(now, SIGTERM), is_requested=True)
        return None if now.stop.signal else _deliver(stop, SIGTERM, Route.WHOLE_JOB, finding.line)
    if not finding.has_time_to_save:
        return Decision(Action.KILL, now.stop, finding.reason)
    return None if now.stop.reason else _save(now.stop, finding.reason, finding.line)


def _after_signal(now: Snapshot) -> Decision | None:
    """The job gets the signal once the ranks have saved, or cannot. Its deadline ends the job."""
    stop, is_late = now.stop, now.now_s > now.stop.deadline_s
    if stop.signal is None:
        is_called_off = now.save_has_failed and stop.reason == Diagnosis(Cause.STOPPED)
        return Decision(Action.GO_ON, Stop()) if is_called_off else None
    if stop.signal == SIGINT:  # by then the script, or its debugger, has dealt with it
        return Decision(Action.GO_ON, Stop(stop.reason)) if is_late else None
    if not stop.has_reached_script and (now.save_has_failed or not now.are_deferring):
        if not now.is_finishing:
            return _deliver(stop, stop.signal, Route.WHOLE_JOB)
    elif not stop.has_reached_script and now.has_saved:
        route = Route.RANK_HANDLERS if now.have_handler else Route.SAVED_RANKS
        return _deliver(stop, stop.signal, route)
    passed = f"the {now.grace_period_s:g} s of --grace-period have passed"
    if is_late and now.is_writing:
        line = f"{passed}: letting the save under way finish"
        return Decision(Action.GO_ON, replace(stop, saving_s=now.now_s), line=line)
    if is_late and now.now_s > stop.saving_s + _SEALING_S:
        return Decision(Action.KILL, stop, line=passed)
    return None


def _on_end(now: Snapshot) -> Decision | None:
    stop, status, elsewhere_s = now.stop, now.launcher_status, now.failed_elsewhere_for_s
    if now.is_over:
        return None
    if now.has_saved and stop.signal is None:
        return Decision(Action.KILL, stop, stop.reason)
    if status is not None:
        # Slurm may reach a shell around the ranks a moment before it reaches us.
        if -status in SAVE_SIGNALS and stop.signal is None and now.are_deferring:
            return _save_and_stop(now, -status, now.have_handler)
        is_saving = stop.signal in SAVE_SIGNALS and not stop.has_reached_script
        return (
            None if is_saving and now.are_deferring else Decision(Action.ENDED, stop, None, status)
        )
    # After a save, a script's own handler may be tidying up.
    is_due = elsewhere_s is not None and (stop.reason is None or elsewhere_s > _SAVES_END_WITHIN_S)
    if is_due and not now.has_saved:
        bystander = None if now.has_failed_rank else Diagnosis(Cause.NODE_LOST)
        return Decision(Action.ENDED, stop, bystander, status=1)
    # Waiting for the launcher would cost seconds, and bury the cause under its traceback.
    return Decision(Action.ENDED, stop, status=1) if now.has_killed_rank else None


def decide(now: Snapshot) -> Decision:
    """An event is decided on by itself. The attempt ends only once every event has been."""
    if isinstance(now.event, Finding):
        decision = _on_finding(now, now.event)
    elif now.event:
        decision = (_on_jobs_signal if now.event.is_for_the_job else _on_own_signal)(now, now.event)
    else:
        decision = _after_signal(now)
        if decision is None or decision.action is Action.GO_ON:
            decision = _on_end(replace(now, stop=decision.stop) if decision else now) or decision
    return decision or Decision(Action.GO_ON, now.stop)
