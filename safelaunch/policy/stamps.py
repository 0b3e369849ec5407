"""Timestamps in names, which differ between two attempts at the same thing."""

import re

_DATE = r"\d{2,4}[-_.]\d\d[-_.]\d\d|\d{8,}|\d{4,6}[-_]\d{4,6}|[A-Z][a-z]{2}\d\d(?=_\d\d)"
_STAMP = re.compile(rf"(?:{_DATE})(?:[-_.:T/ ]\d{{2,9}})*")


def without_stamps(text: str) -> str:
    return _STAMP.sub("@", text)
