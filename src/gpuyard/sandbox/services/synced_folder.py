"""Synchronizes a local folder with a folder in S3, as a data repository association does."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from botocore.exceptions import ClientError

_MAX_KEY_BYTES = 1024


@dataclass
class SyncedFolder:
    """A local folder and the folder in S3 that it is exported to and imported from."""

    s3: Any
    folder: Path
    bucket: str
    prefix: str
    # Each file's size and modification time, and each object's ETag, when the two were last in sync.
    _files: dict[str, tuple[int, int]] = field(default_factory=dict)
    _objects: dict[str, str] = field(default_factory=dict)
    _failed: dict[str, tuple[int, int]] = field(default_factory=dict)
    # How many files have been exported.
    exported: int = 0
    # The objects that existed before the association. They cause no event, so only an import task imports them.
    _older_objects: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._older_objects = self._listing()

    def _local(self) -> dict[str, tuple[int, int]]:
        found = {}
        for file in self.folder.rglob("*"):
            with contextlib.suppress(OSError):
                if file.is_file():
                    found[file.relative_to(self.folder).as_posix()] = _stamp(file)
        return found

    def export(self, events: Collection[str], *, retry_failed: bool = False) -> dict[str, str]:
        """Exports the changes of these event types, and returns the error code of each file that failed.

        Like FSx's automatic export, it tries each change only once, unless `retry_failed` is set.
        """
        local, failures = self._local(), {}
        for name, stamp in local.items():
            wanted = ("CHANGED" if name in self._files else "NEW") in events and self._files.get(name) != stamp
            if not wanted or (self._failed.get(name) == stamp and not retry_failed):
                continue
            if code := self._upload(name):
                failures[name], self._failed[name] = code, stamp
            else:
                self._files[name] = stamp
                self.exported += 1
        for name in set(self._files) - set(local) if "DELETED" in events else ():
            self.s3.delete_object(Bucket=self.bucket, Key=self.prefix + name)
            del self._files[name], self._objects[name]
            self._older_objects.pop(name, None)
        return failures

    def _upload(self, name: str) -> str | None:
        if len((self.prefix + name).encode()) > _MAX_KEY_BYTES:
            return "PathSizeTooLong"
        try:
            body = (self.folder / name).read_bytes()
            self._objects[name] = self.s3.put_object(Bucket=self.bucket, Key=self.prefix + name, Body=body)["ETag"]
        except ClientError:
            return "S3Error"
        except OSError:
            return "ResourceBusy"
        return None

    def _listing(self) -> dict[str, str]:
        pages = self.s3.get_paginator("list_objects_v2").paginate(Bucket=self.bucket, Prefix=self.prefix)
        return {each["Key"].removeprefix(self.prefix): each["ETag"] for p in pages for each in p.get("Contents", [])}

    def _download(self, name: str, etag: str) -> None:
        file = self.folder / name
        file.parent.mkdir(parents=True, exist_ok=True)
        stored = self.s3.get_object(Bucket=self.bucket, Key=self.prefix + name)
        file.write_bytes(stored["Body"].read())
        if re.fullmatch("[0-7]+", mode := stored["Metadata"].get("file-permissions", "")):
            # The sandbox itself has to read and replace the file.
            file.chmod(int(mode, 8) & 0o777 | 0o600)
        self._files[name], self._objects[name] = _stamp(file), etag

    def import_listing(self, paths: Collection[str] = ()) -> tuple[int, int]:
        """Imports the objects under these S3 URLs, or all objects. Returns how many succeeded and failed."""
        succeeded = failed = 0
        for name, etag in self._listing().items():
            wanted = not paths or f"s3://{self.bucket}/{self.prefix}{name}".startswith(tuple(paths))
            is_folder = not name or name.endswith("/")
            if not wanted or is_folder or self._objects.get(name) == etag:
                continue
            if _is_posix(name):
                self._download(name, etag)
                succeeded += 1
            else:
                failed += 1
        return succeeded, failed

    def import_changes(self, events: Collection[str]) -> None:
        """Imports the changes of these event types, as automatic import does."""
        listed = self._listing()
        for name, etag in listed.items():
            known = self._objects.get(name) or self._older_objects.get(name)
            if _is_posix(name) and ("CHANGED" if known else "NEW") in events and known != etag:
                self._download(name, etag)
        for name in set(self._objects) - set(listed) if "DELETED" in events else ():
            (self.folder / name).unlink(missing_ok=True)
            del self._files[name], self._objects[name]
            self._older_objects.pop(name, None)


def _is_posix(name: str) -> bool:
    return all(part not in ("", ".", "..") for part in name.split("/"))


def _stamp(file: Path) -> tuple[int, int]:
    status = file.stat()
    return status.st_size, status.st_mtime_ns
