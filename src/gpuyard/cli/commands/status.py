"""The `status` command."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Annotated

import typer

from gpuyard.cli.arguments import (
    AsJson,
    Cluster,
    Region,
    find_cluster,
)
from gpuyard.cli.output import is_live_terminal, print_json, show
from gpuyard.cli.reports.cluster import status_text
from gpuyard.util.clock import Clock

if TYPE_CHECKING:
    from gpuyard.operations.status_report import ClusterStatus

_WATCH_SECONDS = 15


def status(
    cluster: Cluster,
    region: Region = None,
    as_json: AsJson = False,
    watch: Annotated[
        bool,
        typer.Option("--watch", help="Keep a live view of GPUs, jobs and spend. With --json, print a line each time."),
    ] = False,
) -> None:
    """Show the nodes and their activity, the spend, teardown's last decision and what is due next."""
    from gpuyard.operations.status import cluster_status

    aws, name = find_cluster(cluster, region)
    clock = Clock.from_environment()

    def read() -> ClusterStatus:
        return cluster_status(aws, name, clock.now(), every_resource=True)

    if watch and not as_json and is_live_terminal():
        from gpuyard.cli.watch import watch_cluster

        watch_cluster(read, clock, _WATCH_SECONDS)
    while True:
        report = read()
        if as_json:
            print_json(dataclasses.asdict(report), one_line=watch)
        else:
            show(status_text(report, clock.now()) + ("\n" if watch else ""))
        if not watch:
            return
        clock.sleep(_WATCH_SECONDS)
