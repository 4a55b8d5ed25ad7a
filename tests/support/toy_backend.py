"""A throwaway backend, which shows that gpuyard needs nothing of one but its two classes and their registration.

It is a queue in this process's memory. Like Slurm it uses a pool, and it runs a script once a node there is ready.
"""

import secrets
import subprocess
import sys
from dataclasses import dataclass, field

from gpuyard.jobs.client import JobClient, JobList, JobPlan, Purchase
from gpuyard.jobs.request import Request
from gpuyard.jobs.status import JobStatus
from gpuyard.jobs.submission import require_name_free
from gpuyard.runtime.contract import checkpoints_uri
from gpuyard.state.job_records import Failure, Result
from gpuyard.teardown.scheduler import Scheduler
from gpuyard.teardown.workload import Demand, LiveJob, Workload
from gpuyard.util.clock import iso_time
from gpuyard.util.errors import InputError

# The jobs of each cluster, by the cluster's name.
QUEUES = {}


@dataclass
class ToyJob:
    request: Request
    submitted: JobStatus
    result: Result | None = None
    output: list = field(default_factory=list)

    @property
    def status(self):
        return self.submitted.with_result(self.result) if self.result else self.submitted

    def run(self, now):
        command, folder = [sys.executable, *self.request.command], self.request.folder.path
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
        self.output = done.stdout.splitlines()
        failure = Failure(done.returncode, now, self.output, rank=0) if done.returncode else None
        self.result = Result("failed" if failure else "succeeded", "it has ended", now, 1, failure)


class ToyLogReader:
    def __init__(self, job):
        self._job, self._read = job, 0

    def new_lines(self):
        lines, self._read = self._job.output[self._read :], len(self._job.output)
        return iter(lines)


class ToyScheduler(Scheduler):
    alert_prefix, uses_pools = "toy/", True

    @property
    def _queue(self):
        return QUEUES.get(self.clients.id.name, [])

    def _waiting_for(self, pool):
        return [job for job in self._queue if not job.result and job.status.pool == pool.settings.name]

    def observe(self, job_name=None):
        live = [job.status for job in self._queue if not job.result]
        return Workload(
            jobs=[LiveJob(job.id, job.name, job.nodes, "the toy queue", job.pool, job.owner) for job in live],
            demand={job.pool: Demand(job.nodes, retry_after=600) for job in live},
            last_ended_at=max((job.result.at for job in self._queue if job.result), default=None),
        )

    def drain(self, pool, context):
        for job in self._waiting_for(pool):
            job.result = Result("stopped", pool.state.reason, self.now)

    def resume(self, pool, context):
        if any(report.status == "ready" for report in context.reports.by_instance.values()):
            for job in self._waiting_for(pool):
                job.run(self.now)

    def reconcile(self, context):
        """The queue keeps its own state."""

    def stop_billing(self, reached_cap_usd, isolating):
        """It bills only through its pool."""


class ToyClient(JobClient):
    @property
    def _queue(self):
        return QUEUES.setdefault(self.cluster.id.name, [])

    def _find(self, status):
        return next(job for job in self._queue if job.status.id == status.id)

    def is_deployed(self):
        return bool(self.cluster.profile.compute)

    def dry_run(self, request, target):
        raise InputError("--dry-run has nothing to print for the toy queue.")

    def plan(self, request, target):
        self.cluster.require_room([self.cluster.one_pool(target.pool).name])
        require_name_free(self.cluster, self.cluster.table.control(), request.name)
        return JobPlan(request, [], Purchase("Start the pool?", self.cluster.profile))

    def submit(self, plan, earlier, *, may_purchase):
        cluster, request, pool = self.cluster, plan.request, self.cluster.one_pool(None)
        status = JobStatus(
            id=f"toy-{secrets.token_hex(3)}",
            name=request.name,
            on="toy",
            pool=pool.name,
            state="waiting",
            reason="",
            nodes=pool.nodes,
            attempts=0,
            command=request.command,
            checkpoints=checkpoints_uri(cluster.bucket, cluster.profile.checkpoint_prefix, request.name),
            submitted_at=iso_time(cluster.clock.now()),
            owner=plan.owner,
            cost_usd=0,
        )

        def start(commands):
            commands.up({pool.name: pool.nodes})
            self._queue.append(ToyJob(request, status))

        cluster.when_ready("run", start, lambda commands: require_name_free(cluster, commands.records, request.name))
        return status

    def list(self, control, now, history):
        return JobList([job.status for job in self._queue])

    def get(self, job):
        return self._find(job).status

    def cancel(self, job, *, at_once):
        found = self._find(job)
        found.result = found.result or Result("cancelled", "it was cancelled", self.cluster.clock.now())

    def logs(self, job, node=None, since=0):
        return ToyLogReader(self._find(job))
