"""Downloads objects into a folder that must never hold a partial file, and removes files from it."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from gpuyard.node.system import NodeError
from gpuyard.node.transfer.transfers import Download, Transfers

_GIB = 1024**3


@dataclass(frozen=True)
class Wanted:
    """An object that is to become a file, and the time of last write that the file gets."""

    key: str
    size: int
    etag: str
    mtime_ns: int


def check_space(folder: Path, needed: int, uri: str) -> None:
    """Raises NodeError unless the folder's disk has room for `needed` more bytes from `uri`."""
    if needed > (free := shutil.disk_usage(folder).free):
        raise NodeError(
            f"{uri} needs {needed / _GIB:,.1f} GiB on each node, and {free / _GIB:,.1f} GiB are free. "
            "Delete old objects there, or give the cluster Lustre."
        )


def download_into(
    transfers: Transfers,
    folder: Path,
    staging: Path,
    wanted: Mapping[str, Wanted],
    check_wanted: Callable[[], None],
    on_done: Callable[[str], None],
) -> None:
    """Downloads each object into `staging`, a folder on the same disk, and renames it to its name in `folder`.

    `on_done` gets each name as soon as its file is in place. If any download fails, the first error is raised once the
    others have ended. Whatever is raised, the files that have arrived stay.
    """
    names = list(wanted)
    downloads = [
        Download(each.key, each.size, each.etag, staging / str(index)) for index, each in enumerate(wanted.values())
    ]

    def put_in_place(index: int) -> None:
        name, staged = names[index], downloads[index].file
        os.utime(staged, ns=(wanted[name].mtime_ns,) * 2)
        with parent_of(folder, name) as parent:
            os.replace(staged, name.rpartition("/")[2], dst_dir_fd=parent)
        on_done(name)

    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir(parents=True)
    folder.mkdir(parents=True, exist_ok=True)
    try:
        errors = transfers.download(downloads, check_wanted, put_in_place)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
    for error in errors:
        if error:
            raise error


@contextlib.contextmanager
def parent_of(folder: Path, name: str) -> Iterator[int]:
    """Opens the folder that is to hold a file, and creates it if necessary. A link on the way is an error."""
    parent = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        for part in name.split("/")[:-1]:
            with contextlib.suppress(FileExistsError):
                os.mkdir(part, dir_fd=parent)
            try:
                child = os.open(part, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
            except NotADirectoryError:
                raise NodeError(
                    f"{folder / name} cannot be downloaded, because {part} is a file or a link, and not a folder. "
                    "Rename one of the two."
                ) from None
            os.close(parent)
            parent = child
        yield parent
    finally:
        os.close(parent)


def remove_file(folder: Path, name: str) -> None:
    """Deletes a file, and the folders that this leaves empty: an empty step-100/ looks like a checkpoint to scripts."""
    (folder / name).unlink(missing_ok=True)
    with contextlib.suppress(OSError):
        for parent in list(Path(name).parents)[:-1]:
            (folder / parent).rmdir()
