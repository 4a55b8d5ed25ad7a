"""A connection to S3 that streams ranges of files, and holds only a small piece of one at a time."""

from __future__ import annotations

import base64
import contextlib
import errno
import os
import threading
import zlib
from collections.abc import Generator, Mapping

from gpuyard.node.transfer.http_stream import HttpStream, request_head
from gpuyard.node.transfer.messages import (
    CHECKSUM_HEADER,
    NetworkError,
    OnMoved,
    Response,
    Route,
    SignedRequest,
    Source,
    Target,
)
from gpuyard.node.transfer.stamps import FileChangedError

CHUNK_BYTES = 256 * 1024


def _trailer(checksum: str) -> bytes:
    return f"0\r\n{CHECKSUM_HEADER}:{checksum}\r\n\r\n".encode()


def _checksum_text(crc: int) -> str:
    return base64.b64encode(crc.to_bytes(4, "big")).decode()


def _encoded_length(length: int) -> int:
    """Returns the length of a body in S3's aws-chunked encoding, which lets the checksum follow the data."""
    full, rest = divmod(length, CHUNK_BYTES)
    framing = full * len(f"{CHUNK_BYTES:x}\r\n\r\n") + (len(f"{rest:x}\r\n\r\n") if rest else 0)
    return length + framing + len(_trailer(_checksum_text(0)))


def _open_source(source: Source) -> int:
    try:
        return os.open(source.file, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
            raise FileChangedError(f"{source.file} is gone") from None
        raise


class S3Connection:
    """One thread's connection, which is opened when needed and kept alive. `timeout` limits a silence, in seconds."""

    def __init__(self, timeout: float, on_moved: OnMoved | None = None) -> None:
        self._timeout, self._is_interrupted, self._checksum = timeout, False, ""
        self._on_moved, self._moved = on_moved, 0
        self._stream: HttpStream | None = None
        # A socket must not be interrupted as it closes, since its descriptor may be given to another at once.
        self._closing = threading.Lock()

    def exchange(self, request: SignedRequest) -> Response:
        """Sends the request and reads the answer."""
        has_succeeded, is_reusable, body, self._checksum, self._moved = False, False, b"", "", 0
        try:
            stream = self._connect(request.route)
            try:
                self._send(stream, request)
            except NetworkError as error:
                # S3 closes the connection when it refuses a request early, and its answer says why.
                if isinstance(error.__cause__, TimeoutError):
                    raise
            status, headers = stream.read_head()
            if request.target and status in (200, 206):
                self._receive(stream, headers, request.target)
            elif request.method != "HEAD":
                body = stream.read_text(headers)
            has_succeeded = status < 300
            is_reusable = has_succeeded and headers.get("connection", "").lower() != "close"
        finally:
            if not has_succeeded:
                self._count(-self._moved)
            if not is_reusable:
                self.close()
        checksum = self._checksum or headers.get(CHECKSUM_HEADER, "")
        region, file_mode = headers.get("x-amz-bucket-region", ""), headers.get("x-amz-meta-file-permissions", "")
        return Response(status, headers.get("etag", ""), checksum, region, body, file_mode)

    def _count(self, moved: int) -> None:
        if self._on_moved:
            self._moved += moved
            self._on_moved(moved)

    def interrupt(self) -> None:
        """Makes the current exchange and all later ones fail. Any thread may call this."""
        self._is_interrupted = True
        with self._closing:
            if self._stream:
                self._stream.interrupt()

    def close(self) -> None:
        with self._closing:
            if self._stream:
                self._stream.close()
            self._stream = None

    def _check_interrupted(self) -> None:
        if self._is_interrupted:
            raise NetworkError("the transfer was stopped")

    def _connect(self, route: Route) -> HttpStream:
        self._check_interrupted()
        if not self._stream or self._stream.route != route:
            self.close()
            self._stream = HttpStream(route, self._timeout)
            self._check_interrupted()
        return self._stream

    def _send(self, stream: HttpStream, request: SignedRequest) -> None:
        route, method, target, headers, body, _ = request
        if route.proxy and not route.ca_bundle:
            target, headers = f"http://{headers['Host']}{target}", headers | route.proxy_headers
        if method in ("PUT", "POST"):
            length = _encoded_length(body.length) if isinstance(body, Source) else len(body)
            headers = headers | {"Content-Length": str(length)}
        head = request_head(method, target, headers)
        if isinstance(body, Source):
            with contextlib.closing(self._chunks(body)) as chunks:
                stream.send(head + next(chunks))
                for chunk in chunks:
                    stream.send(chunk)
        else:
            stream.send(head + body)

    def _chunks(self, source: Source) -> Generator[bytes, None, None]:
        """Yields the body. It ends early, so that S3 discards it, unless every byte is from the right version."""
        descriptor, crc = _open_source(source), 0
        try:
            position, end = source.start, source.start + source.length
            while True:
                length = min(CHUNK_BYTES, end - position)
                chunk = os.pread(descriptor, length, position)
                source.check(os.fstat(descriptor))
                if len(chunk) != length:
                    raise FileChangedError(f"{source.file} has become shorter")
                position, crc = position + length, zlib.crc32(chunk, crc)
                self._count(length)
                chunk = b"%x\r\n%b\r\n" % (length, chunk) if chunk else b""
                if position == end:
                    self._checksum = _checksum_text(crc)
                    yield chunk + _trailer(self._checksum)
                    return
                yield chunk
        finally:
            os.close(descriptor)

    def _receive(self, stream: HttpStream, headers: Mapping[str, str], target: Target) -> None:
        position, end = target.start, target.start + target.length
        is_whole = target.length == target.size
        expected = str(target.length), None if is_whole else f"bytes {position}-{end - 1}/{target.size}"
        if (found := (headers.get("content-length"), headers.get("content-range"))) != expected:
            raise ValueError(f"the object is not {target.size:,} bytes long: S3 sent {found[1] or found[0]}")
        self._check_interrupted()
        flags = os.O_WRONLY | os.O_NOFOLLOW | (os.O_CREAT | os.O_TRUNC if is_whole else 0)
        descriptor = os.open(target.file, flags, 0o666)
        try:
            buffer = memoryview(bytearray(min(CHUNK_BYTES, target.length)))
            while position < end:
                stream.read_into(data := buffer[: end - position])
                self._check_interrupted()
                self._count(len(data))
                while data:
                    written = os.pwrite(descriptor, data, position)
                    position, data = position + written, data[written:]
        finally:
            os.close(descriptor)
