"""Whether a `train()` call is still the job that the journal recorded."""

from collections.abc import Mapping
from dataclasses import dataclass

from safelaunch.policy.continuation import changed_variables
from safelaunch.policy.history import History
from safelaunch.policy.records import CallBegan, Launched, Saved
from safelaunch.policy.script import ScriptHints
from safelaunch.protocol.training import digest


@dataclass(frozen=True)
class Comparison:
    differences: list[str]
    is_asked_for: bool  # with --resume, or by a remedy of the user's
    is_news: bool  # to the journal


def differences(recorded: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    """A fact that only one side has is no difference: a library adds some, a probe may fail."""
    return [
        f"{name} is not the same"
        if "#" in (value[:1], now[name][:1])
        else f"{name} was {value} and is now {now[name]}"
        for name, value in recorded.items()
        if now.get(name, value) not in (value, digest(value))  # a journal may hold it in the clear
    ]


def _launch_at(history: History, time_s: float) -> Launched:
    launches = history.launches
    return next((each for each in reversed(launches) if each.time_s <= time_s), launches[-1])


def _variables_changed_since(history: History, hints: ScriptHints, time_s: float) -> list[str]:
    """Of those that the script names."""
    before, now = _launch_at(history, time_s).variables, history.launches[-1].variables
    return sorted(changed_variables(before, now) & hints.variables)


def edits_since(history: History, hints: ScriptHints, save: Saved) -> list[str]:
    """Changes since the save whose effect on the training we cannot see."""
    is_edited = _launch_at(history, save.time_s).script_digest != hints.digest
    changed = _variables_changed_since(history, hints, save.time_s)
    return ["the script has been edited"] * is_edited + [f"${x} has changed" for x in changed]


def compare_with_record(
    history: History, hints: ScriptHints, now: CallBegan, resume: bool
) -> Comparison:
    recorded = history.calls.get(now.call, {}).get(now.rank)
    if recorded is None:
        return Comparison([], is_asked_for=False, is_news=True)
    found = differences(recorded.description, now.description)
    if recorded.time_s >= history.launches[-1].time_s:
        is_news = (recorded.description, recorded.traits) != (now.description, now.traits)
        return Comparison(found, recorded.time_s < history.own_remedy_s, is_news)
    if recorded.output_folder != now.output_folder:
        # A new folder alone may be a timestamp. With a new variable, it is another experiment.
        changed = _variables_changed_since(history, hints, recorded.time_s)
        found += [f"${name} has changed, and so has the output folder" for name in changed]
    return Comparison(found, is_asked_for=resume, is_news=True)
