"""Reading the settings that choose among our remedies, and that add the user's own."""

import json
from collections.abc import Collection
from typing import Any

from safelaunch.errors import did_you_mean
from safelaunch.policy.remedies.own import REMEDIED_CAUSES, OwnRemedy
from safelaunch.policy.remedies.row import ALL_PHASES
from safelaunch.policy.remedies.table import REMEDIES

_KEYS = ("name", "args", "env", "causes", "phases")


def _among(words: list[str], known: Collection[str], what: str) -> frozenset[str]:
    for word in words:
        if word not in known:
            hint = did_you_mean(word, known) or f"; they are {', '.join(sorted(known))}"
            raise ValueError(f"{word!r} is no {what}{hint}")
    return frozenset(words)


def _word(value: Any) -> str:
    if value is None or isinstance(value, dict | list) or "\0" in str(value):
        raise ValueError(f"{value!r} is not a word")
    return str(value).lower() if isinstance(value, bool) else str(value)


def _names(value: Any) -> list[str]:
    words = map(_word, value) if isinstance(value, list) else _word(value).replace(",", " ").split()
    return [word.strip().lower().replace("-", "_") for word in words]


def parse_remedy_names(text: str) -> frozenset[str]:
    names = _names(json.loads(text) if text.startswith("[") else text)
    known = {row.name for row in REMEDIES}
    return frozenset(known) if names == ["all"] else _among(names, known, "remedy")


def _own_remedy(number: int, entry: Any) -> OwnRemedy:
    import shlex

    if not isinstance(entry, dict):
        raise ValueError(f"entry {number} must have `args` or `env`")
    _among(list(entry), _KEYS, "key of a remedy")
    args, env = entry.get("args") or [], entry.get("env") or {}
    if not isinstance(env, dict) or any("=" in name or not name for name in env):
        raise ValueError(f"entry {number}: `env` must hold `NAME: value` lines")
    if not (args or env):
        raise ValueError(f"entry {number} must have `args` or `env`")
    default = OwnRemedy("")
    return OwnRemedy(
        name=_word(entry.get("name") or number),
        args=tuple(map(_word, args) if isinstance(args, list) else shlex.split(_word(args))),
        env=tuple((_word(name), _word(value)) for name, value in env.items()),
        causes=_among(_names(entry.get("causes") or []), REMEDIED_CAUSES, "cause with remedies")
        or default.causes,
        phases=_among(_names(entry.get("phases") or []), ALL_PHASES, "phase") or default.phases,
    )


def parse_own_remedies(text: str) -> tuple[OwnRemedy, ...]:
    try:
        entries = json.loads(text)
    except ValueError:
        entries = None
    if not isinstance(entries, list):
        raise ValueError("expected a list of remedies, each with `args` or `env`")
    remedies = tuple(_own_remedy(number, entry) for number, entry in enumerate(entries, 1))
    if len({each.name for each in remedies}) < len(remedies):
        raise ValueError("two remedies have the same name")
    return remedies
