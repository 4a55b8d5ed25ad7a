"""What the agent and a transfer worker send each other."""

from __future__ import annotations

import os
import stat
from collections.abc import Callable
from typing import NamedTuple

from gpuyard.node.transfer.stamps import FileChangedError, Stamp, stamp_of

CHECKSUM_HEADER = "x-amz-checksum-crc32"

# It is told, from any thread, of the bytes of files that have moved. A request that fails takes its bytes back.
OnMoved = Callable[[int], None]


class Route(NamedTuple):
    """The way to S3. An address is a host and a port, and `ca_bundle` is None without TLS."""

    address: tuple[str, int]
    ca_bundle: str | None
    proxy: tuple[str, int] | None
    proxy_headers: dict[str, str]


class Source(NamedTuple):
    """A range of one version of a file, which is sent as a request's body."""

    file: str
    stamp: Stamp
    inode: int
    start: int
    length: int

    def check(self, status: os.stat_result) -> None:
        """Raises FileChangedError unless `status` is that of this version."""
        if (stamp_of(status), status.st_ino) != (self.stamp, self.inode) or not stat.S_ISREG(status.st_mode):
            raise FileChangedError(f"{self.file} has changed")


class Target(NamedTuple):
    """A range of a file of `size` bytes, to which a response's body is written."""

    file: str
    size: int
    start: int
    length: int


class SignedRequest(NamedTuple):
    """An HTTP request that is ready to be sent. `path` includes the query."""

    route: Route
    method: str
    path: str
    headers: dict[str, str]
    body: bytes | Source
    target: Target | None


class Response(NamedTuple):
    """S3's answer. `checksum` is that of the Source that was sent, or else the one that S3 reports."""

    status: int
    etag: str
    checksum: str
    region: str
    body: bytes
    # The file's type and permissions in octal, if the object has them, as those that FSx exports do.
    file_mode: str = ""


class NetworkError(Exception):
    """A request got no complete answer, so it may succeed if it is sent again."""
