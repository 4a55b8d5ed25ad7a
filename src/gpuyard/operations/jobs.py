"""Finds a cluster's jobs, whichever backend runs them: `gpuyard jobs`, and the start of `logs` and `cancel`."""

from __future__ import annotations

import pkgutil
from typing import Any

from gpuyard.backends.clients import CLIENTS
from gpuyard.cluster.handle import ClusterHandle
from gpuyard.jobs.client import JobClient, JobList
from gpuyard.jobs.status import JobStatus
from gpuyard.state.table import Records
from gpuyard.util.names import BackendName


def job_client(cluster: ClusterHandle, backend: BackendName | None) -> JobClient[Any]:
    """The client of this backend, or with None that of the first backend that the cluster has."""
    if backend is None:
        return next(client for name in CLIENTS if (client := job_client(cluster, name)).is_deployed())
    client_type: type[JobClient[Any]] = pkgutil.resolve_name(CLIENTS[backend])
    return client_type(cluster)


def list_jobs(cluster: ClusterHandle, control: Records, now: float, *, with_history: bool) -> JobList:
    """The jobs of every backend. One that the profile no longer has may still have jobs on record."""
    lists = [job_client(cluster, name).list(control, now, with_history=with_history) for name in CLIENTS]
    jobs = sorted((job for each in lists for job in each.jobs), key=lambda job: (job.submitted_at, job.is_live))
    return JobList(jobs, [error for each in lists for error in each.unreadable])


def all_jobs(cluster: ClusterHandle) -> list[JobStatus]:
    """Every job that the cluster has had, oldest first."""
    found = list_jobs(cluster, cluster.table.control(), cluster.clock.now(), with_history=True)
    if found.unreadable:
        raise found.unreadable[0]
    return list(found.jobs)
