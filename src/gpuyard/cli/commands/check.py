"""The `check` command."""

from __future__ import annotations

import dataclasses

import typer

from gpuyard.cli.arguments import (
    AsJson,
    Cluster,
    Image,
    OnPool,
    Region,
    ThenPark,
    Verbose,
    Yes,
    open_named_cluster,
)
from gpuyard.cli.following import detaching_on_interrupt
from gpuyard.cli.output import print_json, show
from gpuyard.cli.reports.jobs import ending_text, network_check_text
from gpuyard.cli.terminal import Terminal
from gpuyard.util.errors import OperationError


def check(
    cluster: Cluster,
    pool: OnPool = None,
    image: Image = None,
    park: ThenPark = False,
    region: Region = None,
    as_json: AsJson = False,
    yes: Yes = False,
    verbose: Verbose = False,
) -> None:
    """Time an all-reduce on every node of a pool, and compare it with the published figure for the type."""
    from gpuyard.operations.check import check_result, start_check
    from gpuyard.operations.logs import follow_job

    handle, output = open_named_cluster(cluster, region), list[str]()
    job = start_check(handle, pool, Terminal(yes), image=image, park=park)
    with detaching_on_interrupt(handle.id, job.name):
        job = follow_job(handle, job, output.extend)
    if job.state != "succeeded":
        raise OperationError(ending_text(job))
    report = check_result(handle, job, output)
    if as_json:
        print_json(dataclasses.asdict(report))
    else:
        show(network_check_text(report))
    if report.failed:
        raise typer.Exit(OperationError.exit_status)
