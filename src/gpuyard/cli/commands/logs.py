"""The `logs` command."""

from __future__ import annotations

import time
from typing import Annotated

import typer

from gpuyard.cli.arguments import (
    Cluster,
    Region,
    WhichJob,
    open_named_cluster,
)
from gpuyard.cli.output import print_job_lines, say
from gpuyard.cli.reports.jobs import ending_text, job_line
from gpuyard.util.durations import TEN_YEARS, parse_duration
from gpuyard.util.errors import InputError


def logs(
    cluster: Cluster,
    job: WhichJob = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep printing until the job ends.")] = False,
    node: Annotated[int | None, typer.Option(min=0, help="Show only the node of this rank, from 0.")] = None,
    since: Annotated[str | None, typer.Option(help="Show only output newer than this, like 10m.")] = None,
    region: Region = None,
) -> None:
    """Print a job's output, even after its nodes are gone."""
    from gpuyard.operations.logs import read_logs

    if (seconds := parse_duration(since or "0s")) is None or seconds > TEN_YEARS:
        raise InputError(f"--since: {since!r} is not a length of time up to ten years. Write it like 10m.")
    handle, start = open_named_cluster(cluster, region), max(time.time() - seconds, 0) if since else 0
    found = read_logs(handle, job, print_job_lines, node=node, since=start, follow=follow)
    say(job_line(found) if found.is_live else ending_text(found))
