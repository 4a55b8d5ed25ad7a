"""Shows a job's output as it comes, and how the job ended."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterable

from botocore.exceptions import ClientError, ConnectionError, HTTPClientError

from gpuyard.aws.clients import error_code
from gpuyard.cli.output import say, show_job_line
from gpuyard.jobs.logs import LogReader
from gpuyard.jobs.status import JobStatus

_POLL_SECONDS = 1.5
# The last lines become readable a little after they were sent.
_POLLS_AFTER_THE_END = 3
_PASSING_ERRORS = ("ThrottlingException", "ServiceUnavailableException")


def print_lines(lines: Iterable[str]) -> None:
    """The job's own lines go to standard output, and gpuyard's remarks on it to standard error."""
    for line in lines:
        if line.startswith("gpuyard: "):
            sys.stdout.flush()
            say(line)
        else:
            show_job_line(line)
    sys.stdout.flush()


def follow(
    job: JobStatus,
    refresh: Callable[[JobStatus], JobStatus],
    reader: LogReader,
    on_lines: Callable[[Iterable[str]], None] = print_lines,
) -> JobStatus:
    said, polls_left = "", _POLLS_AFTER_THE_END if job.is_live else 1
    while True:
        try:
            on_lines(reader.new_lines())
            if not (polls_left := polls_left - (not job.is_live)):
                return job
            job = refresh(job) if job.is_live else job
            news = f"Waiting: {job.reason}" if job.state == "waiting" and job.reason else said
        except (ConnectionError, HTTPClientError, ClientError) as error:
            if isinstance(error, ClientError) and error_code(error) not in _PASSING_ERRORS:
                raise
            news = "AWS does not answer. The job goes on, and so does this."
        if news != said:
            say(said := news)
        time.sleep(_POLL_SECONDS)
