"""Parses and formats durations."""

from __future__ import annotations

import re

MINUTE = 60
HOUR = 60 * MINUTE
DAY = 24 * HOUR
# The maximum of every duration that has no smaller maximum of its own.
TEN_YEARS = 3650 * DAY

_UNITS = {
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), MINUTE),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), HOUR),
    **dict.fromkeys(("d", "day", "days"), DAY),
    **dict.fromkeys(("w", "week", "weeks"), 7 * DAY),
}
# A capital M is refused, because it may be meant as months.
_PART = re.compile(r"([0-9]{1,9}(?:\.[0-9]{1,2})?) ?([a-z]+|[SHDW]) ?")


def parse_duration(text: str) -> int | None:
    """Returns the seconds in `30m`, `1h30m`, `1.5h` or `3 days`, and None for anything else, even a bare number."""
    parts = _PART.findall(text)
    if not parts or _PART.sub("", text) or any(unit.lower() not in _UNITS for _, unit in parts):
        return None
    return round(sum(float(number) * _UNITS[unit.lower()] for number, unit in parts))


def duration_text(seconds: float) -> str:
    """Formats a duration in its two largest units, like `1h 30m`."""
    left = max(round(seconds), 0)
    parts: list[tuple[int, str]] = []
    for unit, size in (("d", DAY), ("h", HOUR), ("m", MINUTE)):
        number, left = divmod(left, size)
        if number or parts:
            parts.append((number, unit))
    return " ".join(f"{number}{unit}" for number, unit in parts[:2] if number) or f"{left}s"
