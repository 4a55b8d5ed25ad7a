"""Parses and formats numbers such as 70B, 7e9, 1.5T and 2,000."""

from __future__ import annotations

import re

_SCALES = {"": 1, "k": 1e3, "m": 1e6, "b": 1e9, "g": 1e9, "t": 1e12}
_WORDS = {"thousand": "k", "million": "m", "billion": "b", "bn": "b", "trillion": "t"}
# A comma is allowed only between groups of three digits, since 1,5 could mean one and a half.
_NUMBER = re.compile(
    r"((?:[1-9]\d{0,2}(?:[,_]\d{3})+|\d{1,30})(?:\.\d{1,9})?|\.\d{1,9})(e[+-]?\d{1,2})? ?([a-z]*)", re.ASCII
)


def parse_quantity(text: str) -> float | None:
    """Returns the number that the text means, or None if it is not a number or is negative."""
    found = _NUMBER.fullmatch(text.strip().lower())
    if found is None or (scale := _SCALES.get(_WORDS.get(found[3], found[3]))) is None:
        return None
    return float(re.sub("[,_]", "", found[1]) + (found[2] or "")) * scale


def size_text(size: float) -> str:
    """Formats a number of bytes, as in `512 B` or `1.5 GiB`."""
    for power, unit in ((4, "TiB"), (3, "GiB"), (2, "MiB"), (1, "KiB")):
        if size >= 1024**power:
            return f"{size / 1024**power:.1f} {unit}"
    return f"{size:.0f} B"


def quantity_text(number: float) -> str:
    for suffix, scale in (("T", 1e12), ("B", 1e9), ("M", 1e6), ("K", 1e3)):
        if number >= scale:
            return f"{number / scale:,.6g}{suffix}"
    return f"{number:g}"
