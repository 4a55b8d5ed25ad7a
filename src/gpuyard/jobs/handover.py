"""A job that moves between EC2 and SageMaker must not start before the other path's checkpoints have arrived.

Without Lustre neither path calls a job ended before its files are in S3, so there is nothing to wait for.
"""

from __future__ import annotations

from gpuyard.cluster.handle import ClusterHandle
from gpuyard.jobs.status import JobStatus, all_jobs, find_training_job
from gpuyard.state.records import CLUSTER, LustreState
from gpuyard.util.clock import from_iso_time
from gpuyard.util.durations import HOUR, MINUTE, duration_text
from gpuyard.util.errors import OperationError

_POLL_SECONDS = 20
_SILENCE_TIMEOUT, _COPY_TIMEOUT = 15 * MINUTE, 12 * HOUR


def _last_run(operator: ClusterHandle, name: str) -> JobStatus | None:
    if operator.profile.storage.lustre is None:
        return None
    runs = [job for job in all_jobs(operator.cloud, operator.clock.now()) if job.name == name and job.attempts]
    return runs[-1] if runs else None


def imported_since(operator: ClusterHandle, name: str) -> float | None:
    """For a job on EC2: from when on the objects in S3 are SageMaker's, and must have appeared on Lustre."""
    last = _last_run(operator, name)
    record = find_training_job(operator.cloud, last.id) if last and last.on == "sagemaker" else None
    return record.created_at if record else None


def await_export(operator: ClusterHandle, name: str) -> None:
    """For a job on SageMaker: until Lustre has exported all that was written before the last EC2 job ended."""
    last, cloud, clock = _last_run(operator, name), operator.cloud, operator.clock
    if last is None or last.on != "ec2" or last.ended_at is None or cloud.stack("lustre") is None:
        return
    ended_at, began_at, said = from_iso_time(last.ended_at), clock.now(), False
    while lustre := cloud.table.get(LustreState, CLUSTER):
        now = clock.now()
        if max(lustre.drained_at or 0, lustre.created_at) > ended_at:
            return
        age = cloud.export_queue_age(lustre.file_system_id, ended_at, now) if now > ended_at + MINUTE else None
        # The reading is some minutes old, and other jobs may keep the queue from ever being empty.
        if age is not None and (age == 0 or now - age > ended_at + _SILENCE_TIMEOUT):
            return
        if now - began_at > (_SILENCE_TIMEOUT if age is None else _COPY_TIMEOUT):
            seen = "FSx does not report its export queue" if age is None else f"its queue is {duration_text(age)} old"
            raise OperationError(
                f"The checkpoints of {name} may not have reached S3 from Lustre: {seen}. Nothing was started. "
                "Try again later, or run `gpuyard release`, which exports everything."
            )
        if not said:
            operator.say(f"Waiting: Lustre is exporting the checkpoints of {name} to S3.")
        said = True
        clock.sleep(_POLL_SECONDS)
