"""The requests that move one large file in parts, leaving out those that an earlier run has moved."""

from __future__ import annotations

import functools
import os
import secrets
from collections.abc import Callable, Iterator
from pathlib import Path

from botocore.exceptions import ClientError
from s3transfer.utils import ChunksizeAdjuster

from gpuyard.aws.clients import error_code
from gpuyard.node.transfer.endpoint import Request, xml_field
from gpuyard.node.transfer.messages import Response, Target
from gpuyard.node.transfer.scheduler import Steps
from gpuyard.node.transfer.upload import Upload, checked_source, completion_steps, metadata_headers
from gpuyard.operations.files.cluster_files import Item
from gpuyard.operations.files.journal import Journal, Unfinished

# An interruption loses the parts that are under way, so they are small. The AWS CLI's have the same size.
PART_BYTES = 8 * 2**20


def parts_of(size: int) -> list[tuple[int, int]]:
    """Returns the start and the length of each part."""
    length = ChunksizeAdjuster(min_size=PART_BYTES).adjust_chunksize(PART_BYTES, size)
    return [(start, min(length, size - start)) for start in range(0, size, length)]


def bytes_done(size: int, unfinished: Unfinished | None) -> int:
    """Returns how much of a file an earlier run has moved."""
    return size - sum(length for _, _, length in _missing(size, unfinished)) if unfinished else 0


def _missing(size: int, unfinished: Unfinished) -> Iterator[tuple[int, int, int]]:
    """Yields the number, the start and the length of each part that has yet to be moved."""
    return ((number, *part) for number, part in enumerate(parts_of(size), start=1) if number not in unfinished.parts)


def flush_to_disk(file: Path) -> None:
    """Returns once a file's bytes would survive a power cut. Until then, nothing may say that they have arrived."""
    descriptor = os.open(file, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def download_in_parts(name: str, item: Item, staging: Path, journal: Journal) -> Steps:
    """Downloads an object into `staging`, and returns the file's name. The journal has no other version of it."""
    size = item.size or 0
    if (unfinished := journal.unfinished.get(name)) is None:
        (staging / (handle := secrets.token_hex(8))).touch(exist_ok=False)
        unfinished = journal.begin(name, item.version, handle)
    file = staging / unfinished.handle

    def arrived(number: int, _: Response) -> None:
        flush_to_disk(file)
        journal.add_part(name, number)

    if requests := [
        Request(
            "GetObject",
            item.key,
            headers={"If-Match": item.etag, "Range": f"bytes={start}-{start + length - 1}"},
            target=Target(str(file), size, start, length),
            on_success=functools.partial(arrived, number),
        )
        for number, start, length in _missing(size, unfinished)
    ]:
        yield requests
    return unfinished.handle


def upload_in_parts(name: str, upload: Upload, version: str, journal: Journal, on_lost: Callable[[], None]) -> Steps:
    """Uploads a file, and returns the object's ETag. The journal has no upload of another version of it.

    `on_lost` is called if S3 no longer has the parts of the earlier run.
    """
    if earlier := journal.unfinished.get(name):
        try:
            return (yield from _remaining_steps(name, upload, earlier, journal))
        except ClientError as error:
            # A lifecycle rule has aborted the upload. The 404 is that of the search for its object.
            if error_code(error) not in ("NoSuchUpload", "404"):
                raise
            on_lost()
            journal.end(name)
    checked_source(upload)
    headers = metadata_headers(upload.metadata) | {"x-amz-checksum-algorithm": "CRC32"}
    (created,) = yield [Request("CreateMultipartUpload", upload.key, {"uploads": ""}, headers)]
    unfinished = journal.begin(name, version, xml_field(created.body, "UploadId"))
    return (yield from _remaining_steps(name, upload, unfinished, journal))


def _remaining_steps(name: str, upload: Upload, unfinished: Unfinished, journal: Journal) -> Steps:
    source = checked_source(upload)

    def arrived(number: int, response: Response) -> None:
        journal.add_part(name, number, response.etag, response.checksum)

    if requests := [
        Request(
            "UploadPart",
            upload.key,
            {"partNumber": str(number), "uploadId": unfinished.handle},
            body=source._replace(start=start, length=length),
            on_success=functools.partial(arrived, number),
        )
        for number, start, length in _missing(source.length, unfinished)
    ]:
        yield requests
    checked_source(upload)
    parts = [Response(200, etag, checksum, "", b"") for _, (etag, checksum) in sorted(unfinished.parts.items())]
    etag = yield from completion_steps(upload.key, unfinished.handle, parts)
    journal.end(name)
    return etag
