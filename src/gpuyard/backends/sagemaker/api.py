"""The SageMaker calls that follow and stop a training job."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator
from dataclasses import dataclass

from botocore.exceptions import ClientError

from gpuyard.aws.clients import Aws, error_code, error_message
from gpuyard.backends.sagemaker.records import TrainingJob, observe


@contextlib.contextmanager
def _unless_already_over() -> Iterator[None]:
    """Ignores SageMaker's refusal to stop what has ended.

    The refusal has no error code of its own. If it had another cause, the next pass makes the call again.
    """
    try:
        yield
    except ClientError as error:
        if error_code(error) != "ValidationException":
            raise
        logging.getLogger(__name__).debug("SageMaker refused: %s", error)


@dataclass(frozen=True)
class TrainingJobs:
    """The client of SageMaker's training jobs."""

    aws: Aws

    def refreshed(self, job: TrainingJob, now: float) -> TrainingJob:
        """Returns the record, updated from SageMaker. No call is made for a job that has settled."""
        if job.is_settled:
            return job
        try:
            return observe(job, self.aws.client("sagemaker").describe_training_job(TrainingJobName=job.name), now)
        except ClientError as error:
            if error_code(error) != "ResourceNotFound" and "not found" not in error_message(error):
                raise
            return observe(job, None, now)

    def stop(self, name: str) -> None:
        with _unless_already_over():
            self.aws.client("sagemaker").stop_training_job(TrainingJobName=name)

    def end_warm_pool(self, name: str) -> None:
        with _unless_already_over():
            resources = {"KeepAlivePeriodInSeconds": 0}
            self.aws.client("sagemaker").update_training_job(TrainingJobName=name, ResourceConfig=resources)
