"""Numbers as people write them: 70B, 7e9, 1.5T, 2,000."""

from __future__ import annotations

import re

_SCALES = {"": 1, "k": 1e3, "m": 1e6, "b": 1e9, "g": 1e9, "t": 1e12}
_WORDS = {"thousand": "k", "million": "m", "billion": "b", "bn": "b", "trillion": "t"}
# A comma only between groups of three, since 1,5 could mean one and a half.
_NUMBER = re.compile(
    r"((?:[1-9]\d{0,2}(?:[,_]\d{3})+|\d{1,30})(?:\.\d{1,9})?|\.\d{1,9})(e[+-]?\d{1,2})? ?([a-z]*)", re.ASCII
)


def parse_quantity(text: str) -> float | None:
    """None for anything else, a negative number included."""
    found = _NUMBER.fullmatch(text.strip().lower())
    if found is None or (scale := _SCALES.get(_WORDS.get(found[3], found[3]))) is None:
        return None
    return float(re.sub("[,_]", "", found[1]) + (found[2] or "")) * scale


def quantity_text(number: float) -> str:
    for suffix, scale in (("T", 1e12), ("B", 1e9), ("M", 1e6), ("K", 1e3)):
        if number >= scale:
            return f"{number / scale:,.6g}{suffix}"
    return f"{number:g}"
