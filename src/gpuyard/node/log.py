"""Writes to the node's streams in CloudWatch Logs."""

from __future__ import annotations

import sys
import threading
import time
from collections import deque
from collections.abc import Sequence
from itertools import islice

from botocore.exceptions import BotoCoreError, ClientError

from gpuyard.aws.clients import Aws, error_code

_KEPT_LINES = 10_000
_LONGEST_LINE = 2000
# Even at four bytes a character, a batch stays under the 1 MiB that PutLogEvents allows.
_BATCH_LINES = 120
# A batch may span 24 hours, and must be in order.
_BATCH_SPAN_MS = 23 * 3600 * 1000


class LogStream:
    """A CloudWatch Logs stream, which is created on the first write."""

    def __init__(self, aws: Aws, group: str, stream: str) -> None:
        self._aws, self._group, self._stream = aws, group, stream
        self._exists = False

    def put(self, events: Sequence[tuple[int, str]]) -> None:
        """Sends one batch of events. Each is a time in milliseconds and a line."""
        if not self._exists:
            try:
                self._aws.logs.create_log_stream(logGroupName=self._group, logStreamName=self._stream)
            except ClientError as error:
                if error_code(error) != "ResourceAlreadyExistsException":
                    raise
            self._exists = True
        self._aws.logs.put_log_events(
            logGroupName=self._group,
            logStreamName=self._stream,
            logEvents=[{"timestamp": at, "message": line} for at, line in events],
        )


class NodeLog:
    """A log that writes to the journal at once, and to CloudWatch Logs as soon as that can be reached."""

    def __init__(self, aws: Aws, group: str, stream: str) -> None:
        self._stream = LogStream(aws, group, stream)
        self._unsent: deque[tuple[int, str]] = deque(maxlen=_KEPT_LINES)
        self._lock = threading.Lock()

    def write(self, *lines: str) -> None:
        for line in filter(str.strip, lines):
            print(line, file=sys.stderr, flush=True)
            latest = self._unsent[-1][0] if self._unsent else 0
            self._unsent.append((max(int(time.time() * 1000), latest), line[:_LONGEST_LINE]))
        self.flush()

    def flush(self) -> bool:
        """Tries to send the waiting lines, and returns whether all of them have been sent."""
        try:
            with self._lock:
                while self._unsent:
                    self._send_batch()
        except (BotoCoreError, ClientError) as error:
            print(f"cannot reach CloudWatch Logs: {error}", file=sys.stderr, flush=True)
        return not self._unsent

    def _send_batch(self) -> None:
        latest = self._unsent[0][0] + _BATCH_SPAN_MS
        batch = [(at, line) for at, line in islice(self._unsent, _BATCH_LINES) if at <= latest]
        self._stream.put(batch)
        for _ in batch:
            self._unsent.popleft()
