"""`gpuyard run`: checks a job, shows its price, asks, and hands it to a backend."""

from __future__ import annotations

from typing import Any

from gpuyard.cluster.handle import ClusterHandle
from gpuyard.jobs.client import JobClient, Target
from gpuyard.jobs.handover import EarlierRun
from gpuyard.jobs.request import Request
from gpuyard.jobs.status import JobStatus
from gpuyard.operations.jobs import all_jobs, job_client
from gpuyard.operations.user import User


def run_job(client: JobClient[Any], request: Request, target: Target, user: User) -> JobStatus:
    """Submits a job, and returns without waiting for it."""
    plan = client.plan(request, target)
    for warning in (*request.warnings, *plan.warnings):
        user.say(f"warning: {warning}.")
    if purchase := plan.purchase:
        if purchase.profile.compute:
            client.cluster.warn_of_deleted_resources()
        user.show_price(purchase.profile)
        user.confirm(purchase.question)
    earlier = _earlier_run(client.cluster, request.name)
    return client.submit(plan, earlier, may_purchase=purchase is not None or user.assumes_yes)


def _earlier_run(cluster: ClusterHandle, name: str) -> EarlierRun | None:
    """The last job of this name that has started. Only with Lustre can its checkpoints still be on their way."""
    if cluster.profile.storage.lustre is None:
        return None
    runs = [job for job in all_jobs(cluster) if job.name == name and job.attempts]
    return EarlierRun(runs[-1], job_client(cluster, runs[-1].on).direct_upload_start(runs[-1])) if runs else None
