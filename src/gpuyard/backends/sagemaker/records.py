"""The state table's record of a SageMaker job, and how DescribeTrainingJob updates it. It makes no AWS calls."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from gpuyard.backends.sagemaker.failure_reason import read_failure
from gpuyard.state.job_records import CANCELLED, Outcome, Result
from gpuyard.state.records import HISTORY_PARTITION, Record
from gpuyard.util.durations import HOUR, MINUTE

# The record is written before the job is created, so that no job can be unknown to the cap.
_CREATED_WITHIN = 5 * MINUTE
_BILLED_STEPS = ("Downloading", "DownloadingTrainingImage", "Training", "Uploading", "Stopping")
_WAITING_STEPS = ("Starting", "Pending", "LaunchingMLInstances", "Interrupted")
# The first release has no field for a cancel, and knows one by this stop reason. It is a stored value, not a message.
_FIRST_RELEASE_CANCEL_REASON = "cancelled by hand"
_LIMITS = {"MaxRuntimeExceeded": "max_runtime is reached", "MaxWaitTimeExceeded": "max_wait is reached"}


@dataclass(frozen=True)
class TrainingJob(Record):
    """A SageMaker job, stored under its training job name. The cap never stops a job that has no such record."""

    kind: ClassVar[str] = "training-job"

    job_name: str
    command: list[str]
    checkpoints: str
    instance_type: str
    nodes: int
    purchase: str
    node_usd: float | None
    usd_is_lower_bound: bool
    submitted_at: float
    # By the system clock, to compare with the times of objects in S3.
    created_at: float
    # Set only for spot, where gpuyard enforces it, because SageMaker limits only the sum of waiting and running.
    max_wait: float | None = None
    waited_seconds: float = 0
    # Why gpuyard has asked SageMaker to stop it.
    stop_reason: str = ""
    # SageMaker's secondary status, and its status message.
    step: str = ""
    detail: str = ""
    seen_at: float = 0
    # gpuyard counts these seconds while the job runs, and takes SageMaker's own figures once it has ended.
    running_seconds: float = 0
    billed_seconds: float | None = None
    is_warm: bool = False
    warm_seconds: float = 0
    result: Result | None = None
    # Whether the user has cancelled the job. The first release's Lambda drops this field when it rewrites the record.
    cancel_requested: bool = False
    # Who has submitted the job. The first release records nobody, and its Lambda drops this field too.
    owner: str | None = None

    @property
    def is_cancelled(self) -> bool:
        return self.cancel_requested or self.stop_reason == _FIRST_RELEASE_CANCEL_REASON

    @property
    def shown_stop_reason(self) -> str:
        return CANCELLED if self.is_cancelled else self.stop_reason

    def cancelled(self) -> TrainingJob:
        """Returns the record with the user's cancel. A job that is already being stopped keeps its first reason."""
        return (
            self if self.stop_reason else replace(self, cancel_requested=True, stop_reason=_FIRST_RELEASE_CANCEL_REASON)
        )

    @property
    def is_settled(self) -> bool:
        """Whether the job has ended and has no warm pool, so that its cost is final."""
        return self.result is not None and not self.is_warm

    @property
    def prepaid(self) -> bool:
        return self.purchase == "training-plan"

    def usd_for(self, seconds: float) -> float:
        return (self.node_usd or 0) * self.nodes * seconds / HOUR

    @property
    def usd(self) -> float:
        """The job's cost so far. It is too high for a running spot job, whose saving is known only at the end."""
        return self.usd_for(
            (self.running_seconds if self.billed_seconds is None else self.billed_seconds) + self.warm_seconds
        )

    @property
    def hourly_usd(self) -> float:
        return self.usd_for(HOUR) if self.is_warm or (self.result is None and self.step in _BILLED_STEPS) else 0


@dataclass(frozen=True)
class PastTrainingJob(TrainingJob):
    """A settled job's record in the history partition, which passes do not read."""

    partition: ClassVar[str] = HISTORY_PARTITION


def observe(job: TrainingJob, answer: Mapping[str, Any] | None, now: float) -> TrainingJob:
    """Returns the record, updated from DescribeTrainingJob's `answer`, which is None if SageMaker has no such job."""
    if answer is None or answer["TrainingJobStatus"] == "Deleting":
        if not job.step and now < job.submitted_at + _CREATED_WITHIN:
            return job
        reason = "it was deleted in SageMaker" if job.step else "SageMaker never created it"
        return replace(job, is_warm=False, result=job.result or Result("failed", reason, now))
    step, started = answer["SecondaryStatus"], answer.get("TrainingStartTime")
    running = job.running_seconds
    if started and step in _BILLED_STEPS:
        running += max(now - max(job.seen_at, started.timestamp()), 0)
    if step in _WAITING_STEPS and job.step in ("", *_WAITING_STEPS):
        job = replace(job, waited_seconds=job.waited_seconds + max(now - (job.seen_at or job.submitted_at), 0))
    detail = (answer.get("SecondaryStatusTransitions") or [{}])[-1].get("StatusMessage", "")
    job = replace(job, step=step, detail=detail[:300], seen_at=max(now, job.seen_at), running_seconds=running)
    if answer["TrainingJobStatus"] in ("InProgress", "Stopping"):
        return job
    result, pool = job.result or _result(job, answer, now), answer.get("WarmPoolStatus", {})
    is_warm = pool.get("Status") in ("Available", "InUse")
    return replace(
        job,
        result=result,
        running_seconds=answer.get("TrainingTimeInSeconds", running),
        billed_seconds=answer.get("BillableTimeInSeconds", answer.get("TrainingTimeInSeconds", running)),
        is_warm=is_warm,
        warm_seconds=max(now - result.at, 0)
        if is_warm
        else pool.get("ResourceRetainedBillableTimeInSeconds", job.warm_seconds),
    )


def _result(job: TrainingJob, answer: Mapping[str, Any], now: float) -> Result:
    at = answer["TrainingEndTime"].timestamp() if "TrainingEndTime" in answer else now
    attempts = sum(each["Status"] == "Training" for each in answer.get("SecondaryStatusTransitions", []))
    if answer["TrainingJobStatus"] == "Completed":
        return Result("succeeded", "every rank ended with status 0", at, attempts)
    if answer["TrainingJobStatus"] == "Stopped":
        outcome: Outcome = "cancelled" if job.is_cancelled else "stopped"
        return Result(
            outcome, job.shown_stop_reason or _LIMITS.get(job.step, "it was stopped in SageMaker"), at, attempts
        )
    reason, failure = read_failure(answer.get("FailureReason", "SageMaker gives no reason"), at)
    return Result("failed", reason, at, attempts, failure)
