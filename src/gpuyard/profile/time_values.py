"""Readers for lengths of time, times of day, weekdays and time zones. Each keeps the text as it was typed."""

from __future__ import annotations

import functools
import re
from importlib.resources import files
from typing import Any

from gpuyard.profile.findings import shown
from gpuyard.profile.values import BadValueError, Reader, mismatch, text
from gpuyard.util.durations import TEN_YEARS, duration_text, parse_duration
from gpuyard.util.wording import nearest

NEVER = "never"
_DAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")


def duration(shortest: int, longest: int = TEN_YEARS, *, or_never: bool = False) -> Reader:
    """Returns a reader for a length of time such as `30m`, between two bounds that are given in seconds."""

    def read(value: Any) -> str:
        if or_never and value == NEVER:
            return NEVER
        seconds = parse_duration(value) if isinstance(value, str) else None
        if seconds is None:
            fix = f"Write it with a unit, like 30m, 12h or 3d{', or write never' if or_never else ''}."
            raise mismatch(value, "a length of time", fix)
        if not shortest <= seconds <= longest:
            bound = f"{duration_text(shortest)} or more" if seconds < shortest else f"{duration_text(longest)} or less"
            raise BadValueError(f"{shown(value)} is out of range", f"Use {bound}{', or never' if or_never else ''}.")
        return str(value)

    return Reader(read, {"type": "string", "examples": ["30m", "12h", "3d", *([NEVER] if or_never else [])]})


def or_never(reader: Reader) -> Reader:
    """Returns a reader that accepts `never` as well as what `reader` accepts."""
    return Reader(
        lambda value: value if value == NEVER else reader.read(value), {"anyOf": [reader.json_schema, {"const": NEVER}]}
    )


def weekdays(days: str) -> list[int] | None:
    """Returns the days in text like `mon-fri`, `sat,sun` or `fri-mon`, with Monday as 0, or None if it is invalid."""
    found: set[int] = set()
    for span in re.split(r"\s*,\s*", days.lower()):
        ends = [
            [n for n, day in enumerate(_DAYS) if len(end) >= 3 and day.startswith(end)]
            for end in re.split(r"\s*[-\u2013]\s*", span)
        ]
        if len(ends) > 2 or not all(ends):
            return None
        first, last = ends[0][0], ends[-1][0]
        found.update((first + step) % 7 for step in range((last - first) % 7 + 1))
    return sorted(found)


def _read_days(value: Any) -> str:
    days = ",".join(value) if isinstance(value, list) and all(isinstance(day, str) for day in value) else value
    if not isinstance(days, str) or weekdays(days) is None:
        raise mismatch(days, "a set of weekdays", "Write it like mon-fri, or like mon,wed,sat-sun.")
    return days


def minute_of_day(time_of_day: str) -> int:
    hours, minutes = time_of_day.split(":")
    return int(hours) * 60 + int(minutes)


@functools.cache
def _time_zones() -> list[str]:
    return files("tzdata").joinpath("zones").read_text(encoding="utf-8").split()


def _read_time_zone(value: Any) -> str:
    if isinstance(value, str) and value in _time_zones():
        return value
    city = str(value).rpartition("/")[2]
    by_city = {zone.rpartition("/")[2]: zone for zone in _time_zones() if "/" in zone and not zone.startswith("Etc/")}
    guess = by_city.get(nearest(city, by_city) or "") if len(city) > 4 else None
    raise mismatch(value, "a time zone", f"Did you mean {guess}?" if guess else "Write it like Europe/Berlin, or UTC.")


DAYS = Reader(_read_days, {"type": ["string", "array"], "examples": ["mon-fri"]})
TIME_OF_DAY = text(
    "([01]?[0-9]|2[0-3]):[0-5][0-9]|24:00", "a time of day", 'Write it on the 24-hour clock, like "19:00".'
)
TIME_ZONE = Reader(_read_time_zone, {"type": "string", "examples": ["Europe/Berlin"]})
