"""Watches for one attempt's checkpoints on a background thread, and reports when they are saved."""

from __future__ import annotations

import contextlib
import threading
import time
from pathlib import Path

from gpuyard.node.checkpoints.complete_files import newest_checkpoint
from gpuyard.node.checkpoints.files import regular_files
from gpuyard.node.system import System
from gpuyard.util.clock import Clock
from gpuyard.util.durations import MINUTE

# The pause between scans is this many times the length of a scan, so that a folder of many files is scanned less often.
SCAN_SHARE = 300
# After this long the attempt stops waiting for a file system that hangs. What Lustre has accepted is not lost by that.
_LUSTRE_TIMEOUT = 10 * MINUTE


class Saver:
    """The saver for Lustre, which exports files by itself. `MirrorSaver` extends it for a cluster without Lustre.

    On Lustre every node sees the same files, so only a few nodes need to watch. The others pass no `folder`.
    """

    def __init__(self, system: System, clock: Clock, folder: Path | None, started_at: float) -> None:
        self._system, self._clock, self._folder, self._started_at = system, clock, folder, started_at
        self._ended, self._closed = threading.Event(), threading.Event()
        self._orderly = self._all_zero = False
        self.saved = threading.Event()
        self.checkpointed = False
        # If a checkpoint was lost, the one before it must not be deleted.
        self.lost_a_checkpoint = False
        # When the last checkpoint was written, and up to when all files are saved, both by the system clock.
        self.written_at = self.saved_through = 0.0
        self.problem = ""

    def start(self) -> None:
        threading.Thread(target=self._watch, daemon=True).start()

    def before_signal(self) -> None:
        """Is called just before the ranks are signalled. On Lustre it does nothing, since files stay as written."""

    def finish(self, *, orderly: bool, all_zero: bool = False) -> None:
        """Tells the saver that the ranks have ended. `saved` is set once their last files are safe."""
        if not self._ended.is_set():
            self._orderly, self._all_zero = orderly, all_zero
            self._ended.set()
            self._on_end()

    def _on_end(self) -> None:
        timer = threading.Timer(_LUSTRE_TIMEOUT / self._clock.pace, self.saved.set)
        timer.daemon = True
        timer.start()

    def note_all_saved_through(self, moment: float) -> None:
        """Notes up to when every node has saved. On Lustre it does nothing, since all nodes see a deletion at once."""

    def close(self) -> None:
        self._closed.set()
        self._ended.set()

    def _watch(self) -> None:
        pause = 0.0
        while not self.saved.is_set():
            ended, began = self._ended.wait(max(MINUTE / self._clock.pace, pause)), time.monotonic()
            with contextlib.suppress(OSError):
                self.written_at = newest_checkpoint(regular_files(self._folder)) if self._folder else 0
            self.checkpointed |= self.written_at > self._started_at
            pause = (time.monotonic() - began) * SCAN_SHARE
            if ended:
                self._system.succeeds("sync", timeout=5 * MINUTE)
                self.saved.set()
