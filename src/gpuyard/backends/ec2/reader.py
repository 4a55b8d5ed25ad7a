"""Reads the status of jobs on pools, wherever their records are: in a queue, on a pool or in the history.

A job moves through these in that order, and they are read in that order, so one that moves meanwhile is not missed.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from gpuyard.backends.ec2.meter import Meter, job_cost
from gpuyard.backends.ec2.queue import Queue, QueuedJob, queue_for_command, queue_obstacle
from gpuyard.backends.ec2.status import job_status, queued_job_status
from gpuyard.jobs.client import History, JobList
from gpuyard.jobs.status import JobStatus
from gpuyard.state.cluster_table import ClusterTable
from gpuyard.state.history import latest_past_jobs
from gpuyard.state.job_records import Job, PastJob
from gpuyard.state.records import PoolState
from gpuyard.state.table import Records, UnreadableRecordError


@dataclass(frozen=True)
class JobReader:
    """Reads the jobs of a cluster's pools at one moment."""

    table: ClusterTable
    now: float

    def read_all(self, control: Records, history: History | None) -> JobList:
        queued, latest, unreadable = list(self._queued(control)), [], []
        for pool in control.names(Job):
            try:
                if job := control.get(Job, pool):
                    state, meter = control.get_if_readable(PoolState, pool), control.get_if_readable(Meter, pool)
                    latest.append(self._on_pool(job, state, meter))
            except UnreadableRecordError as error:
                unreadable.append(error)
        past = (self._past(job) for job in self._read_history(history))
        jobs = {job.id: job for job in (*past, *queued, *latest)}
        return JobList(sorted(jobs.values(), key=lambda job: job.order), unreadable)

    def read_one(self, pool: str, job_id: str, *, may_be_queued: bool) -> JobStatus | None:
        table = self.table
        if may_be_queued and (queued := table.get(QueuedJob, job_id)):
            control = table.control()
            if (queue := queue_for_command(control, pool)).place_of(job_id):
                return queued_job_status(queued, queue, queue_obstacle(control, queue))
        # The meter comes first, so that it cannot belong to a later job than the one that is read.
        meter = table.get_if_readable(Meter, pool)
        if (job := table.get(Job, pool)) and job.id == job_id:
            return self._on_pool(job, table.get_if_readable(PoolState, pool), meter)
        past = table.get(PastJob, job_id)
        return self._past(past) if past else None

    def _queued(self, control: Records) -> Iterator[JobStatus]:
        queues = [queue for pool in control.names(Queue) if (queue := queue_for_command(control, pool)).entries]
        if not queues:
            return
        records = self.table.read_named(QueuedJob, "")
        for queue in queues:
            for entry in queue.entries:
                if job := records.get_if_readable(QueuedJob, entry.id):
                    yield queued_job_status(job, queue, queue_obstacle(control, queue))
                elif moved_on := self.read_one(queue.name, entry.id, may_be_queued=False):
                    yield moved_on

    def _on_pool(self, job: Job, state: PoolState | None, meter: Meter | None) -> JobStatus:
        snapshot = self.table.job_snapshot(job)
        return job_status(snapshot, state, self.now, job_cost(meter, snapshot, self.now))

    def _past(self, job: PastJob) -> JobStatus:
        return job_status(self.table.job_snapshot(job), None, self.now, job.cost_usd)

    def _read_history(self, history: History | None) -> list[PastJob]:
        if history is None:
            return []
        if history.latest:
            return latest_past_jobs(self.table, PastJob, history.latest)
        # An id is the job's name, a dot and a few digits.
        prefix = f"{history.name_or_id.partition('.')[0]}." if history.name_or_id else ""
        return self.table.read_named(PastJob, prefix).readable(PastJob)
