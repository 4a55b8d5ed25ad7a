"""Teardown's side of SageMaker jobs: it follows them, reports their cost, and stops them at the monthly cap."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from gpuyard.backends.sagemaker.api import TrainingJobs
from gpuyard.backends.sagemaker.records import TrainingJob
from gpuyard.state.table import Records
from gpuyard.teardown.alerts import Alert, Alerts
from gpuyard.teardown.clients import ClusterClients
from gpuyard.teardown.scheduler import HandledPool, Isolation, PassContext, Scheduler
from gpuyard.teardown.workload import JobCost, LiveJob, Unknown, Workload


def _subject(name: str) -> tuple[str, str]:
    """Returns the job's name for error messages, and the prefix of its alert keys."""
    return f"the SageMaker job {name}", f"training/{name}/"


def _alerts(texts: Alerts, job: TrainingJob) -> Iterator[Alert]:
    amount = f"at least ${job.usd:,.2f}" if job.usd_is_lower_bound else f"${job.usd:,.2f}"
    cost = f"it has cost {amount if job.node_usd else 'an unknown amount'} on SageMaker"
    if job.is_warm:
        cost += ", and its warm pool is still billing"
    return texts.of_job_result(f"training/{job.name}/", job.name, job.job_name, job.result, cost)


class SageMakerScheduler(Scheduler):
    """Follows the training jobs that have a record in the cluster's table, and touches no other."""

    alert_prefix = "training/"
    uses_pools = False

    def __init__(self, clients: ClusterClients, records: Records, now: float) -> None:
        super().__init__(clients, records, now)
        self._api = TrainingJobs(clients.aws)
        self._jobs: dict[str, TrainingJob] = {}
        self._asked_to_stop: set[str] = set()

    def observe(self, job_name: str | None = None) -> Workload:
        unknown = []
        for name in self.records.names(TrainingJob):
            job = None
            try:
                job = self.records.get(TrainingJob, name)
                # Each job that has not settled costs a call to SageMaker, which throttles them.
                if job and (job_name is None or (job.job_name == job_name and job.result is None)):
                    self._jobs[name] = self._api.refreshed(job, self.now)
            except Exception as error:
                subject, prefix = _subject(name)
                unknown.append(Unknown(subject, error, prefix, pools=(), blocks_commands=job is not None))
        jobs = self._jobs.values()
        return Workload(
            jobs=[
                LiveJob(job.name, job.job_name, job.nodes, "SageMaker", owner=job.owner)
                for job in jobs
                if job.result is None
            ],
            warm_job_ids=[job.name for job in jobs if job.is_warm],
            last_ended_at=max((job.result.at for job in jobs if job.result), default=None),
            costs=[
                JobCost(job.name, job.usd, job.hourly_usd, settled_at=job.seen_at if job.is_settled else None)
                for job in jobs
            ],
            unknown=unknown,
        )

    def drain(self, pool: HandledPool, context: PassContext) -> None:
        """A SageMaker job has instances of its own, and goes on when a pool is parked."""

    def resume(self, pool: HandledPool, context: PassContext) -> None:
        """A SageMaker job has instances of its own, and needs no pool."""

    def reconcile(self, context: PassContext) -> None:
        for job in list(self._jobs.values()):
            with context.log.isolating(*_subject(job.name)):
                has_waited_too_long = job.max_wait is not None and job.waited_seconds >= job.max_wait
                self._save_and_stop(job, "max_wait is reached" if has_waited_too_long else "")
                context.log.alerts += _alerts(context.log.texts, job)

    def stop_billing(self, reached_cap_usd: float | None, isolating: Isolation) -> None:
        for job in list(self._jobs.values()):
            if reached_cap_usd is not None and job.prepaid:
                continue
            with isolating(*_subject(job.name)):
                if reached_cap_usd is not None:
                    self._save_and_stop(job, f"the monthly cap of ${reached_cap_usd:,.0f} is reached")
                if job.is_warm:
                    self._api.end_warm_pool(job.name)

    def _save_and_stop(self, job: TrainingJob, stop_reason: str) -> None:
        """Saves what was observed, and stops a live job if it has a reason to stop: this one, or an earlier one."""
        if job.result is None:
            job = self._jobs[job.name] = replace(job, stop_reason=job.stop_reason or stop_reason)
        if job != self.records.get(TrainingJob, job.name):
            self.records.save(job)
        # Each pass asks again until the stop shows, in case whoever recorded the reason did not get as far as the call.
        must_stop = job.stop_reason and job.result is None and job.step not in ("", "Stopping")
        if must_stop and job.name not in self._asked_to_stop:
            self._asked_to_stop.add(job.name)
            self._api.stop(job.name)
