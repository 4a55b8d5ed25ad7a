"""What a pass does for a pool's job: all that needs more rights than a node has, or a pool that has no nodes."""

from __future__ import annotations

from dataclasses import dataclass, replace

from gpuyard.aws.groups import Group
from gpuyard.state.job_records import CANCELLED, Job, JobSnapshot, PoolTopology
from gpuyard.state.lease import Lease
from gpuyard.state.records import Decision, PoolSettings, PoolState
from gpuyard.state.table import Records
from gpuyard.teardown.cloud import Cloud
from gpuyard.teardown.decide import WaitingJob
from gpuyard.teardown.observe import Reports
from gpuyard.util.durations import DAY, HOUR, MINUTE, duration_text
from gpuyard.util.wording import count

MOST_WAKES = 16
_FIRST_PAUSE, _LONGEST_PAUSE = 10 * MINUTE, 4 * HOUR
_SILENT_TOO_LONG = 10 * MINUTE
# Beyond its grace, for a cancel that no node is left to carry out.
_CANCEL_TIMEOUT = 30 * MINUTE
# A job outlasts these parks. After any other it resumes only by hand.
WAITED_OUT = ("shortage", "block-start")


def replacement_limit(nodes: int) -> int:
    """In 24 hours."""
    return max(3, nodes // 10)


def has_topology(instance_type: str) -> bool:
    return not instance_type.startswith(("g5.", "g6.", "p5.4xlarge"))


def _wakes(snapshot: JobSnapshot) -> int:
    return snapshot.job.wakes if snapshot.job.woken_for == snapshot.progress.attempt else 0


def waiting_job(snapshot: JobSnapshot | None, state: PoolState) -> WaitingJob | None:
    if snapshot is None or not snapshot.is_live or snapshot.job.cancel:
        return None
    pause = min(_FIRST_PAUSE * 2 ** _wakes(snapshot), _LONGEST_PAUSE)
    stall_timeout = None if snapshot.progress.phase == "waiting" else snapshot.job.spec.stall_timeout
    return WaitingJob(snapshot.job.nodes, state.since + pause if _wakes(snapshot) < MOST_WAKES else None, stall_timeout)


@dataclass
class JobKeeper:
    cloud: Cloud
    records: Records
    lease: Lease
    now: float
    snapshot: JobSnapshot

    @property
    def job(self) -> Job:
        return self.snapshot.job

    def _save(self, job: Job) -> None:
        if job != self.job:
            self.records.save(job)
            self.snapshot = replace(self.snapshot, job=job)

    def tend(
        self, settings: PoolSettings, state: PoolState, decision: Decision, group: Group, reports: Reports
    ) -> None:
        """`state` is as this pass has left it, and `group` as it found it."""
        self._save(replace(self.job, result=self.snapshot.result))
        if not self.snapshot.is_live:
            return
        cancel = self.job.cancel
        if cancel and (state.mode == "parked" or self.now >= cancel.at + cancel.grace + _CANCEL_TIMEOUT):
            self._save(self.snapshot.ended("cancelled", CANCELLED, self.now).job)
        elif state.mode == "parked":
            self._while_parked(state, group)
        elif decision.action == "wake":
            self._save(replace(self.job, wakes=_wakes(self.snapshot) + 1, woken_for=self.snapshot.progress.attempt))
        elif state.mode == "up":
            self._place(settings, group)
            self._replace_bad_nodes(state, group, reports)

    def pool_is_gone(self) -> None:
        ended = self.snapshot.ended("stopped", "its pool was deleted", self.now)
        self._save(replace(self.job, result=self.snapshot.result or ended.result, parked=True))

    def is_to_park(self, state: PoolState) -> bool:
        return self.job.spec.park and not self.job.parked and state.mode == "up" and self.now >= state.hold_until

    def note_parking(self) -> None:
        """Whether or not it was parked: a pool that was held, or is brought up later, is wanted."""
        self._save(replace(self.job, parked=self.job.spec.park))

    def _while_parked(self, state: PoolState, group: Group) -> None:
        if state.cause not in WAITED_OUT:
            self._save(self.snapshot.ended("stopped", f"the pool was parked: {state.reason}", self.now).job)
        elif _wakes(self.snapshot) >= MOST_WAKES:
            reason = f"the pool was woken {MOST_WAKES} times and never became whole: {state.reason}"
            self._save(self.snapshot.ended("stopped", reason, self.now).job)
        elif group.desired and sum(not each.leaving for each in group.instances) >= group.desired:
            # EC2 gave every node, so it is not capacity that lacks, and each wake would bill the whole pool.
            self._give_up({f"all at {state.since:.0f}": state.reason})

    def _place(self, settings: PoolSettings, group: Group) -> None:
        earlier = self.records.get_if_readable(PoolTopology, group.pool)
        known = earlier.paths if earlier else {}
        paths = {each.id: known.get(each.id, []) for each in group.instances if not each.leaving}
        unplaced = [node for node, path in paths.items() if not path]
        found = self.cloud.topology(unplaced) if has_topology(settings.instance_type) else None
        placement = PoolTopology(
            group.pool, {n: path or (found or {}).get(n, []) for n, path in paths.items()}, found is not None
        )
        if placement != earlier:
            self.records.save(placement)

    def _replace_bad_nodes(self, state: PoolState, group: Group, reports: Reports) -> None:
        bad = {}
        for node in (each.id for each in group.instances if each.lifecycle == "InService"):
            report = reports.by_instance.get(node)
            silence = self.now - state.heard.get(node, [0, self.now])[1]
            if report and report.status == "failed":
                bad[node] = f"{node}: {report.detail}"
            elif report and silence >= _SILENT_TOO_LONG and self.snapshot.progress.phase == "waiting":
                bad[node] = f"{node}: silent for {duration_text(silence)}"
        if bad and self._give_up(bad):
            for node in bad:
                self.lease.require()
                self.cloud.replace_node(node)

    def _give_up(self, bad: dict[str, str]) -> bool:
        """Counts these against the limit. Beyond it, ends the job and returns False."""
        recent = dict.fromkeys(bad, self.now) | {n: at for n, at in self.job.replaced.items() if at > self.now - DAY}
        if len(recent) <= replacement_limit(self.job.nodes):
            self._save(replace(self.job, replaced=recent))
            return True
        # A spare that fails is no reason to end an attempt that runs.
        if self.snapshot.progress.phase == "waiting" or any(node.startswith("all") for node in bad):
            reason = f"{count(len(recent), 'node')} failed within a day, so no more are replaced. {min(bad.values())}"
            self._save(self.snapshot.ended("failed", reason, self.now).job)
        return False
