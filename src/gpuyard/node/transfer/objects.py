"""Lists the objects under an S3 prefix that can become files in a folder."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

# SageMaker writes marker objects with these suffixes beside the files that it uploads.
SAGEMAKER_MARKERS = (".sagemaker-uploading", ".sagemaker-uploaded")


@dataclass(frozen=True)
class StoredObject:
    """An object, as S3 lists it. `stored_at` is in seconds since the epoch."""

    size: int
    etag: str
    stored_at: float


def stays_in_folder(name: str) -> bool:
    """Returns whether a key, less its prefix, names a file inside a folder, and no other key names the same file."""
    return all(part not in ("", ".", "..") for part in name.split("/"))


def list_objects(s3: S3Client, bucket: str, prefix: str) -> dict[str, StoredObject]:
    """Returns the objects by their keys without the prefix.

    Keys are skipped if they only mark a folder or an upload, or would lead out of a local folder.
    """
    objects = {}
    for page in s3.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix):
        for each in page.get("Contents", []):
            name = each["Key"].removeprefix(prefix)
            if stays_in_folder(name) and not name.endswith(SAGEMAKER_MARKERS):
                objects[name] = StoredObject(each["Size"], each["ETag"], each["LastModified"].timestamp())
    return objects
