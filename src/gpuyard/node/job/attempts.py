"""When an attempt starts, when it ends, and what follows. Pure: the leader passes in what it has read."""

from __future__ import annotations

import signal
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import get_args

from gpuyard.state.job_records import (
    CANCELLED,
    STALL_ALERT_AFTER,
    Failure,
    Interruption,
    Job,
    Outcome,
    PoolTopology,
    Progress,
    Roster,
    RunnerReport,
)
from gpuyard.util.durations import DAY, duration_text
from gpuyard.util.wording import count

FRUITLESS_ATTEMPTS = 3
# A script that writes a file and then crashes would otherwise be restarted for ever.
FAILURES_A_DAY = 10

# These are in real seconds, since they measure processes and networks.
READY_FOR = 8
# Silence alone must last long, because ending a healthy attempt costs its work since the last checkpoint.
LOST_AFTER = 120
LOST_WITH_EVIDENCE_AFTER = 15
# Longer than it takes for the next pass to ask EC2.
TOPOLOGY_TIMEOUT = 75

_FIRST_PORT, _PORTS = 20_000, 10_000
_GRACEFUL: tuple[Interruption, ...] = ("cancel", "stop", "spot")
# Later than any deletion.
EVERYTHING = 1e12


@dataclass(frozen=True)
class Seen:
    now: float
    job: Job
    # Both by instance id.
    reports: Mapping[str, RunnerReport]
    silence: Mapping[str, float]
    placement: PoolTopology | None = None
    roster: Roster | None = None
    # For how many real seconds enough nodes have been ready.
    whole_for: float = 0
    # Random hexadecimal digits, for an attempt that starts now.
    token: str = "0"


def ready_nodes(progress: Progress, seen: Seen) -> list[str]:
    return [
        node
        for node, report in seen.reports.items()
        if (report.state, report.attempt) == ("ready", progress.attempt) and seen.silence[node] < READY_FOR
    ]


def advance(progress: Progress, seen: Seen) -> tuple[Progress, Roster | None]:
    """The roster is that of an attempt that is to start, and must be saved first."""
    if progress.phase == "waiting":
        return _while_waiting(progress, seen)
    assert seen.roster is not None
    return _Attempt(progress, seen, seen.roster).advance(), None


def _end(progress: Progress, now: float, outcome: Outcome, reason: str, failure: Failure | None = None) -> Progress:
    return replace(progress, result=progress.ending(outcome, reason, now, failure))


def _awaiting_full_report(progress: Progress, node: str) -> Progress:
    """In a large pool a node sends its whole traceback only once the reason names it."""
    return replace(progress, reason=f"waiting for the last lines of {node}")


def _while_waiting(progress: Progress, seen: Seen) -> tuple[Progress, Roster | None]:
    job, ready = seen.job, ready_nodes(progress, seen)
    progress = replace(progress, any_ready=bool(ready))
    if job.cancel:
        return _end(progress, seen.now, "cancelled", CANCELLED), None
    heard = [report for node, report in sorted(seen.reports.items()) if seen.silence[node] < READY_FOR]
    if broken := next((report for report in heard if report.state == "broken"), None):
        if broken.shortened:
            return _awaiting_full_report(progress, broken.node), None
        return _end(progress, seen.now, "failed", broken.detail, broken.failure), None
    if len(ready) < job.nodes:
        busy = next((f"; {r.node}: {r.detail}" for r in heard if r.node not in ready and r.detail), "")
        return replace(progress, reason=f"{len(ready)} of {count(job.nodes, 'node')} ready{busy}"), None
    paths = seen.placement.paths if seen.placement else {}
    unplaced = seen.placement is None or (seen.placement.has_topology and not all(map(paths.get, ready)))
    if unplaced and job.nodes > 2 and seen.whole_for < TOPOLOGY_TIMEOUT:
        return replace(progress, reason="asking EC2 for the nodes' places in the network"), None
    nodes = sorted(ready, key=lambda node: (not paths.get(node), paths.get(node, []), node))[: job.nodes]
    # A port of its own, so that what is left of an earlier attempt cannot join this one.
    port = _FIRST_PORT + int(seen.token, 16) % _PORTS
    roster = Roster(f"{job.id}/{seen.token}", nodes, seen.reports[nodes[0]].address, port)
    return replace(progress, phase="running", since=seen.now, reason="", roster=roster.name), roster


def failure_text(failure: Failure) -> str:
    who = "torchrun" if failure.rank is None else f"rank {failure.rank}"
    if -failure.status in signal.valid_signals():
        return f"{who} on {failure.node} was killed by signal {-failure.status} ({signal.strsignal(-failure.status)})"
    return f"{who} on {failure.node} ended with status {failure.status}"


class _Attempt:
    def __init__(self, progress: Progress, seen: Seen, roster: Roster) -> None:
        self.progress, self.seen, self.roster = progress, seen, roster
        latest = (seen.reports.get(node) for node in roster.nodes)
        self.reports = {r.node: r for r in latest if r and r.attempt == progress.attempt}
        failures = (replace(r.failure, node=node) for node, r in self.reports.items() if r.failure)
        self.failure = min(failures, key=lambda failure: failure.at, default=None)
        given_up = seen.job.cancel and progress.phase == "killing"
        self.exited = {n for n, r in self.reports.items() if r.state == "exited" or (given_up and r.saving_problem)}
        self.lost = [node for node in roster.nodes if node not in self.exited and self._is_lost(node)]
        running = [report.quiet_seconds for report in self.reports.values() if report.state == "running"]
        self.quiet_seconds = min(running, default=0)

    def _is_lost(self, node: str) -> bool:
        placement = self.seen.placement
        evidence = self.progress.phase != "running" or (placement and node not in placement.paths)
        # A node that is saving its last checkpoint after a notice keeps reporting, so this cuts nothing short.
        return self.seen.silence.get(node, LOST_AFTER) >= (LOST_WITH_EVIDENCE_AFTER if evidence else LOST_AFTER)

    def _causes(self) -> Iterator[tuple[Interruption, str]]:
        job = self.seen.job
        if job.cancel:
            yield "cancel", CANCELLED
        for node, report in self.reports.items():
            if report.interruption:
                yield (
                    report.interruption,
                    report.detail if report.interruption == "stop" else f"{node}: {report.detail}",
                )
        if self.lost:
            yield "lost", f"{self.lost[0]} was lost"
        if job.spec.stall_timeout is not None and self.quiet_seconds >= job.spec.stall_timeout:
            yield "stall", f"no output and no checkpoint for {duration_text(job.spec.stall_timeout)}"
        if self.failure:
            yield "failure", failure_text(self.failure)

    def advance(self) -> Progress:
        progress, seen, reports = self.progress, self.seen, self.reports.values()
        whole = len(self.reports) == len(self.roster.nodes)
        stalled = self.quiet_seconds >= STALL_ALERT_AFTER
        progress = replace(
            progress,
            over_tcp=progress.over_tcp or any(report.over_tcp for report in reports),
            saving_problem=next((f"{r.node}: {r.saving_problem}" for r in reports if r.saving_problem), ""),
            saved_through=min(report.saved_through for report in reports) if whole else 0,
            stalled_since=(progress.stalled_since or seen.now - self.quiet_seconds) if stalled else None,
        )
        progress = self._note_causes(progress)
        if len(self.exited) + len(self.lost) == len(self.roster.nodes):
            concluded = self._conclude(progress)
            blamed = concluded.result.failure if concluded.result else None
            if blamed and self.reports[blamed.node].shortened and seen.silence[blamed.node] < READY_FOR:
                return _awaiting_full_report(progress, blamed.node)
            return concluded
        if not progress.causes:
            return progress
        if progress.phase == "running":
            progress = replace(
                progress, phase="saving" if progress.causes[0] in _GRACEFUL else "killing", since=seen.now
            )
        cancel = seen.job.cancel
        deadline = min(progress.since + seen.job.grace, cancel.at + cancel.grace if cancel else float("inf"))
        return replace(progress, phase="killing") if seen.now >= deadline else progress

    def _note_causes(self, progress: Progress) -> Progress:
        """The best explanation can come last: a lost node first shows as the other ranks' failure."""
        texts = dict(reversed(list(self._causes())))
        causes = [cause for cause in get_args(Interruption) if cause in texts or cause in progress.causes]
        return replace(progress, causes=causes, reason=texts.get(causes[0], progress.reason) if causes else "")

    def _conclude(self, progress: Progress) -> Progress:
        now, reports = self.seen.now, self.reports.values()
        if not self.lost and all(report.orderly for report in reports):
            progress = replace(progress, saved_through=EVERYTHING)
        progress = replace(progress, stalled_since=None, saving_problem="")
        if not self.lost and all(report.finished for report in reports):
            return _end(progress, now, "succeeded", "every rank ended with status 0")
        cause, reason = (progress.causes or ["lost"])[0], progress.reason or "a node never started its ranks"
        if cause == "cancel":
            return _end(progress, now, "cancelled", reason)
        # The script had no chance in an attempt that a node was gone from before it began.
        began = len(self.reports) == len(self.roster.nodes) and all(report.started for report in reports)
        counts = cause in ("failure", "stall") or (began and cause != "stop")
        fruitless = 0 if any(report.checkpointed for report in reports) else progress.fruitless + counts
        failed_at = [at for at in progress.failed_at if at > now - DAY] + [now] * (cause in ("failure", "stall"))
        failure = self.failure if cause == "failure" else None
        if fruitless >= FRUITLESS_ATTEMPTS:
            return _end(progress, now, "failed", f"{reason}; {fruitless} attempts made no new checkpoint", failure)
        if len(failed_at) >= FAILURES_A_DAY:
            return _end(progress, now, "failed", f"{reason}; that is {len(failed_at)} failures in a day", failure)
        return replace(
            progress,
            attempt=progress.attempt + 1,
            phase="waiting",
            since=now,
            reason="",
            roster="",
            any_ready=False,
            causes=[],
            last_end=reason,
            fruitless=fruitless,
            failed_at=failed_at,
        )
