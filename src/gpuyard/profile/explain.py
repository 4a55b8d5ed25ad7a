"""Turns pydantic's errors into findings that say what to do."""

from __future__ import annotations

from collections.abc import Iterator

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from gpuyard.profile.findings import Finding, KeyPath, shown
from gpuyard.profile.model import Profile
from gpuyard.profile.section import Section
from gpuyard.profile.values import BadValueError, mismatch
from gpuyard.util.wording import listing, nearest

# Other tools' names for a key, mapped to the profile's name for it.
_SYNONYMS = {
    "az": "zone",
    "availability_zone": "zone",
    "count": "nodes",
    "num_nodes": "nodes",
    "node_count": "nodes",
    "instance_count": "nodes",
    "image": "ami",
    "image_id": "ami",
    "spot": "purchase",
    "use_spot": "purchase",
    "pools": "compute",
    "fsx": "lustre",
    "size": "capacity_gib",
    "disk_size": "root_volume_gib",
}


def explain(error: ValidationError) -> list[Finding]:
    """Returns a finding for each error, except that a misspelt key is not also reported as missing."""
    details = error.errors()
    intended = {
        (*detail["loc"][:-1], _intended_key(detail["loc"])) for detail in details if detail["type"] == "extra_forbidden"
    }
    return [_finding(detail) for detail in details if detail["type"] != "missing" or detail["loc"] not in intended]


def _finding(detail: ErrorDetails) -> Finding:
    path = tuple(part for part in detail["loc"] if part != "[key]")
    cause = detail.get("ctx", {}).get("error")
    if isinstance(cause, BadValueError):
        return Finding(path, cause.problem, cause.fix, "value")
    if detail["type"] == "extra_forbidden":
        problem = f"this key is unknown; here there can be {listing(_section_at(path[:-1]).keys(), 'and')}"
        return Finding(path, problem, _unknown_key_fix(path), "unknown-key")
    if detail["type"] == "missing":
        about = _section_at(path[:-1]).descriptions().get(str(path[-1]), "")
        return Finding(path, "this key is required", f"Add it. {about}".strip(), "missing-key")
    if detail["type"] in ("model_type", "dict_type"):
        bad = mismatch(detail["input"], "a group of keys", "Write indented `key: value` lines, with that space.")
        return Finding(path, bad.problem, bad.fix, "value")
    return Finding(path, f"{shown(detail['input'])} does not fit here", f"{detail['msg']}.", "value")


def _section_at(path: KeyPath) -> type[Section]:
    section: type[Section] = Profile
    for part in path:
        section = section.section_under(str(part)) or section
    return section


def _intended_key(path: KeyPath) -> str | None:
    key, known = str(path[-1]), _section_at(path[:-1]).keys()
    return _SYNONYMS[key] if _SYNONYMS.get(key) in known else nearest(key, known)


def _valid_places(key: str, section: type[Section] = Profile, path: str = "") -> Iterator[str]:
    """Yields each place in a profile where this key is valid, worded for a message."""
    for own in section.keys():  # noqa: SIM118 (not a dict)
        if own == key:
            yield f"under {path}" if path else "at the top level"
        if inner := section.section_under(own):
            yield from _valid_places(key, inner, f"{path}.{own}".lstrip("."))


def _unknown_key_fix(path: KeyPath) -> str:
    key = str(path[-1])
    if not key.isprintable():
        return "It has a non-breaking or invisible space; retype the line."
    if key.isdigit():
        return "A comma ends a value inside { }, so write numbers without separators."
    if ":" in key:
        return "Put a space after the colon."
    if places := list(_valid_places(key)):
        return f"It belongs {listing(places)}; check the indentation."
    return f"Did you mean {guess}?" if (guess := _intended_key(path)) else "Remove it."
