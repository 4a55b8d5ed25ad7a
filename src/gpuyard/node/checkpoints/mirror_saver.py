"""Without Lustre: uploads an attempt's whole files as they appear, and passes its deletions on."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from gpuyard.node.checkpoints.complete_files import Batch, WholeFiles, marker_of
from gpuyard.node.checkpoints.mirror import SKEW_SECONDS, Mirror
from gpuyard.node.checkpoints.saving import SCAN_SHARE, Saver
from gpuyard.node.checkpoints.upload import FileChangedError
from gpuyard.node.sensors import SAVING_FOLDER
from gpuyard.node.system import System
from gpuyard.runtime.contract import TEMPORARY_SUFFIXES, is_checkpoint
from gpuyard.util.clock import Clock
from gpuyard.util.durations import HOUR, MINUTE

# A rank that has died in a file is known to have by then.
_PROVING_SECONDS = 1
_SHORTEST_ROUND_SECONDS, _LONGEST_ROUND_SECONDS = 2, 20
_RETRY_SECONDS = 5
_WRITERS_TIMEOUT = 10 * MINUTE
_PROBLEM_SHOWN_AFTER = MINUTE
# After this an upload that keeps failing no longer holds the pool up; its alert has long been sent.
_HOLDS_POOL_FOR = 4 * HOUR


@dataclass(frozen=True)
class MirrorTerms:
    deletions: bool
    # Whether no rank here has been cut off so far.
    is_sound: Callable[[], bool]
    warn: Callable[[str], None]
    # A file of this attempt's, by which a restarted agent knows that a checkpoint was set aside.
    loss_note: Path


class MirrorSaver(Saver):
    def __init__(self, system: System, clock: Clock, mirror: Mirror, started_at: float, terms: MirrorTerms) -> None:
        super().__init__(system, clock, mirror.folder, started_at)
        self._mirror, self._terms, self._files = mirror, terms, WholeFiles(mirror, terms.warn)
        self.lost_a_checkpoint = terms.loss_note.exists()
        self._batch = Batch(0, {})
        self._has_batch, self._hurry = threading.Event(), threading.Event()
        self._all_saved_through = 0.0
        self._failing_since: float | None = None
        self._scan_error: OSError | None = None
        self._uploading = False
        self._marker = system.path(SAVING_FOLDER) / "checkpoints"
        self._uploader = threading.Thread(target=self._upload_batches, daemon=True)

    def start(self) -> None:
        super().start()
        self._uploader.start()

    def _on_end(self) -> None:
        """These files are nowhere else, so they take as long as they take."""
        self._hurry.set()

    def before_signal(self) -> None:
        with contextlib.suppress(OSError):
            self._files.before_signal(self._terms.is_sound)
        # The node may have only two minutes left.
        self._hurry.set()

    def others_saved_through(self, moment: float) -> None:
        self._all_saved_through = max(self._all_saved_through, moment)

    def close(self) -> None:
        super().close()
        self._hurry.set()
        self._has_batch.set()
        self._uploader.join()
        self._files.close()
        self._marker.unlink(missing_ok=True)

    def _watch(self) -> None:
        while not self._ended.is_set():
            # In CPU time, or one stall of the disk would put the next scan off for long.
            began = time.thread_time()
            candidates = self._scanning(self._files.candidates)
            self.written_at = self._files.written_at
            spare = (time.thread_time() - began) * SCAN_SHARE
            if not self._ended.wait(_PROVING_SECONDS):
                self._hand_over(self._proved(candidates or Batch(0, {})))
                self._show_activity()
                self._hurry.wait(min(max(spare, _SHORTEST_ROUND_SECONDS), _LONGEST_ROUND_SECONDS) - _PROVING_SECONDS)
        while not self._closed.is_set():
            if not self._batch.last and (last := self._scanning(self._last_batch)):
                self._hand_over(last)
            self._show_activity()
            self._closed.wait(_PROVING_SECONDS)

    def _scanning(self, make: Callable[[], Batch]) -> Batch | None:
        try:
            batch, self._scan_error = make(), None
        except OSError as error:
            batch, self._scan_error = None, error
        return batch

    def _proved(self, candidates: Batch) -> Batch:
        return candidates if self._terms.is_sound() else self._files.despite_a_dead_rank(candidates, self._batch.whole)

    def _last_batch(self) -> Batch:
        give_up_at = self._clock.monotonic() + _WRITERS_TIMEOUT
        # A rank that has ended in good order may have left a child to finish its checkpoint.
        was_writing = False
        while self._orderly and self._clock.monotonic() < give_up_at:
            is_writing = bool(self._files.still_open(self._files.unsent()))
            # It gets one more turn to rename the file, or to begin the next.
            if not (is_writing or was_writing):
                break
            was_writing = is_writing
            time.sleep(_PROVING_SECONDS)
        return self._files.last_batch(self._batch.whole, orderly=self._orderly, all_zero=self._all_zero)

    def _hand_over(self, batch: Batch) -> None:
        self._batch = batch
        self._has_batch.set()

    def _show_activity(self) -> None:
        failing_for = 0 if self._failing_since is None else self._clock.monotonic() - self._failing_since
        with contextlib.suppress(OSError):
            if (self._uploading or self._failing_since is not None) and failing_for < _HOLDS_POOL_FOR:
                self._marker.touch()
            else:
                self._marker.unlink(missing_ok=True)

    def _upload_batches(self) -> None:
        while not self._closed.is_set():
            self._has_batch.wait(_RETRY_SECONDS)
            self._has_batch.clear()
            try:
                self._send(self._batch)
                if error := self._scan_error:
                    raise error
                self._failing_since, self.problem = None, ""
            except Exception as failure:
                self._failing_since = self._failing_since or self._clock.monotonic()
                if self._clock.monotonic() - self._failing_since >= _PROBLEM_SHOWN_AFTER:
                    self.problem = f"checkpoints cannot be uploaded: {failure}"[:300]
                self._closed.wait(_RETRY_SECONDS)
            self._uploading = False
        # Where uploading was given up, the next job on this node must not find them.
        with contextlib.suppress(OSError):
            left = frozenset(name for name in self._batch.torn if (self._mirror.folder / name).exists())
            self._take_out(left, self._mirror.set_aside_later)
        with contextlib.suppress(Exception):
            self._pass_on_deletions()
            self._mirror.save_ledger()

    def _send(self, batch: Batch) -> None:
        missed = self._upload(batch)
        if batch.last and (missed or any(map(is_checkpoint, batch.torn))):
            self.lost_a_checkpoint = True
            with contextlib.suppress(OSError):
                self._terms.loss_note.touch()
        self._take_out(batch.torn, self._mirror.set_aside)
        self._mirror.set_aside_what_waits()
        if not (missed or self.lost_a_checkpoint):
            self.saved_through = max(self.saved_through, batch.through)
        if batch.last:
            self.saved.set()
        self._pass_on_deletions()

    def _take_out(self, torn: frozenset[str], set_aside: Callable[[str], None]) -> None:
        for name in torn:
            with contextlib.suppress(FileChangedError, FileNotFoundError):
                self._mirror.discard(name) if name.endswith(TEMPORARY_SUFFIXES) else set_aside(name)

    def _upload(self, batch: Batch) -> bool:
        """Returns whether a checkpoint has changed before it could be uploaded."""
        copies, missed, problem, held = self._mirror.copies, False, None, set[str | None]()
        unsent = [name for name, stamp in batch.whole.items() if name not in copies or copies[name].stamp != stamp]
        # Oldest first, so that a marker of completeness follows what it marks.
        for name in sorted(unsent, key=lambda name: (batch.whole[name][1], marker_of(name) is None)):
            self._uploading = True
            try:
                if name not in held:
                    self._mirror.upload(name, batch.whole[name])
            except FileChangedError:
                missed |= is_checkpoint(name) and not self._files.is_restless(name)
            except Exception as error:
                # One file that S3 refuses, for its name perhaps, must not keep the others from it.
                problem = error
                held.add(marker_of(name))
        if unsent:
            self._mirror.save_ledger()
        sent = (copy.written_ns for name, copy in self._mirror.copies.items() if is_checkpoint(name))
        self.checkpointed = self.checkpointed or max(sent, default=0) > self._started_at * 10**9
        if problem:
            raise problem
        return missed

    def _pass_on_deletions(self) -> None:
        """Only once every node has uploaded what it had when the file went, which is what takes the file's place."""
        due = [name for name, at in self._files.missing_since.items() if at + SKEW_SECONDS < self._all_saved_through]
        if due := [name for name in due if name in self._mirror.copies]:
            self._mirror.delete(due, really=self._terms.deletions)
            self._mirror.save_ledger()
