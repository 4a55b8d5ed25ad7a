"""Converts dataclasses to JSON and back, with type checks, for code that cannot import pydantic."""

from __future__ import annotations

import dataclasses
import functools
import json
import math
import types
import typing
from typing import Any, Literal, TypeVar

T = TypeVar("T")

# A dataclass with this field keeps there the keys that a later release added, and is written back with them.
_UNKNOWN_FIELDS = "unknown_fields"
# Metadata for a field that is only ever shown. A value that cannot be read gives the default, and not an error.
DISPLAY_ONLY = {"display_only": True}


def encode(value: Any) -> str:
    return json.dumps(dataclasses.asdict(value, dict_factory=_with_unknown), sort_keys=True, separators=(",", ":"))


def _with_unknown(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    known = dict(pairs)
    return {**known.pop(_UNKNOWN_FIELDS, {}), **known}


def decode(kind: type[T], text: str) -> T:
    """Decodes JSON as `kind`, and raises ValueError if it does not fit. Unknown keys are allowed."""
    return typing.cast(T, _convert(kind, json.loads(text), kind.__name__))


@functools.cache
def _fields(kind: type) -> dict[str, tuple[Any, bool]]:
    """Returns each field's type, and whether the field is `DISPLAY_ONLY`."""
    hints = typing.get_type_hints(kind)
    return {field.name: (hints[field.name], field.metadata == DISPLAY_ONLY) for field in dataclasses.fields(kind)}


def _build(kind: type, values: dict[str, Any], where: str) -> Any:
    fields = _fields(kind)
    arguments, unknown = {}, {}
    for key, value in values.items():
        if key not in fields or key == _UNKNOWN_FIELDS:
            unknown[key] = value
            continue
        field_type, display_only = fields[key]
        try:
            arguments[key] = _convert(field_type, value, f"{where}.{key}")
        except ValueError:
            if not display_only:
                raise
    if _UNKNOWN_FIELDS in fields:
        arguments[_UNKNOWN_FIELDS] = unknown
    try:
        return kind(**arguments)
    except TypeError as error:
        raise ValueError(f"{where}: {error}") from None


def _convert_union(members: tuple[Any, ...], value: Any, where: str) -> Any:
    """Converts the value to the member that it fits.

    A dataclass ignores the keys that it does not know, so several can fit. The one that knows the most keys is taken.
    """
    if value is None and types.NoneType in members:
        return None
    fitting, errors = [], []
    for member in (each for each in members if each is not types.NoneType):
        try:
            fitting.append(_convert(member, value, where))
        except ValueError as error:
            errors.append(str(error))
    if not fitting:
        raise ValueError("; ".join(dict.fromkeys(errors)))

    def known_keys(converted: Any) -> int:
        is_dataclass = dataclasses.is_dataclass(converted)
        return len(value.keys() & _fields(converted.__class__).keys()) if is_dataclass else 0

    return max(fitting, key=known_keys)


def _convert(kind: Any, value: Any, where: str) -> Any:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        return _convert_union(arguments, value, where)
    if origin is Literal and value in arguments:
        return value
    if origin is list and isinstance(value, list):
        return [_convert(arguments[0], item, where) for item in value]
    if origin is dict and isinstance(value, dict):
        return {key: _convert(arguments[1], item, f"{where}.{key}") for key, item in value.items()}
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(value, dict):
        return _build(kind, value, where)
    if kind is float and type(value) in (int, float) and math.isfinite(value):
        return value
    if kind in (str, int, bool) and type(value) is kind:
        return value
    raise ValueError(f"{where} cannot be {str(value)[:40]!r}")
