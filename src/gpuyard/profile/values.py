"""Readers for single values. Each accepts a file's text or a Python value, and rejects anything ambiguous."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pydantic import GetCoreSchemaHandler, GetJsonSchemaHandler
from pydantic_core import core_schema

from gpuyard.profile.findings import shown
from gpuyard.util.wording import listing, nearest


class BadValueError(ValueError):
    """A value is invalid. `problem` says why, and `fix` says what to write instead."""

    def __init__(self, problem: str, fix: str) -> None:
        super().__init__(f"{problem}. {fix}")
        self.problem, self.fix = problem, fix


@dataclass(frozen=True, eq=False)
class Reader:
    """An annotation that reads a field's value and describes it to editors."""

    read: Callable[[Any], Any]
    json_schema: dict[str, Any]

    def __get_pydantic_core_schema__(self, source: Any, handler: GetCoreSchemaHandler) -> core_schema.CoreSchema:
        return core_schema.no_info_plain_validator_function(self.read)

    def __get_pydantic_json_schema__(self, schema: Any, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        return dict(self.json_schema)


def mismatch(value: object, expected: str, fix: str) -> BadValueError:
    """Returns the error for a value of the wrong form. A recognised typing mistake gets a more specific fix."""
    if value is None:
        return BadValueError(f"has no value, and needs {expected}", fix)
    if isinstance(value, str):
        if re.search("[\u2018\u2019\u201c\u201d]", value):
            fix = 'It has curly quotes; retype them as straight ones (").'
        elif not value.isprintable():
            fix = "It has an invisible character; retype it."
        elif value != value.strip():
            fix = "Remove the space before or after it."
        elif re.search(r"\$\{|\{\{|^\$[A-Z]", value):
            fix = "gpuyard expands no variables; write the value itself."
    return BadValueError(f"{shown(value)} is not {expected}", fix)


def text(pattern: str, expected: str, fix: str, *, may_look_numeric: bool = False) -> Reader:
    """Returns a reader for text that matches a pattern. With `may_look_numeric`, the schema accepts a number too."""

    def read(value: Any) -> str:
        if isinstance(value, str) and value.isprintable() and re.fullmatch(pattern, value):
            return value
        raise mismatch(value, expected, fix)

    kind = ["string", "number"] if may_look_numeric else "string"
    return Reader(read, {"type": kind, "pattern": f"^(?:{pattern})$"})


def choice(*choices: str) -> Reader:
    """Returns a reader for one of a fixed set of words."""

    def read(value: Any) -> str:
        if isinstance(value, str) and value in choices:
            return value
        guess = nearest(value, choices) if isinstance(value, str) else None
        raise mismatch(value, listing(choices), f"Did you mean {guess}?" if guess else "Use one of those.")

    return Reader(read, {"enum": list(choices)})


def whole_number(least: int, most: int) -> Reader:
    """Returns a reader for an integer from `least` to `most`, inclusive."""
    expected = f"a whole number from {least} to {most}"

    def read(value: Any) -> int:
        number = value
        if isinstance(value, str) and re.fullmatch(
            r"\+?(0|[1-9][0-9]{0,14}|[1-9][0-9]{0,2}(_[0-9]{3}){1,4})(\.0)?", value
        ):
            number = int(value.removesuffix(".0"))
        if type(number) is not int:
            raise mismatch(value, expected, "Write digits only: no unit, separator or leading zero.")
        if not least <= number <= most:
            raise mismatch(value, expected, f"Use {least} or more." if number < least else f"Use {most} or less.")
        return number

    return Reader(read, {"type": "integer", "minimum": least, "maximum": most})


def dollars(most: int) -> Reader:
    """Returns a reader for an amount above 0 and up to `most`."""

    def read(value: Any) -> float:
        number = value
        if isinstance(value, str) and re.fullmatch(r"(0|[1-9][0-9]{0,14}(_[0-9]{3}){0,4})(\.[0-9]{1,20})?", value):
            number = float(value)
        if type(number) not in (int, float) or not math.isfinite(number) or not 0 < number <= most:
            expected = f"an amount of dollars above 0 and up to {most}"
            raise mismatch(value, expected, "Write it like 1250.50, with no sign and no separator.")
        return float(number)

    return Reader(read, {"type": "number", "exclusiveMinimum": 0, "maximum": most})


def _read_switch(value: Any) -> bool:
    words = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
    if isinstance(value, bool | str) and str(value).lower() in words:
        return words[str(value).lower()]
    raise mismatch(value, "true or false", "Write true or false.")


SWITCH = Reader(_read_switch, {"type": "boolean"})
