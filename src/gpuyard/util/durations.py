"""Lengths of time, as people write and read them."""

from __future__ import annotations

import re

MINUTE = 60
HOUR = 60 * MINUTE
DAY = 24 * HOUR
# The upper limit of every length of time that has no lower one of its own.
TEN_YEARS = 3650 * DAY

_UNITS = {
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), MINUTE),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), HOUR),
    **dict.fromkeys(("d", "day", "days"), DAY),
    **dict.fromkeys(("w", "week", "weeks"), 7 * DAY),
}
# No capital M, which may be meant as months.
_PART = re.compile(r"([0-9]{1,9}(?:\.[0-9]{1,2})?) ?([a-z]+|[SHDW]) ?")


def parse_duration(text: str) -> int | None:
    """Seconds in `30m`, `1h30m`, `1.5h` or `3 days`. None for anything else, a bare number included."""
    parts = _PART.findall(text)
    if not parts or _PART.sub("", text) or any(unit.lower() not in _UNITS for _, unit in parts):
        return None
    return round(sum(float(number) * _UNITS[unit.lower()] for number, unit in parts))


def duration_text(seconds: float) -> str:
    """The two largest units, like `1h 30m`."""
    left = max(round(seconds), 0)
    parts: list[tuple[int, str]] = []
    for unit, size in (("d", DAY), ("h", HOUR), ("m", MINUTE)):
        number, left = divmod(left, size)
        if number or parts:
            parts.append((number, unit))
    return " ".join(f"{number}{unit}" for number, unit in parts[:2] if number) or f"{left}s"
