"""Tells from an object's ETag whether a local file has the same content."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from pathlib import Path

from gpuyard.node.transfer.messages import OnMoved
from gpuyard.node.transfer.parts import part_ranges
from gpuyard.operations.files.steps import parts_of

_CHUNK_BYTES = 2**20


def has_etag(file: Path, size: int, etag: str, on_read: OnMoved) -> bool:
    """Returns whether the file's content is that of an object of this size. A no can also mean that it is unknown.

    An ETag is the MD5 of the content, or that of the MD5s of the parts followed by their number. This knows how `cp`,
    the AWS CLI and the nodes divide a file. With SSE-KMS an ETag is no MD5, and never matches.
    """
    expected, _, parts = etag.strip('"').partition("-")
    if not parts:
        return _digests(file, [size], on_read)[0].hex() == expected
    layouts = {tuple(length for _, length in ranges) for ranges in (parts_of(size), part_ranges(size))}
    return any(
        hashlib.md5(b"".join(_digests(file, lengths, on_read)), usedforsecurity=False).hexdigest() == expected
        for lengths in layouts
        if str(len(lengths)) == parts
    )


def _digests(file: Path, lengths: Iterable[int], on_read: OnMoved) -> list[bytes]:
    digests = []
    with file.open("rb") as stream:
        for length in lengths:
            md5, left = hashlib.md5(usedforsecurity=False), length
            while chunk := stream.read(min(left, _CHUNK_BYTES)):
                md5.update(chunk)
                left -= len(chunk)
                on_read(len(chunk))
            digests.append(md5.digest())
    return digests
