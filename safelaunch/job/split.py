"""Splitting a command line into our flags, the launcher's flags, the script and its arguments."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from safelaunch.errors import UsageError, did_you_mean
from safelaunch.job.command import Command
from safelaunch.job.flag_table import Flag, FlagTable
from safelaunch.protocol.debug import log_swallowed
from safelaunch.settings import FIELDS, LAUNCHERS, flag_of

TableOf = Callable[[str], FlagTable]


class HelpWanted(Exception):
    pass


class _UnknownFlagError(UsageError):
    pass


@dataclass
class _Split:
    launcher: str | None
    ours: dict[str, str] = field(default_factory=dict)
    launcher_args: list[str] = field(default_factory=list)
    options: dict[str, str | bool] = field(default_factory=dict)
    rest: list[str] = field(default_factory=list)


def _value_of(spelling: str, attached: str | None, words: list[str]) -> str:
    if attached is not None:
        return attached
    if not words:
        raise UsageError(f"{spelling} needs a value")
    return words.pop(0)


def _look_up(word: str, table: FlagTable, launcher: str) -> list[tuple[Flag, str | None]]:
    """The flags in one word, each with its attached value: `-qm` holds two."""
    spelling, equals, attached = word.partition("=")
    matches = {table.flags[spelling]} if spelling in table.flags else set()
    if not matches and table.abbreviates and spelling.startswith("--"):
        matches = {flag for known, flag in table.flags.items() if known.startswith(spelling)}
    if len(matches) == 1:
        return [(matches.pop(), attached if equals else None)]
    if short := table.flags.get(word[:2]):
        if short.takes_value:
            return [(short, word[2:])]
        return [(short, None), *_look_up("-" + word[2:], table, launcher)]
    hint = did_you_mean(spelling, [*map(flag_of, FIELDS), *table.flags])
    whose = "safelaunch" if launcher == "none" else f"safelaunch or {launcher}"
    raise _UnknownFlagError(f"{spelling} is not a flag of {whose}{hint}")


def _split(
    argv: Sequence[str],
    launcher: str | None,
    default_launcher: Callable[[Mapping[str, str]], str],
    table_of: TableOf,
    switches: Sequence[str],
) -> _Split:
    split = _Split(launcher)
    words = list(argv)
    while words and words[0].startswith("-") and words[0] not in ("-", "--"):
        word = words.pop(0)
        if word in ("-h", "--help"):
            raise HelpWanted
        spelling, equals, text = word.partition("=")
        attached = text if equals else None
        name = spelling.removeprefix("--").replace("-", "_")
        # DeepSpeed has a --launcher of its own, whose values are not ours.
        is_deepspeeds = (
            name == "launcher"
            and split.launcher == "deepspeed"
            and (text or "".join(words[:1])).lower() not in LAUNCHERS
        )
        if name in switches or (name in FIELDS and not FIELDS[name]["value_name"]):
            split.ours[name] = "true" if attached is None else attached
        elif name in FIELDS and not is_deepspeeds:
            split.ours[name] = _value_of(spelling, attached, words)
            if name == "launcher" and not split.options:
                split.launcher = split.ours[name].lower()
        else:
            if split.launcher not in LAUNCHERS:
                split.launcher = default_launcher(split.ours)
            table = FlagTable({}) if split.launcher == "none" else table_of(split.launcher)
            typed = [word]
            for flag, value in _look_up(word, table, split.launcher):
                if flag.takes_value and value is None:
                    typed.append(value := _value_of(spelling, None, words))
                split.options[flag.dest] = True if value is None else value
            if flag.dest != "max_restarts":  # restarts are ours to make
                split.launcher_args += typed
    if words[:1] == ["--"]:
        split.launcher_args.append(words.pop(0))
    split.rest = words
    return split


def split_command(
    argv: Sequence[str],
    launcher_given: Callable[[Mapping[str, str]], str],
    table_of: TableOf,
    switches: Sequence[str] = (),
) -> tuple[dict[str, str], Command]:
    """Our flags by name, and the rest. `launcher_given` names the launcher, given our flags.

    Where the script begins depends on the launcher's flags, and `--launcher` may come after some.
    """
    try:
        split = _split(argv, None, launcher_given, table_of, switches)
    except _UnknownFlagError:
        log_swallowed()
        pieces = [piece for word in argv for piece in word.split("=")]
        named = [after for word, after in pairwise(pieces) if word == "--launcher"]
        if not named or named[0] not in LAUNCHERS:
            raise
        split = _split(argv, named[0], launcher_given, table_of, switches)
    launcher = launcher_given(split.ours)
    if split.options and launcher != split.launcher:
        split = _split(argv, launcher, launcher_given, table_of, switches)
    if not split.rest:
        raise UsageError("no script was given; `safelaunch --help` shows the usage")
    script, *script_args = split.rest
    return split.ours, Command(
        launcher, tuple(split.launcher_args), split.options, script, tuple(script_args)
    )
