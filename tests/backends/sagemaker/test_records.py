"""How a SageMaker job ended is read from fields, and from what the first release wrote in their place."""

import re
from dataclasses import replace

import pytest

from gpuyard.backends.sagemaker import records
from gpuyard.backends.sagemaker.failure_reason import read_failure
from gpuyard.backends.sagemaker.records import TrainingJob
from gpuyard.runtime import container
from gpuyard.state.job_records import Failure

JOB = TrainingJob("demo-a", "a", ["train.py"], "s3://b/", "ml.p5.48xlarge", 2, "on-demand", 30, False, 0, 0)
STOPPED = {"TrainingJobStatus": "Stopped", "SecondaryStatus": "Stopped"}
# What the first release's Lambda looks for in a FailureReason, and the stop reason by which it knows a cancel.
RELEASED_PATTERN = r"(?s)(?:rank (\d+)|torchrun|pip) on (\S+) ended with status (-?\d+)(.*?)(?:, exit code: \d+)?$"
RELEASED_CANCEL = "cancelled by hand"


def as_sagemaker_reports(text):
    return f"AlgorithmError: {text}, exit code: 1"


@pytest.mark.parametrize("lines", [[], ["Traceback", "rank 1 on algo-9 ended with status 3"]])
@pytest.mark.parametrize(("who", "rank", "status"), [("rank 0", 0, 7), ("rank 12", 12, -9), ("pip", None, 1)])
def test_the_containers_failure_is_read_whatever_its_sentence_says(who, rank, status, lines):
    error = container._failure(who, "algo-2", status, lines, rank)
    sentence, expected = str(error).partition("\n")[0], Failure(status, 5, lines, rank, "algo-2")
    written = as_sagemaker_reports(f"{error.fields}{error}")
    assert read_failure(written, 5) == (sentence, expected)
    assert read_failure(written.replace(sentence, "other words, for once"), 5) == ("other words, for once", expected)

    found = re.search(RELEASED_PATTERN, written).groups()
    assert found == (None if rank is None else str(rank), "algo-2", str(status), "".join(f"\n{line}" for line in lines))


def test_a_failure_from_the_first_releases_container_is_read():
    written = as_sagemaker_reports("torchrun on algo-1 ended with status 2\nboom")
    assert read_failure(written, 5) == (
        "torchrun on algo-1 ended with status 2",
        Failure(2, 5, ["boom"], None, "algo-1"),
    )


@pytest.mark.parametrize(
    ("job", "outcome"),
    [
        (JOB.cancelled(), "cancelled"),
        (replace(JOB.cancelled(), stop_reason="any words"), "cancelled"),
        (replace(JOB, stop_reason=RELEASED_CANCEL), "cancelled"),
        (replace(JOB, stop_reason="the monthly cap is reached").cancelled(), "stopped"),
        (JOB, "stopped"),
    ],
)
def test_a_cancel_is_known_whatever_its_message_says(job, outcome, monkeypatch):
    monkeypatch.setattr(records, "CANCELLED", "reworded")
    result = records.observe(job, STOPPED, 5).result
    assert (result.outcome, result.reason == "reworded") == (outcome, outcome == "cancelled")


def test_the_first_releases_lambda_recognizes_a_cancel():
    assert JOB.cancelled().stop_reason == RELEASED_CANCEL
