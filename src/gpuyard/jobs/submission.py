"""The checks and warnings that every backend applies when a job is submitted."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from gpuyard.cluster.handle import ClusterHandle
from gpuyard.jobs.package import Archive
from gpuyard.profile import Profile
from gpuyard.state.records import CLUSTER, Spend
from gpuyard.state.table import Records
from gpuyard.teardown.spend import cap_time, month_end
from gpuyard.util.clock import time_text
from gpuyard.util.durations import DAY, duration_text
from gpuyard.util.errors import InputError
from gpuyard.util.names import CODE_FOLDER

_WARNING_HORIZON = DAY


def code_key(profile: Profile, archive: Archive) -> str:
    """Returns the S3 key to which a job's archive is uploaded."""
    return f"{profile.checkpoint_prefix}/{CODE_FOLDER}/{archive.digest}.tar.gz"


def require_name_free(cluster: ClusterHandle, records: Records, name: str) -> None:
    """Refuses a name that a live job has on any backend, since the two would write the same checkpoints."""
    for job in cluster.workload(records, job_name=name).jobs:
        if job.name == name:
            advice = f"Choose another --name, wait for it, or run: {cluster.id.cancel_line(name)}"
            raise InputError(f"A job {job.title} is on {job.place}, and uses those checkpoints. {advice}")


def limit_warning(limit: str, due: float | None, now: float) -> Iterator[str]:
    """Yields a warning if a limit will stop the job within a day."""
    if due is not None and due - now < _WARNING_HORIZON:
        yield f"{limit} will stop this job in about {duration_text(due - now)}, at {time_text(due)}"


def cap_warning(cluster: ClusterHandle, more_hourly_usd: float) -> Iterator[str]:
    """Yields a warning if the monthly cap will stop the job within a day, given the job's added hourly cost."""
    now, policy = cluster.clock.now(), cluster.policy
    spend = cluster.table.get_if_readable(Spend, CLUSTER) or Spend(CLUSTER, "", 0, 0, now)
    spend = replace(spend, hourly_usd=spend.hourly_usd + more_hourly_usd)
    # On a month's last day, it can be the next month's cap that is near.
    next_month = replace(spend, usd=0, at=month_end(now))
    due = cap_time(spend, policy.monthly_cap_usd) or cap_time(next_month, policy.monthly_cap_usd)
    return limit_warning("the monthly cap", None if policy.dry_run else due, now)
