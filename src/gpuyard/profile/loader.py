"""Loads a profile from a file and validates it, reporting all findings at once."""

from __future__ import annotations

import dataclasses
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from gpuyard.profile.document import Document, read_document
from gpuyard.profile.explain import explain
from gpuyard.profile.findings import Finding, ProfileError, has_errors, shown
from gpuyard.profile.model import Profile
from gpuyard.profile.rules import check_profile, check_readable_parts
from gpuyard.profile.section import FROM_FILE, SALVAGE


@dataclass(frozen=True)
class Loaded:
    """A valid profile and its warnings."""

    profile: Profile
    warnings: list[Finding]


def load_profile(file: str | os.PathLike[str]) -> Profile:
    """Reads and checks a YAML or JSON profile. Raises `ProfileError` with everything that is wrong."""
    return load_with_warnings(Path(file)).profile


def _read(file: Path) -> Document:
    try:
        document = read_document(file)
    except ProfileError as error:
        raise ProfileError([dataclasses.replace(f, file=str(file)) for f in error.findings]) from None
    if not isinstance(document.data, dict):
        problem = f"the file holds {shown(document.data)}, not a profile's `key: value` lines"
        raise ProfileError([Finding((), problem, "`gpuyard init` writes a profile.", "syntax", file=str(file))])
    return document


def load_identity(file: Path) -> Profile:
    """Loads a profile of which only `name`, `region` and `account` have to be valid. Other fields may be missing.

    A mistake elsewhere in the file must not keep anyone from parking the cluster.
    """
    try:
        return load_with_warnings(file).profile
    except ProfileError as error:
        salvaged = Profile.model_validate(_read(file).data, context=SALVAGE)
        if any(finding.path[:1] in (("name",), ("region",), ("account",)) for finding in error.findings):
            raise
        if not all(hasattr(salvaged, key) for key in ("name", "region", "account")):
            raise
        return salvaged


def load_with_warnings(file: Path) -> Loaded:
    """Loads a profile as `load_profile` does, and returns its warnings too."""
    document = _read(file)
    data = _with_absolute_scripts(document.data, file.absolute().parent)
    profile, findings = _validate(data)
    findings = [_with_location(finding, document, file) for finding in (*document.repeated_keys, *findings)]
    findings.sort(key=lambda finding: finding.line or 0)
    if has_errors(findings):
        raise ProfileError(findings)
    return Loaded(profile, findings)


def _validate(data: dict[str, Any]) -> tuple[Profile, list[Finding]]:
    try:
        profile = Profile.model_validate(data, context=FROM_FILE)
    except ValidationError as error:
        salvaged = Profile.model_validate(data, context=SALVAGE)
        return salvaged, explain(error) + check_readable_parts(salvaged)
    return profile, check_profile(profile)


def _with_absolute_scripts(data: dict[str, Any], folder: Path) -> dict[str, Any]:
    pools = data.get("compute")
    for pool in pools if isinstance(pools, list) else [pools]:
        if isinstance(pool, dict) and isinstance(script := pool.get("setup"), str) and script.isprintable() and script:
            pool["setup"] = folder / os.path.expanduser(script)  # noqa: PTH111 (pathlib raises on an unknown user)
    return data


def _with_location(finding: Finding, document: Document, file: Path) -> Finding:
    """Adds the file and the line to a finding.

    Where the file uses a short form for a list or a section, the finding's path is shortened to match the file.
    """
    path: list[str | int] = []
    node = document.data
    for part in finding.path:
        if isinstance(part, int) and not isinstance(node, list):
            continue
        if isinstance(part, str) and isinstance(node, str | list):
            break
        path.append(part)
        node = node[part] if isinstance(part, int) else (node or {}).get(part)
    line = finding.line or document.line_of(tuple(path))
    return dataclasses.replace(finding, path=tuple(path), file=str(file), line=line)
