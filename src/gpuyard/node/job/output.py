"""Sends an attempt's output to CloudWatch Logs."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from pathlib import Path

from botocore.exceptions import BotoCoreError, ClientError

from gpuyard.node.log import LogStream

_SHIP_SECONDS = 5
# PutLogEvents accepts 10,000 events and 1 MiB, and counts 26 extra bytes for each event.
_BATCH_BYTES, _BATCH_LINES = 250_000, 10_000
_DRAIN_SECONDS = 60


class OutputShipper:
    """Sends a file's new lines every few seconds. After a restart of the agent it continues where it left off."""

    def __init__(self, stream: LogStream, file: Path) -> None:
        self._stream, self._file, self._offset_file = stream, file, file.with_name("shipped")
        self._offset = 0
        with contextlib.suppress(FileNotFoundError, ValueError):
            self._offset = int(self._offset_file.read_text())
        self._ending = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def drain(self) -> None:
        """Sends the remaining lines and stops. It waits a minute at most, because a job must not wait for its log."""
        self._ending.set()
        self._thread.join(_DRAIN_SECONDS)

    def _run(self) -> None:
        problem, failures_at_end = "", 0
        while failures_at_end < 5:
            ending = self._ending.wait(_SHIP_SECONDS)
            try:
                while self._ship():
                    pass
            except (BotoCoreError, ClientError, OSError) as error:
                if str(error) != problem:
                    print(f"cannot send the job's output, and will try again: {error}", file=sys.stderr, flush=True)
                problem, failures_at_end = str(error), failures_at_end + ending
                time.sleep(1)
            else:
                if ending:
                    return

    def _ship(self) -> bool:
        """Sends one batch, and returns whether there was anything to send."""
        with self._file.open("rb") as file:
            file.seek(self._offset)
            *lines, rest = file.read(_BATCH_BYTES).split(b"\n", _BATCH_LINES)
        if not lines and len(rest) < _BATCH_BYTES:
            return False
        # Events carry the time of sending and not of writing, because `logs -f` looks back only a short time.
        now = int(time.time() * 1000)
        self._stream.put([(now, line.decode(errors="replace") or " ") for line in lines or [rest]])
        self._offset += sum(len(line) + 1 for line in lines) or len(rest)
        self._offset_file.write_text(str(self._offset))
        return True
