"""How each benchmark ends: a line for each target, and status 1 if one is missed."""

from collections.abc import Sequence

MISSED = "MISSED"
Verdict = tuple[bool, str]


def conclude(verdicts: Sequence[Verdict]) -> int:
    for is_met, text in verdicts:
        print(f"{'met' if is_met else MISSED:<6} {text}", flush=True)
    return 0 if all(is_met for is_met, _ in verdicts) else 1
