"""A folder on the node's own disk that stands for a folder in S3, in a cluster without Lustre."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import threading
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from boto3.s3.transfer import TransferConfig
from s3transfer.manager import TransferManager

from gpuyard.node.checkpoints.files import regular_files
from gpuyard.node.checkpoints.upload import Stamp, stamp_of, upload
from gpuyard.node.system import NodeError

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

_GIB = 1024**3
# SageMaker keeps these beside the files that it uploads.
_SAGEMAKER_MARKS = (".sagemaker-uploading", ".sagemaker-uploaded")
_DOWNLOADS_AT_ONCE = 64
# How far the nodes' clocks may differ.
SKEW_SECONDS = 2


@dataclass(frozen=True)
class Copy:
    """A file and its object, when they were last alike."""

    size: int
    written_ns: int
    etag: str
    stored_at: float

    @property
    def stamp(self) -> Stamp:
        return self.size, self.written_ns


@dataclass(frozen=True)
class Asides:
    """Prefixes outside the mirrored one, since SageMaker and Lustre would show a script all that is inside."""

    interrupted: str
    deleted: str


def _mark(name: str, stored: Copy) -> str:
    """Of one version. S3 dates a large object from the start of its upload, so a later one may seem the older."""
    return name + "." + stored.etag.strip('"')


class Mirror:
    """`ledger` is a folder of gpuyard's own on the same disk, so that a restarted agent copies nothing twice."""

    def __init__(
        self, s3: S3Client, bucket: str, prefix: str, folder: Path, ledger: Path, asides: Asides | None = None
    ) -> None:
        self._s3, self._bucket, self._prefix, self._ledger = s3, bucket, prefix, ledger
        self.folder, self._asides = folder, asides
        self._lock = threading.Lock()
        self._copies: dict[str, Copy] = {}
        with contextlib.suppress(FileNotFoundError, ValueError):
            self._copies = {name: Copy(*row) for name, row in json.loads((ledger / "copies").read_text()).items()}
        self._waiting = ledger / "interrupted"

    @property
    def copies(self) -> dict[str, Copy]:
        with self._lock:
            return dict(self._copies)

    def _note(self, name: str, copy: Copy | None) -> None:
        with self._lock:
            if copy:
                self._copies[name] = copy
            else:
                self._copies.pop(name, None)

    def save_ledger(self) -> None:
        self._ledger.mkdir(parents=True, exist_ok=True)
        (self._ledger / "partial").write_text(json.dumps({name: astuple(c) for name, c in self.copies.items()}))
        (self._ledger / "partial").replace(self._ledger / "copies")

    def _objects(self) -> dict[str, Copy]:
        marks = (
            {name: mark.stored_at for name, mark in self._list(self._asides.deleted).items()} if self._asides else {}
        )
        objects = self._list(self._prefix)
        return {name: each for name, each in objects.items() if marks.get(_mark(name, each), 0) < each.stored_at}

    def _list(self, prefix: str) -> dict[str, Copy]:
        pages = self._s3.get_paginator("list_objects_v2").paginate(Bucket=self._bucket, Prefix=prefix)
        objects = {}
        for each in (each for page in pages for each in page.get("Contents", [])):
            name, stored_at = each["Key"].removeprefix(prefix), each["LastModified"].timestamp()
            # The others are markers of folders, or would lead out of this one.
            if all(part not in ("", ".", "..") for part in name.split("/")) and not name.endswith(_SAGEMAKER_MARKS):
                objects[name] = Copy(each["Size"], int(stored_at) * 10**9, each["ETag"], stored_at)
        return objects

    def not_here(self, since: float) -> list[str]:
        """The objects written since then that the folder lacks, or has an earlier version of."""
        local = regular_files(self.folder)

        def is_here(name: str, stored: Copy) -> bool:
            return name in local and local[name].st_size == stored.size and local[name].st_mtime >= since - SKEW_SECONDS

        return [
            name for name, stored in self._objects().items() if stored.stored_at >= since and not is_here(name, stored)
        ]

    def restore(self, go_on: Callable[[], None]) -> None:
        """Makes the folder what S3 has. A file that was never uploaded is kept. `go_on` raises to give up."""
        objects, copies, wanted = self._objects(), self.copies, {}
        self.folder.mkdir(parents=True, exist_ok=True)
        local = {name: stamp_of(status) for name, status in regular_files(self.folder).items()}
        for name in copies.keys() - objects.keys():
            if local.get(name) == copies[name].stamp:
                self._remove(name)
            self._note(name, None)
        for name, stored in objects.items():
            if name not in copies or (copies[name].etag, copies[name].stamp) != (stored.etag, local.get(name)):
                wanted[name] = stored
        for name in wanted.keys() & local.keys() if self._asides else ():
            # A version that never reached S3. The other nodes get S3's, so this one must too.
            if local[name] not in (wanted[name].stamp, copies.get(name, wanted[name]).stamp):
                self.set_aside_later(name)
                del local[name]
        needed = sum(stored.size - local.get(name, (0, 0))[0] for name, stored in wanted.items())
        if needed > shutil.disk_usage(self.folder).free:
            self.set_aside_what_waits()
        if needed > (free := shutil.disk_usage(self.folder).free):
            raise NodeError(
                f"s3://{self._bucket}/{self._prefix} needs {needed / _GIB:,.1f} GiB on each node, and "
                f"{free / _GIB:,.1f} GiB are free. Delete what is old there, or give the cluster Lustre."
            )
        try:
            self._download(wanted, go_on)
        finally:
            self.save_ledger()

    def _remove(self, name: str) -> None:
        (self.folder / name).unlink(missing_ok=True)
        # An empty step-100/ would look like a checkpoint to many scripts.
        with contextlib.suppress(OSError):
            for parent in list(Path(name).parents)[:-1]:
                (self.folder / parent).rmdir()

    def _download(self, wanted: Mapping[str, Copy], go_on: Callable[[], None]) -> None:
        staging, names = self._ledger / "staging", list(wanted)
        shutil.rmtree(staging, ignore_errors=True)
        staging.mkdir(parents=True)
        with TransferManager(self._s3, TransferConfig(max_concurrency=10, max_io_queue=20)) as manager:
            for start in range(0, len(names), _DOWNLOADS_AT_ONCE):
                batch = {name: staging / str(i) for i, name in enumerate(names[start : start + _DOWNLOADS_AT_ONCE])}
                futures = [manager.download(self._bucket, self._prefix + name, str(batch[name])) for name in batch]
                for (name, staged), future in zip(batch.items(), futures, strict=True):
                    while not future.done():
                        go_on()
                        time.sleep(0.02)
                    future.result()
                    # So that a script which takes the newest file finds the right one.
                    os.utime(staged, ns=(wanted[name].written_ns,) * 2)
                    (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
                    staged.replace(self.folder / name)
                    self._note(name, wanted[name])

    def upload(self, name: str, stamp: Stamp) -> None:
        etag = upload(self._s3, self.folder / name, stamp, self._bucket, self._prefix + name)
        self._note(name, Copy(*stamp, etag, time.time()))

    def set_aside(self, name: str) -> None:
        """Keeps a file that may be torn where no script will take it for a whole one."""
        self._upload_interrupted(self.folder, name)
        self.discard(name)

    def _upload_interrupted(self, folder: Path, name: str) -> None:
        assert self._asides is not None
        file = folder / name
        upload(self._s3, file, stamp_of(file.stat()), self._bucket, self._asides.interrupted + name)

    def set_aside_later(self, name: str) -> None:
        """Takes it out of the folder now, without S3."""
        (self._waiting / name).parent.mkdir(parents=True, exist_ok=True)
        self._forget(name)
        (self.folder / name).replace(self._waiting / name)
        self._remove(name)

    def set_aside_what_waits(self) -> None:
        if self._waiting.exists():
            for name in regular_files(self._waiting):
                self._upload_interrupted(self._waiting, name)
            shutil.rmtree(self._waiting)

    def discard(self, name: str) -> None:
        self._forget(name)
        self._remove(name)

    def _forget(self, name: str) -> None:
        """Before the file goes, or a restarted agent would take that for a deletion of the good copy."""
        if name in self.copies:
            self._note(name, None)
            # The file may be what has filled the disk.
            with contextlib.suppress(OSError):
                self.save_ledger()

    def delete(self, names: Collection[str], *, really: bool = True) -> None:
        """Only the object that this node knew: another node may have written a newer one of the same name.

        In a bucket that may have no versioning it is only marked, so that restores do not grow without end.
        """
        objects, copies = self._objects(), self.copies
        for name in names:
            stored, known = objects.get(name), copies.get(name)
            if stored and known and stored.etag == known.etag and stored.stored_at <= known.stored_at:
                if really:
                    self._s3.delete_object(Bucket=self._bucket, Key=self._prefix + name)
                elif self._asides:
                    self._s3.put_object(Bucket=self._bucket, Key=self._asides.deleted + _mark(name, stored))
            self._note(name, None)
