"""The queries with which teardown and the commands read a cluster's state table."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from gpuyard.state.job_records import Job, JobSnapshot, Progress, Roster
from gpuyard.state.records import CONTROL_PARTITION, NODE_PARTITION, NodeReport
from gpuyard.state.table import Records, StateTable, explaining_a_missing_table


@dataclass(frozen=True)
class Reports:
    """The nodes' latest reports. `damaged` names the unreadable ones, and `readable` is False if the query failed."""

    by_instance: Mapping[str, NodeReport] = field(default_factory=dict)
    damaged: frozenset[str] = frozenset()
    readable: bool = True


class ClusterTable(StateTable):
    """The state table, with the queries that span several records."""

    def control(self) -> Records:
        """Reads every record that steers the cluster."""
        with explaining_a_missing_table(self.name):
            return self.read(CONTROL_PARTITION)

    def node_reports(self) -> Reports:
        """Reads the last heartbeat of every node."""
        records = self.read(NODE_PARTITION)
        read = {name: records.get_if_readable(NodeReport, name) for name in records.names(NodeReport)}
        damaged = frozenset(name for name, report in read.items() if report is None)
        return Reports({name: report for name, report in read.items() if report}, damaged)

    def job_snapshot(self, job: Job) -> JobSnapshot:
        """Adds to a job the progress that its nodes have written, unless its result is already recorded."""
        progress = None if job.result else self.get(Progress, job.id)
        return JobSnapshot(job, progress or Progress(job.id))

    def job_nodes(self, job_id: str) -> list[str]:
        """Returns a job's instance ids by rank, for its current or last attempt."""
        progress = self.get_if_readable(Progress, job_id)
        roster = self.get_if_readable(Roster, progress.roster if progress else "")
        return roster.nodes if roster else []
