"""Jobs as they are reported. The field names are the JSON that `gpuyard jobs --json` prints."""

from __future__ import annotations

import time
from dataclasses import dataclass
from typing import Literal

from gpuyard.backends.sagemaker.records import PastTrainingJob, TrainingJob
from gpuyard.node.job.attempts import LOST_AFTER
from gpuyard.runtime.contract import checkpoints_uri
from gpuyard.state.job_records import Job, JobSnapshot, PastJob, Result
from gpuyard.state.records import HISTORY_PARTITION, PoolState
from gpuyard.state.table import Records
from gpuyard.teardown.cloud import Cloud
from gpuyard.util.clock import iso_time
from gpuyard.util.durations import duration_text
from gpuyard.util.errors import InputError
from gpuyard.util.wording import listing, nearest

JobState = Literal["waiting", "running", "stopping", "succeeded", "failed", "cancelled", "stopped"]
OVER_TCP = "NCCL runs over TCP, not EFA, and is many times slower"
_SIGNALLED = 128


@dataclass(frozen=True)
class FirstFailure:
    rank: int | None
    node: str
    # Negative for a signal.
    status: int
    last_lines: list[str]


@dataclass(frozen=True)
class Bill:
    """For a job on SageMaker that has ended. The seconds are each instance's, and the dollars those of all."""

    billed_seconds: int
    warm_pool_seconds: int
    # None where the price is unknown.
    usd: float | None
    usd_is_lower_bound: bool
    # None without spot.
    spot_saved_percent: float | None
    spot_saved_usd: float | None


@dataclass(frozen=True)
class JobStatus:
    id: str
    name: str
    on: Literal["ec2", "sagemaker"]
    pool: str | None
    state: JobState
    reason: str
    nodes: int
    attempts: int
    command: list[str]
    checkpoints: str
    submitted_at: str
    ended_at: str | None
    # What `run` exits with. None until the job has ended.
    exit_status: int | None
    failure: FirstFailure | None
    warnings: list[str]
    bill: Bill | None = None

    @property
    def is_live(self) -> bool:
        return self.ended_at is None


def _live_state(snapshot: JobSnapshot, pool: PoolState | None) -> tuple[JobState, str]:
    job, progress = snapshot.job, snapshot.progress
    if pool and pool.mode == "parked":
        return "waiting", f"the pool is parked: {pool.reason}"
    # No node leads, so what the last one wrote no longer holds.
    if abs(time.time() - progress.beat) > LOST_AFTER:
        return "stopping" if job.cancel else "waiting", "no node is ready for it yet; `gpuyard status` shows them"
    if progress.phase == "waiting":
        return "waiting", progress.reason
    return "stopping" if job.cancel or progress.phase != "running" else "running", progress.reason


def job_status(snapshot: JobSnapshot, pool: PoolState | None, now: float) -> JobStatus:
    job, progress, result = snapshot.job, snapshot.progress, snapshot.result
    state, reason = (result.outcome, result.reason) if result else _live_state(snapshot, pool)
    stalled = progress.stalled_since and not result
    warnings = [
        OVER_TCP if snapshot.over_tcp else "",
        f"no output and no checkpoint for {duration_text(now - (progress.stalled_since or now))}" if stalled else "",
        progress.saving_problem,
    ]
    storage = job.spec.storage
    return JobStatus(
        job.id,
        job.spec.name,
        "ec2",
        job.pool,
        state,
        reason,
        job.nodes,
        result.attempts if result else progress.attempts,
        job.spec.command,
        checkpoints_uri(storage.bucket, storage.prefix, job.spec.name),
        iso_time(job.submitted_at),
        *_ending(result),
        list(filter(None, warnings)),
    )


def _ending(result: Result | None) -> tuple[str | None, int | None, FirstFailure | None]:
    if result is None:
        return None, None, None
    failure = result.failure
    status = failure.status if failure else int(result.outcome != "succeeded")
    first = FirstFailure(failure.rank, failure.node, failure.status, failure.lines) if failure else None
    return iso_time(result.at), status if status >= 0 else _SIGNALLED - status, first


def _bill(job: TrainingJob) -> Bill | None:
    if job.billed_seconds is None:
        return None
    saved = job.running_seconds - job.billed_seconds if job.purchase == "spot" and job.running_seconds else None
    return Bill(
        round(job.billed_seconds),
        round(job.warm_seconds),
        None if job.node_usd is None else round(job.usd, 2),
        job.usd_is_lower_bound,
        None if saved is None else round(100 * saved / job.running_seconds, 1),
        None if saved is None or job.node_usd is None else round(job.usd_for(saved), 2),
    )


def training_job_status(job: TrainingJob) -> JobStatus:
    state: JobState = "running" if job.step in ("Training", "Uploading") else "waiting"
    reason = job.detail if state == "waiting" else ""
    if job.result:
        state, reason = job.result.outcome, job.result.reason
    elif job.stop_reason or job.step == "Stopping":
        state, reason = "stopping", job.stop_reason
    return JobStatus(
        job.name,
        job.job_name,
        "sagemaker",
        None,
        state,
        reason,
        job.nodes,
        job.result.attempts if job.result else int(job.running_seconds > 0),
        job.command,
        job.checkpoints,
        iso_time(job.submitted_at),
        *_ending(job.result),
        [],
        _bill(job),
    )


def find_training_job(cloud: Cloud, job_id: str) -> TrainingJob | None:
    return cloud.table.get(TrainingJob, job_id) or cloud.table.get(PastTrainingJob, job_id)


def latest_jobs(cloud: Cloud, control: Records, now: float) -> list[JobStatus]:
    """Each pool's, and those on SageMaker that are not yet history."""
    jobs = filter(None, (control.get(Job, pool) for pool in control.names(Job)))
    on_ec2 = [job_status(cloud.snapshot(job), control.get_if_readable(PoolState, job.pool), now) for job in jobs]
    return on_ec2 + [training_job_status(job) for job in cloud.training_jobs(control, now)]


def all_jobs(cloud: Cloud, now: float) -> list[JobStatus]:
    """Oldest first."""
    # In this order, so that a job which is moved in between is seen twice, not never.
    latest, history = latest_jobs(cloud, cloud.control(), now), cloud.table.read(HISTORY_PARTITION)
    past = filter(None, (history.get_if_readable(PastJob, name) for name in history.names(PastJob)))
    trained = filter(None, (history.get_if_readable(PastTrainingJob, name) for name in history.names(TrainingJob)))
    earlier = [*(job_status(cloud.snapshot(job), None, now) for job in past), *map(training_job_status, trained)]
    jobs = {each.id: each for each in (*earlier, *latest)}
    return sorted(jobs.values(), key=lambda each: (each.submitted_at, each.is_live))


def refresh(cloud: Cloud, known: JobStatus, now: float) -> JobStatus:
    if known.on == "sagemaker" and (training := find_training_job(cloud, known.id)):
        return training_job_status(cloud.observed(training, now))
    job: Job | None = cloud.table.get(Job, known.pool or "")
    if job is None or job.id != known.id:
        job = cloud.table.get(PastJob, known.id)
    if job is None:
        raise InputError(f"The record of the job {known.id} is gone.")
    return job_status(cloud.snapshot(job), cloud.table.get_if_readable(PoolState, job.pool), now)


def find_job(jobs: list[JobStatus], wanted: str | None) -> JobStatus:
    """By id, or the latest of that name. With neither, the one that is live, or else the latest."""
    if not jobs:
        raise InputError("This cluster has had no job. Start one with `gpuyard run`.")
    live = [each for each in jobs if each.is_live]
    if wanted is None and len(live) > 1:
        raise InputError(f"Name the job: {listing(each.name for each in live)}.")
    if wanted is None:
        return (live or jobs)[-1]
    if found := [each for each in jobs if wanted in (each.id, each.name)]:
        return found[-1]
    guess = nearest(wanted, (each.name for each in jobs))
    raise InputError(f"There is no job {wanted}. {f'Did you mean {guess}?' if guess else '`gpuyard jobs` lists them.'}")
