"""`gpuyard cp`: copies files to, from or between clusters, through S3 alone."""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

from gpuyard.aws.errors import is_from_aws
from gpuyard.cluster.handle import ClusterHandle
from gpuyard.node.system import NodeError
from gpuyard.operations.files.cluster_files import ClusterFiles, job_name_of
from gpuyard.operations.files.copying import Bars, Outcome, is_disk_full
from gpuyard.operations.files.download import Download
from gpuyard.operations.files.journal import open_journal
from gpuyard.operations.files.places import ClusterPlace, LocalPlace, Place
from gpuyard.operations.files.sources import cluster_items, local_files
from gpuyard.operations.files.targets import ClusterTarget, path_problem
from gpuyard.operations.files.upload import Upload
from gpuyard.operations.files.within_s3 import CopyWithinS3
from gpuyard.operations.files.writers import before_reading, live_jobs
from gpuyard.operations.user import User
from gpuyard.util.errors import InputError, OperationError
from gpuyard.util.names import EXPORTED_FOLDERS
from gpuyard.util.wording import count, listing

_MOST_EXAMPLES = 3

_T = TypeVar("_T")
_P = TypeVar("_P", LocalPlace, ClusterPlace)


def _destination(source: Place, target: _P, *, is_file: bool, is_existing_folder: bool) -> _P:
    """Returns what the source becomes. For a folder this never depends on what exists, so a second run continues."""
    goes_inside = (target.is_folder or is_existing_folder) if is_file else (target.is_folder and not source.is_folder)
    return target.child(source.name) if goes_inside else target


def _named(files: Mapping[str, _T], name: str) -> Mapping[str, _T]:
    """Gives a single file, which has the empty name, its name in the target's folder."""
    return {name: files[""]} if "" in files else files


@dataclass
class Copy:
    """One `cp`. `outcome` says what has been done, also after an error or an interruption."""

    source: Place
    target: Place
    open_cluster: Callable[[str], ClusterHandle]
    user: User
    bars: Bars
    # Whether to go ahead without waiting for Lustre's export.
    at_once: bool = False
    # Whether a person is there to answer. A script's download replaces files without a question, as `cp`'s does.
    is_attended: bool = False
    outcome: Outcome = field(default_factory=Outcome)
    # What the source becomes, once that is known, and the cluster that it is in.
    destination: Place | None = None
    target_cluster: ClusterHandle | None = None
    is_file: bool = False

    def run(self) -> None:
        for place in (self.source, self.target):
            if isinstance(place, ClusterPlace) and not place.path:
                raise InputError(f"Say where in the cluster: {place}checkpoints/JOB-NAME/ or {place}work/.")
        try:
            match self.source, self.target:
                case ClusterPlace() as source, LocalPlace() as target:
                    self._download(source, target)
                case source, ClusterPlace() as target:
                    self._copy_in(source, target)
                case _:
                    raise InputError(
                        "Both places are local. Write the one in a cluster with a colon, like cluster.yaml:work/data."
                    )
        except NodeError as error:
            raise OperationError(str(error)) from None
        except OSError as error:
            # botocore's timeouts are OSErrors too.
            if is_from_aws(error):
                raise
            if is_disk_full(error):
                raise OperationError("The disk is full. Make room, and run the same command to continue.") from None
            raise OperationError(f"Cannot write {error.filename or self.target}: {error.strerror or error}.") from None

    def _origin(self, source: ClusterPlace) -> ClusterFiles:
        files = ClusterFiles(self.open_cluster(source.cluster))
        before_reading(files, source.path, at_once=self.at_once)
        return files

    def _announce(self, destination: Place) -> None:
        self.destination, slash = destination, "" if self.is_file else "/"
        self.user.say(f"Copying {str(self.source).rstrip('/')}{slash} to {str(destination).rstrip('/')}{slash}")

    def _download(self, source: ClusterPlace, target: LocalPlace) -> None:
        files = self._origin(source)
        items = cluster_items(files, source, self.outcome)
        self.is_file = "" in items or "" in self.outcome.problems
        destination = _destination(
            source, target, is_file=self.is_file, is_existing_folder=stat.S_ISDIR(_mode_of(target.path))
        )
        if (mode := _mode_of(destination.path)) and not (stat.S_ISREG if self.is_file else stat.S_ISDIR)(mode):
            what = "a regular file" if self.is_file else "a folder"
            raise InputError(f"{source} is {what}, and {destination} is not. Choose another target.")
        self._announce(destination)
        # A link that the user has named as the target is followed, unlike those in it.
        path = Path(os.path.realpath(target.path), *([source.name] if destination is not target else []))
        if not self.is_file and path.is_symlink():
            raise InputError(f"{destination} is a symbolic link. To copy into it all the same, name it as the target.")
        with open_journal(files.uri(source.path), str(path)) as journal:
            folder = path.parent if self.is_file else path
            download = Download(files, folder, journal, self.bars, self.outcome, self.is_file, self._confirm_replacing)
            download.run(_named(items, path.name))

    def _confirm_replacing(self, names: list[str]) -> None:
        # One slash too many puts a folder's files among the user's own, and a disk keeps no earlier versions.
        if self.is_attended and not self.is_file:
            examples = listing(names[:_MOST_EXAMPLES], "and")
            self.user.say(
                f"warning: this replaces {count(len(names), 'file')} of yours in {self.destination}/"
                f"{', such as' if len(names) > _MOST_EXAMPLES else ':'} {examples}."
            )
            self.user.confirm("Copy all the same?")

    def _copy_in(self, source: Place, target: ClusterPlace) -> None:
        if isinstance(source, LocalPlace):
            local = local_files(source, self.outcome)
            names, source_id = list(local), str(source.path.resolve())
        else:
            items = cluster_items(origin := self._origin(source), source, self.outcome)
            names, source_id = list(items), origin.uri(source.path)
        cluster = self.target_cluster = self.open_cluster(target.cluster)
        self.is_file, files = names == [""], ClusterFiles(cluster, is_target=True)
        destination = self._cluster_destination(files, source, target)
        if f"{files.uri(destination.path)}/".startswith(f"{source_id}/"):
            raise InputError(f"{source} cannot be copied to itself, or into itself.")
        self._announce(destination)

        folder = destination.path.removesuffix(destination.name) if self.is_file else f"{destination.path}/"
        _settle_checkpoints(files, (folder + (name or destination.name) for name in names))
        into = ClusterTarget(files, folder, self.outcome)
        with open_journal(source_id, files.uri(destination.path)) as journal:
            copier: Upload | CopyWithinS3
            if isinstance(source, LocalPlace):
                copier = Upload(_named(local, destination.name), into, journal, self.bars, self.outcome)
            else:
                copier = CopyWithinS3(origin, _named(items, destination.name), into, journal, self.bars, self.outcome)
            needed = copier.needed()
            if self.is_file and self.outcome.skipped_links:
                raise OperationError(f"{source} is a symbolic link. Copy the file that it leads to.")
            # Comparing the files can take long enough for a job to start.
            live = live_jobs(cluster, jobs := _job_names(folder + name for name in needed))
            if live:
                self._confirm_change(live.values(), sum(name in into.present for name in needed))
            copier.run(needed)
        for name, clause in live_jobs(cluster, jobs - live.keys()).items():
            self.user.say(f"warning: {clause}. It started during the copy, and may lack files of checkpoints/{name}/.")

    def _cluster_destination(self, files: ClusterFiles, source: Place, target: ClusterPlace) -> ClusterPlace:
        if target.path in EXPORTED_FOLDERS:
            target = replace(target, is_folder=True)
        is_job_folder = target.path == f"checkpoints/{target.name}" and job_name_of(f"{target.path}/") is not None
        is_existing_folder = self.is_file and (is_job_folder or files.first_object(f"{target.path}/") is not None)
        destination = _destination(source, target, is_file=self.is_file, is_existing_folder=is_existing_folder)
        inside = destination.path if self.is_file else f"{destination.path}/"
        if destination.path not in EXPORTED_FOLDERS and (problem := path_problem(inside, files.prefix)):
            raise InputError(f"{source} cannot be copied to {destination}, because {problem}.")
        return destination

    def _confirm_change(self, clauses: Iterable[str], replaced: int) -> None:
        verb = "overwrites files of" if replaced else "adds files to"
        self.user.say(
            f"warning: {listing(clauses, 'and')}, and this copy {verb} its checkpoints. It may resume from a mix of "
            "your files and its own, or replace yours."
        )
        self.user.confirm("Copy all the same?")


def _mode_of(path: Path) -> int:
    """Returns the type and the permissions of what a path leads to, or 0 if there is nothing."""
    try:
        return path.stat().st_mode
    except FileNotFoundError:
        return 0
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose another target.") from None


def _job_names(paths: Iterable[str]) -> set[str]:
    return {name for path in paths if (name := job_name_of(path))}


def _settle_checkpoints(files: ClusterFiles, paths: Iterable[str]) -> None:
    """Finishes or undoes the commits that were cut off, as the next `run` would, which could else undo this copy."""
    names = _job_names(paths)
    for name in names - live_jobs(files.cluster, names).keys():
        # A damaged manifest is reported when the folder is read.
        with contextlib.suppress(NodeError, ValueError):
            files.store(name).settle()
