"""`gpuyard ls`: lists the files at a place."""

from __future__ import annotations

import itertools
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from gpuyard.cluster.handle import ClusterHandle
from gpuyard.operations.files.cluster_files import ClusterFiles, Item
from gpuyard.operations.files.places import ClusterPlace, LocalPlace
from gpuyard.util.clock import iso_time
from gpuyard.util.errors import InputError
from gpuyard.util.names import EXPORTED_FOLDERS


@dataclass(frozen=True)
class Entry:
    """One line of a listing. The field names are the JSON that `gpuyard ls --json` prints."""

    # The path from the listed folder. A folder's ends with a slash.
    name: str
    type: Literal["file", "folder", "link"]
    # A folder has a size and a time only in a job's checkpoints, since elsewhere they would take a listing of all.
    bytes: int | None
    modified_at: str | None
    link: str | None = None


@dataclass(frozen=True)
class Listing:
    """What is at a place. The entries are fetched as they are taken, so there can be any number of them."""

    uri: str
    entries: Iterator[Entry]


def list_cluster(cluster: ClusterHandle, place: ClusterPlace, *, recursive: bool) -> Listing:
    files, folder = ClusterFiles(cluster), f"{place.path}/" if place.path else ""
    if not place.is_folder and (file := files.file(place.path)):
        return Listing(files.uri(place.path), iter([_entry(file, place.name)]))
    items = files.below(folder, recursive=recursive)
    first = list(itertools.islice(items, 1))
    if not first and place.path not in ("", *EXPORTED_FOLDERS):
        raise files.not_found(place)
    # An empty object whose key ends with a slash only marks a folder.
    shown = (item for item in itertools.chain(first, items) if item.size or not (item.is_folder and item.key))
    return Listing(files.uri(folder), (_entry(item, item.path.removeprefix(folder) or "/") for item in shown))


def _entry(item: Item, name: str) -> Entry:
    kind: Literal["file", "folder", "link"] = "folder" if item.is_folder and not item.key else "file"
    modified_at = None if item.mtime_ns is None else iso_time(item.mtime_ns / 10**9)
    return Entry(name, kind if item.link is None else "link", item.size, modified_at, item.link)


def list_local(place: LocalPlace, *, recursive: bool) -> Listing:
    def entries(paths: list[Path], folder: str) -> Iterator[Entry]:
        try:
            for path in paths:
                name, status = folder + path.name, path.lstat()
                if not stat.S_ISDIR(status.st_mode):
                    link = str(path.readlink()) if stat.S_ISLNK(status.st_mode) else None
                    yield _entry(Item(name, status.st_size, status.st_mtime_ns, link=link), name)
                elif recursive:
                    yield from entries(sorted(path.iterdir()), f"{name}/")
                else:
                    yield Entry(f"{name}/", "folder", None, None)
        except OSError as error:
            raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from None

    try:
        paths = sorted(place.path.iterdir()) if stat.S_ISDIR(place.path.stat().st_mode) else [place.path]
    except OSError as error:
        fix = "For a cluster's files, write a colon after its name or its profile."
        raise InputError(f"Cannot read {place}: {error.strerror}. {fix}") from None
    return Listing(place.path.absolute().as_uri(), entries(paths, ""))
