"""Finds the files that a copy's source has. They are named relative to it, and a single file has the empty name."""

from __future__ import annotations

import os
import stat
from pathlib import Path
from typing import NamedTuple

from gpuyard.node.transfer.objects import stays_in_folder
from gpuyard.node.transfer.stamps import Stamp, stamp_of
from gpuyard.operations.files.cluster_files import ClusterFiles, Item
from gpuyard.operations.files.copying import Outcome, folders_of, require_few_enough
from gpuyard.operations.files.journal import local_version
from gpuyard.operations.files.places import ClusterPlace, LocalPlace
from gpuyard.util.errors import InputError

# A download keeps its partial files in a folder of the target whose name begins like this.
STAGING_PREFIX = ".gpuyard-cp-"


class LocalFile(NamedTuple):
    """A file to upload. `path` leads through no link."""

    path: Path
    stamp: Stamp
    version: str
    is_executable: bool

    @classmethod
    def of(cls, path: Path, status: os.stat_result) -> LocalFile:
        return cls(path, stamp_of(status), local_version(status), bool(status.st_mode & stat.S_IXUSR))

    @property
    def size(self) -> int:
        return self.stamp[0]


def local_files(place: LocalPlace, outcome: Outcome) -> dict[str, LocalFile]:
    """Returns the files of a local source. Links are followed, as they are in a job's folder."""
    try:
        status = place.path.stat()
    except OSError as error:
        raise InputError(f"Cannot read {place}: {error.strerror}.") from None
    if stat.S_ISREG(status.st_mode) and not place.is_folder:
        return {"": LocalFile.of(place.path.resolve(), status)}
    if not stat.S_ISDIR(status.st_mode):
        raise InputError(f"{place} is not {'a folder' if place.is_folder else 'a regular file or a folder'}.")
    files: dict[str, LocalFile] = {}
    # Each folder comes with those that it was reached through, by which a circle of links shows.
    waiting: list[tuple[str, tuple[Path, ...]]] = [("", (place.path.resolve(),))]
    while waiting:
        folder, trail = waiting.pop()
        try:
            entries = [each for each in trail[-1].iterdir() if not each.name.startswith(STAGING_PREFIX)]
        except OSError as error:
            outcome.add_failure(folder, error)
            continue
        for entry in entries:
            name = folder + entry.name
            try:
                status = entry.stat()
            except OSError as error:
                outcome.problems[name] = "it is a link to nothing" if entry.is_symlink() else str(error.strerror)
                continue
            path = entry.resolve() if entry.is_symlink() else entry
            if stat.S_ISREG(status.st_mode):
                files[name] = LocalFile.of(path, status)
            elif not stat.S_ISDIR(status.st_mode):
                outcome.problems[name] = "it is not a regular file"
            elif any(each.is_relative_to(path) for each in trail):
                outcome.problems[name] = "it is a link to a folder that it is in"
            else:
                waiting.append((f"{name}/", (*trail, path)))
        require_few_enough(len(files), place)
    if not files and not outcome.problems:
        raise InputError(f"There are no files in {place}.")
    return dict(sorted(files.items()))


def cluster_items(files: ClusterFiles, place: ClusterPlace, outcome: Outcome) -> dict[str, Item]:
    """Returns the files and the links of a source in a cluster, less those that no folder could hold."""
    folder, items = f"{place.path}/", {}
    if not place.is_folder and (file := files.file(place.path)):
        if any(not each.is_folder for each in files.below(folder, recursive=True)):
            files.cluster.say(f"warning: {place} is both a file and a folder. For the folder, write {place}/.")
        items[""] = file
    else:
        for item in files.below(folder, recursive=True):
            name = item.path.removeprefix(folder)
            if item.is_folder and not item.size:
                continue
            if stays_in_folder(name) and "\0" not in name:
                items[name] = item
            elif name.startswith("/") or ".." in name.split("/"):
                outcome.problems[name] = "its key would lead out of the target folder"
            else:
                outcome.problems[name or "/"] = "its key is not a valid path, which has no empty part, `.` or NUL"
            require_few_enough(len(items), place)
    if not items and not outcome.problems:
        raise files.not_found(place)
    for name in sorted(items.keys() & folders_of(items)):
        del items[name]
        outcome.problems[name] = "a folder has the same name. Copy this file by itself, to another name"
    for name in [name for name, item in items.items() if not item.key and item.link is None]:
        del items[name]
        outcome.problems[name] = "the last commit has it, but its object in work/commits/ is gone"
    return items
