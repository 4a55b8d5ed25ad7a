"""Reads a job's output."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Protocol

from gpuyard.aws.clients import Aws

# Each read overlaps the last, because one node's lines can arrive after another node's later lines.
_LOOK_BACK_MS = 30_000


class LogReader(Protocol):
    """Reads one job's output, a part at a time."""

    def new_lines(self) -> Iterator[str]:
        """Yields the lines that no earlier call has returned."""


class CloudWatchLogReader:
    """Reads the streams of a log group whose names start with a prefix."""

    def __init__(self, aws: Aws, group: str, prefix: str, since: float = 0) -> None:
        self._aws, self._group, self._prefix = aws, group, prefix
        self._from_ms = int(since * 1000)
        self._seen: dict[str, int] = {}

    def new_lines(self) -> Iterator[str]:
        pages = self._aws.logs.get_paginator("filter_log_events").paginate(
            logGroupName=self._group, logStreamNamePrefix=self._prefix, startTime=self._from_ms
        )
        try:
            for page in pages:
                for event in (event for event in page["events"] if event["eventId"] not in self._seen):
                    self._seen[event["eventId"]] = event["timestamp"]
                    yield event["message"]
                # Old event ids are dropped after every page, or reading weeks of output would keep them all in memory.
                self._from_ms = max(self._from_ms, max(self._seen.values(), default=0) - _LOOK_BACK_MS)
                self._seen = {event: at for event, at in self._seen.items() if at >= self._from_ms}
        except self._aws.logs.exceptions.ResourceNotFoundException:
            return
