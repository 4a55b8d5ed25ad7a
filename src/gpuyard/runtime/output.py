"""Collects the output of a job's processes in the node's output file."""

from __future__ import annotations

import codecs
import contextlib
import os
import re
import select
import subprocess
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from gpuyard.runtime import output_file
from gpuyard.runtime.contract import GPUYARD_LINE_PREFIX
from gpuyard.runtime.flood import FloodLimit
from gpuyard.runtime.masking import Secrets
from gpuyard.runtime.plan import ACTIVITY, OUTPUT, OVER_TCP, Plan
from gpuyard.runtime.screen import LONGEST_LINE, Screen

LAST_LINES = output_file.LAST_LINES
OWN_LABEL = GPUYARD_LINE_PREFIX.strip()
_FALLBACK = re.compile(r"NCCL INFO.*(using network socket|selected provider is (?!efa))", re.IGNORECASE)
_TCP_WARNING = "WARNING: NCCL runs over TCP, not EFA, and is many times slower"


class Output:
    """Appends one process's lines to the node's output file: labelled, without secrets, thinned and limited."""

    def __init__(self, folder: Path, plan: Plan, label: str) -> None:
        self._folder, self._label = folder, label
        (folder / OUTPUT).touch()
        self._secrets = Secrets([os.environ.get(name, "") for name in plan.secrets])
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._screen = Screen(self._secrets)
        self._limit = FloodLimit(label, time.monotonic())
        # Unless the user set NCCL_DEBUG, NCCL's report is enabled only to see which network it uses, and is hidden.
        self._expects_efa = plan.efa and plan.nodes > 1
        self._hides_nccl = self._expects_efa and "NCCL_DEBUG" not in plan.variables
        self._touched_at = 0.0
        self._unwritten_lines = 0
        self.last_lines: deque[str] = deque(maxlen=LAST_LINES)
        self.last_at = 0.0

    def feed(self, data: bytes) -> None:
        """Takes the next bytes of a process's output, and writes the lines that they complete."""
        self.last_at = time.time()
        if self.last_at - self._touched_at > 1:
            self._touched_at = self.last_at
            with contextlib.suppress(OSError):
                (self._folder / ACTIVITY).touch()
        self._write_limited(self._screen.feed(self._decoder.decode(data), time.monotonic()))

    def pause(self) -> None:
        """Is called while the process prints nothing, and writes what has been held back for long enough."""
        self._write_limited(self._screen.pause(time.monotonic()))

    def finish(self) -> None:
        """Writes all that is held back: a last line without a newline, the bars' final state and a flood's end."""
        rest = self._screen.feed(self._decoder.decode(b"", final=True), time.monotonic())
        self._write_limited(rest + self._screen.finish())
        self._append(self._limit.release())

    def write(self, line: str) -> None:
        """Writes a message of gpuyard's own, which no limit holds back."""
        self._append([*self._limit.release(), *self._labelled(line.split("\n"))])

    def warn_of_tcp(self, evidence: str) -> None:
        """Warns that NCCL does not use EFA, once for each node, and leaves the file OVER_TCP for the agent."""
        if not (self._folder / OVER_TCP).exists():
            (self._folder / OVER_TCP).touch()
            self._append([f"{OWN_LABEL} {_TCP_WARNING} ({evidence})\n".encode()])

    def _write_limited(self, lines: Iterable[str]) -> None:
        self._append(self._limit.admit(self._labelled(lines), time.monotonic()))

    def _labelled(self, lines: Iterable[str]) -> Iterator[bytes]:
        """Yields the lines as the file is to have them, and remembers the last ones."""
        for line in map(self._secrets.mask, lines):
            if self._expects_efa and _FALLBACK.search(line):
                self.warn_of_tcp(line.partition("NCCL INFO")[2].strip())
            if self._hides_nccl and " NCCL INFO " in line:
                continue
            if line.strip():
                self.last_lines.append(line[: output_file.LONGEST_LAST_LINE])
            for start in range(0, len(line) or 1, LONGEST_LINE):
                yield f"{self._label} {line[start : start + LONGEST_LINE]}\n".encode(errors="replace")

    def _append(self, lines: list[bytes]) -> None:
        if not lines:
            return
        notices = []
        if self._unwritten_lines:
            # The newline ends a line of which the disk took only a part.
            notice = f"warning: up to {self._unwritten_lines:,} lines of {self._label} could not be written to the disk"
            notices = [f"\n{OWN_LABEL} {notice}\n".encode()]
        try:
            output_file.append(self._folder / OUTPUT, notices + lines)
            self._unwritten_lines = 0
        except OSError:
            # A full disk must not end a job whose checkpoints go to another.
            self._unwritten_lines += len(lines)


def follow(process: subprocess.Popen[bytes], output: Output, while_running: Callable[[], None] = lambda: None) -> None:
    """Copies a process's output until the process ends. The pipe may stay open longer, if a child has inherited it."""
    assert process.stdout is not None
    pipe, ended_at = process.stdout.fileno(), None
    while True:
        if ended_at is None and process.poll() is not None:
            ended_at = time.monotonic()
        if ended_at is None:
            while_running()
        data = os.read(pipe, 65536) if select.select([pipe], [], [], 0.2 if ended_at is None else 0)[0] else None
        if data:
            output.feed(data)
        else:
            output.pause()
        if ended_at is not None and (not data or time.monotonic() - ended_at > 1):
            output.finish()
            return
        if data == b"":
            time.sleep(0.02)


def start(command: list[str], folder: str, *, own_group: bool = False) -> subprocess.Popen[bytes]:
    """Starts a process whose output is to be followed. A Python prints UTF-8 there, whatever the locale."""
    variables = {"PYTHONIOENCODING": "utf-8:surrogateescape", **os.environ}
    return subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        cwd=folder,
        env=variables,
        start_new_session=own_group,
    )
