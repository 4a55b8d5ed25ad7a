"""The S3 calls that checkpoints need."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

from boto3.s3.transfer import TransferConfig
from botocore.exceptions import ClientError
from s3transfer.manager import TransferManager

from gpuyard.aws.clients import Aws
from gpuyard.node.transfer.objects import SAGEMAKER_MARKERS, StoredObject, list_objects
from gpuyard.node.transfer.transfers import Transfers

# Each object that gpuyard uploads names its file's version under this metadata key.
VERSION_KEY = "gpuyard-version"

_T = TypeVar("_T")
_THREADS = 32
_COPY_PART_BYTES = 128 * 2**20
_DELETIONS_PER_CALL = 1000


@dataclass(frozen=True)
class Copy:
    """A copy of an object that S3 is to make, provided that the source has this ETag."""

    source: str
    etag: str
    target: str
    version: str


def _exclude_annotations(params: dict[str, Any], **_: object) -> None:
    """Copying annotations would need permissions that nodes lack. A node's boto3 may be too old for the parameter."""
    params["headers"]["x-amz-object-annotation-directive"] = "EXCLUDE"


def _for_each(keys: Collection[str], call: Callable[[str], _T]) -> list[_T]:
    """Makes a call for each key, side by side. Most often there is one key, which is not worth a thread."""
    if len(keys) < 2:
        return list(map(call, keys))
    with ThreadPoolExecutor(_THREADS) as pool:
        return list(pool.map(call, keys))


class Bucket:
    """One bucket. A key that may not exist is found by listing, since S3 may deny a node's request to read it."""

    def __init__(self, aws: Aws, name: str) -> None:
        self._s3, self.name, self.transfers = aws.s3, name, Transfers(aws, name)

    def objects(self, prefix: str) -> dict[str, StoredObject]:
        return list_objects(self._s3, self.name, prefix)

    def markers(self, prefix: str) -> list[str]:
        """Returns the keys below a prefix that only mark a folder, as FSx writes them, or an upload of SageMaker's."""
        pages = self._s3.get_paginator("list_objects_v2").paginate(Bucket=self.name, Prefix=prefix)
        keys = (each["Key"] for page in pages for each in page.get("Contents", []))
        return [key for key in keys if key != prefix and key.endswith(("/", *SAGEMAKER_MARKERS))]

    def read(self, keys: Sequence[str]) -> list[str]:
        def read_one(key: str) -> str:
            return self._s3.get_object(Bucket=self.name, Key=key)["Body"].read().decode(errors="replace")

        return _for_each(keys, read_one)

    def write(self, texts: dict[str, str]) -> None:
        _for_each(texts, lambda key: self._s3.put_object(Bucket=self.name, Key=key, Body=texts[key].encode()))

    def versions(self, keys: Sequence[str]) -> list[str | None]:
        """Returns the version that each object names, or None for one that gpuyard's nodes have not uploaded."""
        heads = _for_each(keys, lambda key: self._s3.head_object(Bucket=self.name, Key=key))
        return [{k.lower(): v for k, v in head["Metadata"].items()}.get(VERSION_KEY) for head in heads]

    def copy(self, copies: Sequence[Copy]) -> None:
        config = TransferConfig(
            multipart_threshold=_COPY_PART_BYTES, multipart_chunksize=_COPY_PART_BYTES, max_concurrency=_THREADS
        )

        def options(each: Copy) -> dict[str, Any]:
            # Copying an object's tags would need permissions that nodes lack.
            replaced = {"MetadataDirective": "REPLACE", "TaggingDirective": "REPLACE"}
            return {"CopySourceIfMatch": each.etag, "Metadata": {VERSION_KEY: each.version}, **replaced}

        if copies:
            self._s3.meta.events.register("before-call.s3.CopyObject", _exclude_annotations, unique_id=__name__)
            with TransferManager(self._s3, config) as manager:
                started = [
                    manager.copy({"Bucket": self.name, "Key": each.source}, self.name, each.target, options(each))
                    for each in copies
                ]
                for future in started:
                    future.result()

    def delete(self, keys: Collection[str]) -> None:
        # The request for many keys is XML, which cannot carry control characters.
        for key in (key for key in keys if not key.isprintable()):
            self._s3.delete_object(Bucket=self.name, Key=key)
        named: list[Any] = [{"Key": key} for key in keys if key.isprintable()]
        for start in range(0, len(named), _DELETIONS_PER_CALL):
            batch = named[start : start + _DELETIONS_PER_CALL]
            response = self._s3.delete_objects(Bucket=self.name, Delete={"Objects": batch, "Quiet": True})
            for error in response.get("Errors", []):
                raise ClientError({"Error": {"Code": error["Code"], "Message": error["Message"]}}, "DeleteObjects")


class Documents:
    """The small JSON objects under one prefix. Each is downloaded again only if it has changed."""

    def __init__(self, bucket: Bucket, prefix: str) -> None:
        self._bucket, self.prefix = bucket, prefix
        self._texts: dict[str, tuple[str, str]] = {}

    def read(
        self, wanted: Collection[str] | None = None, listed: dict[str, StoredObject] | None = None
    ) -> dict[str, str]:
        """Returns the texts by name: all of them, or those of `wanted` that exist. `listed` saves the listing."""
        listed = self._bucket.objects(self.prefix) if listed is None else listed
        self._texts = {
            name: each for name, each in self._texts.items() if name in listed and listed[name].etag == each[0]
        }
        names = [name for name in listed if wanted is None or name in wanted]
        if missing := [name for name in names if name not in self._texts]:
            texts = self._bucket.read([self.prefix + name for name in missing])
            self._texts |= {name: (listed[name].etag, text) for name, text in zip(missing, texts, strict=True)}
        return {name: self._texts[name][1] for name in names}
