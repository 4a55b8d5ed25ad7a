"""Leads the job whenever no other node does. Every step is a conditional write, so two leaders do no harm."""

from __future__ import annotations

import secrets
import time
from collections.abc import Callable, Iterator
from dataclasses import replace

from gpuyard.node.job.attempts import LOST_WITH_EVIDENCE_AFTER, Seen, advance, ready_nodes
from gpuyard.state.job_records import KEPT_FOR, Job, PoolTopology, Progress, Roster, RunnerReport
from gpuyard.state.table import ConflictError, Records, StateTable
from gpuyard.util.clock import Clock
from gpuyard.util.wording import count

_BEAT_SECONDS, _TAKE_OVER_AFTER = 3, 10
# While the ranks run and the nodes look less often.
_RUNNING_BEAT_SECONDS, _RUNNING_TAKE_OVER_AFTER = 8, 20


class Leader:
    def __init__(self, table: StateTable, node: str, clock: Clock, tell: Callable[[Job, str], None]) -> None:
        self._table, self._node, self._clock, self._tell = table, node, clock, tell
        # For each record: the time on it, and when by this node's clock it was written.
        self._heard: dict[str, tuple[float, float]] = {}
        self._in_contact_since: float | None = None
        self._whole_since: float | None = None
        self._roster: Roster | None = None

    def lost_contact(self) -> None:
        """While the table cannot be reached, the others' silence says nothing about them."""
        self._in_contact_since = None

    def _silence(self, name: str, stamp: float) -> float:
        now = time.monotonic()
        if name not in self._heard:
            # Only at first sight does it rest on the other node's clock.
            self._heard[name] = stamp, now - max(time.time() - stamp, 0)
        elif self._heard[name][0] != stamp:
            self._heard[name] = stamp, now
        return now - self._heard[name][1]

    def turn(self, job: Job, progress: Progress, records: Records) -> Progress:
        self._in_contact_since = self._in_contact_since or time.monotonic()
        is_running = progress.phase == "running"
        beat = _RUNNING_BEAT_SECONDS if is_running else _BEAT_SECONDS
        timeout = _RUNNING_TAKE_OVER_AFTER if is_running else _TAKE_OVER_AFTER
        if progress.leader != self._node:
            if progress.leader and self._silence(job.id, progress.beat) < timeout:
                return progress
            # Before reading every node's report, or all the nodes that find no leader would read them at once.
            if (claimed := self._save_as_leader(progress, records)) is None:
                return progress
            progress = claimed
        advanced, roster = advance(progress, self._look(job, progress, self._in_contact_since))
        if advanced == progress and time.time() - progress.beat < beat:
            return progress
        if roster:
            self._table.put(roster, expires_at=time.time() + KEPT_FOR)
        if (saved := self._save_as_leader(advanced, records)) is None:
            return progress
        for line in _events(progress, saved, roster):
            self._tell(job, line)
        return saved

    def _save_as_leader(self, progress: Progress, records: Records) -> Progress | None:
        """Returns what was saved, or None if another node has written the record since it was read."""
        progress = replace(progress, leader=self._node, beat=time.time(), since=progress.since or self._clock.now())
        try:
            records.save(progress, expires_at=time.time() + KEPT_FOR)
        except ConflictError:
            return None
        return progress

    def _look(self, job: Job, progress: Progress, in_contact_since: float) -> Seen:
        records = self._table.read_named(RunnerReport, f"{job.id}/")
        readable = (records.get_if_readable(RunnerReport, name) for name in records.names(RunnerReport))
        reports = {report.node: report for report in readable if report}
        silence = {node: self._silence(report.name, report.at) for node, report in reports.items()}
        if progress.phase != "waiting":
            silence = {node: min(seconds, time.monotonic() - in_contact_since) for node, seconds in silence.items()}
        if progress.roster and (self._roster is None or self._roster.name != progress.roster):
            self._roster = self._table.get(Roster, progress.roster)
        # In an attempt it serves only as evidence that a silent node is gone.
        all_heard = progress.phase != "waiting" and max(silence.values(), default=0) < LOST_WITH_EVIDENCE_AFTER
        placement = None if all_heard else self._table.get_if_readable(PoolTopology, job.pool)
        seen = Seen(self._clock.now(), job, reports, silence, placement, self._roster, 0, secrets.token_hex(6))
        whole = progress.phase == "waiting" and len(ready_nodes(progress, seen)) >= job.nodes
        self._whole_since = (self._whole_since or time.monotonic()) if whole else None
        return replace(seen, whole_for=time.monotonic() - self._whole_since) if self._whole_since else seen


def _events(before: Progress, after: Progress, roster: Roster | None) -> Iterator[str]:
    if roster:
        shown = " ".join(roster.nodes[:8]) + " ..." * (len(roster.nodes) > 8)
        yield f"attempt {after.attempt} starts on {count(len(roster.nodes), 'node')}: {shown}"
    elif after.attempt != before.attempt:
        yield f"attempt {before.attempt} has ended: {after.last_end}"
    elif after.phase == "saving" and before.phase == "running":
        yield f"the ranks get SIGTERM, to save their work: {after.reason}"
    if after.stalled_since and not before.stalled_since:
        yield "WARNING: no output and no checkpoint for an hour. The job may hang"
