"""Handles Ctrl-C while a command follows a job."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import typer

from gpuyard.cli.output import say
from gpuyard.cli.reports.jobs import job_commands_text
from gpuyard.util.names import ClusterId

_INTERRUPTED = 130


@contextlib.contextmanager
def detaching_on_interrupt(cluster: ClusterId, job_name: str) -> Iterator[None]:
    """If the block ends early for any reason, tells the user that the job continues, and how to follow it."""
    try:
        yield
    except BaseException as error:
        say(f"\nDetached. The job {job_name} goes on:\n{job_commands_text(cluster, job_name)}")
        if isinstance(error, KeyboardInterrupt):
            raise typer.Exit(_INTERRUPTED) from None
        raise
