"""The places that `cp` and `ls` take: a local path, or a path in a cluster's `checkpoints/` or `work/`."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from pathlib import Path

from gpuyard.profile.findings import shown
from gpuyard.util.errors import InputError
from gpuyard.util.names import EXPORTED_FOLDERS
from gpuyard.util.wording import nearest

# This is S3's limit, and it includes the cluster's prefix.
LONGEST_KEY_BYTES = 1024
_PROFILE_SUFFIXES = (".yaml", ".yml", ".json")
_FORMS = "CLUSTER:checkpoints/JOB-NAME/PATH or CLUSTER:work/PATH"


@dataclass(frozen=True)
class LocalPlace:
    """A path on this computer. `is_folder` says that it was written as one: with a final slash, or as `.` or `..`."""

    path: Path
    is_folder: bool

    @property
    def name(self) -> str:
        return self.path.name

    def child(self, name: str) -> LocalPlace:
        return LocalPlace(self.path / name, is_folder=False)

    def __str__(self) -> str:
        return str(self.path)


@dataclass(frozen=True)
class ClusterPlace:
    """A path under a cluster's prefix, without a slash at either end. `cluster` is a name or a profile's path."""

    cluster: str
    path: str
    is_folder: bool

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    def child(self, name: str) -> ClusterPlace:
        return replace(self, path=f"{self.path}/{name}", is_folder=False)

    def __str__(self) -> str:
        return f"{self.cluster}:{self.path}"


Place = LocalPlace | ClusterPlace


def is_utf8(text: str) -> bool:
    """Returns whether a name can be part of a key. Python gives a name that is not UTF-8 surrogates."""
    return text.encode(errors="ignore").decode() == text


def parse_place(text: str) -> Place:
    """Reads a place. What precedes its first colon is a cluster, unless it has a slash and is no profile's path."""
    if not text:
        raise InputError(f"A place cannot be empty. Give a local path, {_FORMS}.")
    if text == "-":
        raise InputError("Standard input and output are not places. Name a file, and write ./- for one called -.")
    cluster, colon, path = text.partition(":")
    if not colon or ("/" in cluster and not cluster.endswith(_PROFILE_SUFFIXES) and not os.path.isfile(cluster)):  # noqa: PTH113
        return LocalPlace(Path(text), is_folder=text.rpartition("/")[2] in ("", ".", ".."))
    parts = [part for part in path.split("/") if part not in ("", ".")]
    if path.startswith("//"):
        raise InputError(f"{shown(text)} is a URL, and not a place. Give a local path, {_FORMS}.")
    if ".." in parts:
        raise InputError(f"{shown(text)} has `..`, which could leave the cluster's prefix. Write the path without it.")
    if not cluster or path.startswith("/") or (parts and parts[0] not in EXPORTED_FOLDERS):
        raise InputError(f"{shown(text)} is an unknown place. {_fix(cluster, parts)}")
    if not is_utf8(path) or len(path.encode()) > LONGEST_KEY_BYTES:
        raise InputError(f"{shown(text)} cannot be in S3, whose keys are UTF-8 of up to {LONGEST_KEY_BYTES:,} bytes.")
    return ClusterPlace(cluster, "/".join(parts), is_folder=path.rpartition("/")[2] in ("", "."))


def _fix(cluster: str, parts: list[str]) -> str:
    first, *rest = (parts[1:] if parts[:1] == ["fsx"] else parts) or [""]
    if cluster and (folder := nearest(first, EXPORTED_FOLDERS)):
        return f"Did you mean {shown(cluster + ':' + '/'.join([folder, *rest]))}?"
    return f"Write {_FORMS}. Put ./ before a local name that has a colon."
