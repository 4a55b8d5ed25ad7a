"""Uploads a file so that S3 gets either the complete file, as it was when it was chosen, or nothing."""

from __future__ import annotations

import base64
import os
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from xml.sax.saxutils import escape

from botocore.exceptions import ClientError

from gpuyard.aws.clients import error_code
from gpuyard.node.transfer.endpoint import Request, xml_field
from gpuyard.node.transfer.messages import Response, Source
from gpuyard.node.transfer.parts import MAX_OBJECT_BYTES, is_one_part, part_ranges
from gpuyard.node.transfer.scheduler import Steps
from gpuyard.node.transfer.stamps import FileChangedError, Stamp


@dataclass(frozen=True)
class Upload:
    """A file that is to become an object, provided that it still matches `stamp` when its last byte has been read."""

    file: Path
    stamp: Stamp
    key: str
    metadata: Mapping[str, str] = field(default_factory=dict)


def checked_source(upload: Upload) -> Source:
    """Returns the whole file as a request's body. Raises if it has changed, or is too large for S3."""
    size, status = upload.stamp[0], _status_of(upload.file)
    source = Source(str(upload.file.absolute()), upload.stamp, status.st_ino, 0, size)
    source.check(status)
    if size > MAX_OBJECT_BYTES:
        raise ValueError(f"{upload.file} is larger than the 48.8 TiB that S3 allows. Save it as several files.")
    return source


def metadata_headers(metadata: Mapping[str, str]) -> dict[str, str]:
    headers = {f"x-amz-meta-{name}": value for name, value in metadata.items()}
    if not all(text.isascii() and text.isprintable() for pair in headers.items() for text in pair):
        raise ValueError(f"S3 takes only printable ASCII as metadata, and not {metadata!r}")
    return headers


def upload_steps(upload: Upload, unfinished: dict[str, str]) -> Steps:
    """Uploads the file. `unfinished` has the key of each multipart upload, by its id, until that is complete."""
    size, key = upload.stamp[0], upload.key
    source, headers = checked_source(upload), metadata_headers(upload.metadata)
    if is_one_part(size):
        (stored,) = yield [Request("PutObject", key, headers=headers, body=source)]
        return stored.etag

    headers["x-amz-checksum-algorithm"] = "CRC32"
    (created,) = yield [Request("CreateMultipartUpload", key, {"uploads": ""}, headers)]
    upload_id = xml_field(created.body, "UploadId")
    unfinished[upload_id] = key
    parts = yield (
        Request(
            "UploadPart",
            key,
            {"partNumber": str(number), "uploadId": upload_id},
            body=source._replace(start=start, length=length),
        )
        for number, (start, length) in enumerate(part_ranges(size), start=1)
    )
    source.check(_status_of(upload.file))
    etag = yield from completion_steps(key, upload_id, parts)
    del unfinished[upload_id]
    return etag


def abort_steps(upload_id: str, key: str) -> Steps:
    """Aborts a multipart upload, whose parts S3 would otherwise bill for."""
    yield [Request("AbortMultipartUpload", key, {"uploadId": upload_id})]
    return ""


def _status_of(file: Path) -> os.stat_result:
    try:
        return file.lstat()
    except (FileNotFoundError, NotADirectoryError):
        raise FileChangedError(f"{file} is gone") from None


def completion_steps(key: str, upload_id: str, parts: Sequence[Response]) -> Steps:
    """Completes a multipart upload, given the answers to all of its parts in order."""
    listed = "".join(
        f"<Part><PartNumber>{number}</PartNumber><ETag>{escape(part.etag)}</ETag>"
        f"<ChecksumCRC32>{part.checksum}</ChecksumCRC32></Part>"
        for number, part in enumerate(parts, start=1)
    )
    body = (
        f'<CompleteMultipartUpload xmlns="http://s3.amazonaws.com/doc/2006-03-01/">{listed}</CompleteMultipartUpload>'
    )
    try:
        (completed,) = yield [Request("CompleteMultipartUpload", key, {"uploadId": upload_id}, body=body.encode())]
    except ClientError as error:
        if error_code(error) != "NoSuchUpload":
            raise
        # An earlier try may have succeeded, and only its answer been lost. The object's checksum then is that of the
        # parts' checksums.
        (found,) = yield [Request("HeadObject", key, headers={"x-amz-checksum-mode": "ENABLED"})]
        crc = zlib.crc32(b"".join(base64.b64decode(part.checksum) for part in parts))
        if base64.b64decode(found.checksum.partition("-")[0]) != crc.to_bytes(4, "big"):
            raise
        return found.etag
    return xml_field(completed.body, "ETag")
