"""Sizes and counts as people type and read them. Byte units are binary, as in Slurm."""

import math
import re

KIB = 1024
MIB = 1024 * KIB
GIB = 1024 * MIB
TIB = 1024 * GIB

_NUMBER = r"(\d{1,20}(?:\.\d*)?|\.\d+)"
_SIZE = re.compile(_NUMBER + r"\s*(?:([kmgt])(?:i?b|i)?|b)", re.IGNORECASE)
_PERCENT = re.compile(_NUMBER + r"\s*%")
_COUNT = re.compile(_NUMBER + r"(e\d{1,2})?\s*([kmbt]?)", re.IGNORECASE)
_BYTES_PER_UNIT = {"": 1, "k": KIB, "m": MIB, "g": GIB, "t": TIB}
_COUNT_PER_UNIT = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "t": 10**12}


def parse_size(text: str, whole_bytes: int | None = None) -> int:
    """Bytes in `64G`, `64GiB` or `65536M`; in `90%` too, when the whole is given.

    A bare number is refused: Slurm would read it as MiB, and the kernel as bytes.
    """
    text = text.strip()
    if whole_bytes is not None and (percent := _PERCENT.fullmatch(text)):
        if not 0 < float(percent[1]) <= 100:
            raise ValueError(f"{text!r} is not between 0 and 100%")
        return int(whole_bytes * float(percent[1]) / 100)
    size = _SIZE.fullmatch(text)
    size_bytes = int(float(size[1]) * _BYTES_PER_UNIT[(size[2] or "").lower()]) if size else 0
    if size_bytes <= 0:
        examples = "64G or 65536M" if whole_bytes is None else "64G, 65536M or 90%"
        raise ValueError(f"{text!r} is not a size: write it like {examples}")
    return size_bytes


def parse_count(text: str) -> int:
    """The number in `7B`, `350M` or `7e9`. These units are decimal."""
    match = _COUNT.fullmatch(text.strip())
    count = 0
    if match:
        count = round(float(match[1] + (match[2] or "")) * _COUNT_PER_UNIT[match[3].lower()])
    if count <= 0:
        raise ValueError(f"{text!r} is not a parameter count: write it like 7B or 350M")
    return count


def format_size(size_bytes: float) -> str:
    if abs(size_bytes) < GIB:
        return f"{size_bytes / MIB:.0f} MiB"
    gib = size_bytes / GIB
    decimals = 2 if abs(gib) < 10 else 1 if abs(gib) < 100 else 0
    return f"{round(gib, decimals):,g} GiB"


def size_word(size_bytes: int) -> str:
    """As our flags, Slurm and fallocate read it."""
    return f"{size_bytes // GIB}G" if size_bytes % GIB == 0 else f"{math.ceil(size_bytes / MIB)}M"
