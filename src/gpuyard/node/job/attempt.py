"""Sees one attempt through on this node, from its start until its last file is saved and the leader has moved on."""

from __future__ import annotations

import contextlib
import json
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from gpuyard.node.checkpoints.saving import Saver
from gpuyard.node.job.processes import Processes
from gpuyard.node.job.state_client import JobStateClient
from gpuyard.runtime import launcher
from gpuyard.state.job_records import Failure, Interruption, Job
from gpuyard.util.clock import Clock
from gpuyard.util.durations import MINUTE

_LOOK_SECONDS, _UNTROUBLED_LOOK_SECONDS = 0.5, 2
# The rank with the real error gets this long to print it and end, or another would be blamed.
_LAST_WORDS_SECONDS = 2
_UNKILLABLE_AFTER = 5 * MINUTE

Trouble = tuple[Interruption, str]


@dataclass(frozen=True)
class Part:
    """This node's part in an attempt. It is kept on disk until it is over, for an agent that restarts."""

    job: Job
    attempt: int
    node_rank: int
    # By the system clock.
    started_at: float


@dataclass
class Attempt:
    part: Part
    ranks: int
    processes: Processes
    state_client: JobStateClient
    clock: Clock
    # What is wrong with this node, as last seen or after a fresh look.
    trouble: Callable[[bool], Trouble | None]
    condemn: Callable[[str], None]
    _kill_at: float | None = None
    _own_failure: Failure | None = None

    def _order(self) -> Literal["running", "saving", "killing", "over"]:
        """A job runs on while the table cannot be read."""
        if (snapshot := self.state_client.snapshot) is None:
            return "running"
        progress = snapshot.progress
        if not snapshot.is_live or (snapshot.job.id, progress.attempt) != (self.part.job.id, self.part.attempt):
            return "over"
        return "over" if progress.phase == "waiting" else progress.phase

    def is_sound(self) -> bool:
        alive, exits = self.processes.is_alive, self.processes.exits()
        complete = len(exits) == self.ranks
        return all(each.orderly for each in exits) and (complete or (alive and not self.processes.was_killed))

    def run(self, saver: Saver, drain_output: Callable[[], None], on_saved: Callable[[], None]) -> None:
        while not self._has_ended():
            order, trouble = self._order(), self.trouble(False)
            self._obey(order, trouble, saver)
            self._report(saver, "running")
            self.state_client.await_change(
                _UNTROUBLED_LOOK_SECONDS if order == "running" and not trouble else _LOOK_SECONDS
            )
        orderly = self.is_sound()
        if not orderly:
            self._report(saver, "running")
            self.processes.kill()
        saver.finish(orderly=orderly, all_zero=not any(each.status for each in self.processes.exits()))
        if self._failure():
            # A crash is often the first sign of a bad GPU.
            self.trouble(True)
        drain_output()
        # An upload that only fails is given up with the job, whose owner has been told of it.
        while not saver.saved.wait(_LOOK_SECONDS) and not (saver.problem and self._order() == "over"):
            self._report(saver, "running")
        on_saved()
        while self._order() != "over":
            self._report(saver, "exited", orderly=orderly and not saver.lost_a_checkpoint)
            self.state_client.await_change(_LOOK_SECONDS)
        self._hear_of_others(saver)
        # Only now, since the first node's torchrun serves the other nodes' ranks until they have ended too.
        self.processes.kill()

    def _has_ended(self) -> bool:
        alive, exits = self.processes.is_alive, self.processes.exits()
        if not alive and len(exits) < self.ranks and not self.processes.was_killed and not self._failure():
            self._own_failure = self.processes.own_failure(launcher.TORCHRUN_OUTPUT)
        if alive and self._kill_at and time.monotonic() > self._kill_at + _UNKILLABLE_AFTER / self.clock.pace:
            # As when a GPU has fallen off the bus. They write no more, and only the node's end will remove them.
            self.condemn("the job's processes cannot be killed")
            return True
        return not alive or len(exits) == self.ranks

    def _obey(self, order: str, trouble: Trouble | None, saver: Saver) -> None:
        stop = self.processes.folder / launcher.STOP
        graceful = trouble if trouble and trouble[0] != "unfit" else None
        if (graceful or order == "saving") and not stop.exists():
            saver.before_signal()
            stop.write_text(json.dumps(graceful))
        if order in ("killing", "over"):
            self._kill_at = self._kill_at or time.monotonic() + _LAST_WORDS_SECONDS
            if time.monotonic() >= self._kill_at:
                self.processes.kill()

    def _failure(self) -> Failure | None:
        failed = (each for each in self.processes.exits() if each.status and not each.signalled)
        first = min(failed, key=lambda each: each.at, default=None)
        return Failure(first.status, first.at, first.lines, first.rank) if first else self._own_failure

    def _interruption(self) -> Trouble | None:
        """A stop that has since been called off still explains why the ranks ended."""
        with contextlib.suppress(OSError, ValueError):
            if signalled_for := json.loads((self.processes.folder / launcher.STOP).read_text()):
                return signalled_for[0], signalled_for[1]
        return self.trouble(False) or self._outside_signal() or self._reboot()

    def _reboot(self) -> Trouble | None:
        """Explains ranks that left no record of their end, as after a kernel panic. Torchrun would get the blame."""
        booted_at = time.time() - time.monotonic()
        if self._own_failure is None or booted_at < self.part.started_at:
            return None
        return "failure", "the node rebooted before the ranks had ended"

    def _outside_signal(self) -> Trouble | None:
        """Explains ranks that all ended with 0 because someone other than gpuyard signalled them.

        It waits for the last rank, since the leader answers by killing those that are still saving. It is reported as
        a failure, which counts towards the day's limit, so that a job that is signalled every time comes to an end.
        """
        exits = self.processes.exits()
        first = min((each for each in exits if each.outside_signal), key=lambda each: each.rank, default=None)
        if first is None or len(exits) < self.ranks or any(each.status or each.signalled for each in exits):
            return None
        return "failure", f"rank {first.rank} ended on a {first.outside_signal} that gpuyard did not send"

    def _hear_of_others(self, saver: Saver) -> None:
        if (snapshot := self.state_client.snapshot) and snapshot.job.id == self.part.job.id:
            saver.others_saved_through(snapshot.progress.saved_through)

    def _report(self, saver: Saver, state: str, **more: Any) -> None:
        self._hear_of_others(saver)
        folder, exits, lively_at = self.processes.folder, self.processes.exits(), self.part.started_at
        with contextlib.suppress(FileNotFoundError):
            lively_at = (folder / launcher.ACTIVITY).stat().st_mtime
        # Uploading what an ended attempt has left is no hang.
        quiet_seconds = 0 if len(exits) == self.ranks else max(time.time() - max(lively_at, saver.written_at), 0)
        interruption, detail = self._interruption() or (None, "")
        self.state_client.report(
            self.part.job,
            self.part.attempt,
            state=state,
            detail=detail,
            started=True,
            interruption=interruption,
            failure=self._failure(),
            finished=len(exits) == self.ranks and all(each.finished for each in exits),
            checkpointed=saver.checkpointed,
            quiet_seconds=round(quiet_seconds * self.clock.pace),
            saved_through=saver.saved_through,
            saving_problem=saver.problem,
            over_tcp=(folder / launcher.OVER_TCP).exists(),
            **more,
        )
