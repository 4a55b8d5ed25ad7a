"""Reads what `runtime/container.py` has reported in a training job's `FailureReason`.

That text is the container's only way to report. SageMaker puts a prefix of its own before it, and an exit code after.
"""

from __future__ import annotations

import re

from gpuyard.state.job_records import Failure

_LINES = r"(?P<lines>.*?)(?:, exit code: \d+)?$"
_WITH_FIELDS = re.compile(
    r"\[gpuyard rank=(?P<rank>\d*) host=(?P<host>\S+) status=(?P<status>-?\d+)\] "
    rf"(?P<summary>[^\n]*?)(?=\n|, exit code: \d+$|$){_LINES}",
    re.DOTALL,
)
# The first release's container writes no fields, and a job that it has started can end under this code.
_FIRST_RELEASE = re.compile(
    rf"(?P<summary>(?:rank (?P<rank>\d+)|torchrun|pip) on (?P<host>\S+) ended with status (?P<status>-?\d+)){_LINES}",
    re.DOTALL,
)


def read_failure(failure_reason: str, at: float) -> tuple[str, Failure | None]:
    """A summary of the failure, and the process that failed, if the container has named one."""
    found = _WITH_FIELDS.search(failure_reason) or _FIRST_RELEASE.search(failure_reason)
    if found is None:
        return failure_reason, None
    rank = int(found["rank"]) if found["rank"] else None
    return found["summary"], Failure(int(found["status"]), at, found["lines"].strip().splitlines(), rank, found["host"])
