"""The `status` command."""

from __future__ import annotations

import dataclasses
from typing import Annotated

import typer

from gpuyard.cli.arguments import (
    AsJson,
    Cluster,
    Region,
    find_cluster,
)
from gpuyard.cli.output import print_json, show
from gpuyard.cli.reports.cluster import status_text
from gpuyard.util.clock import Clock

_WATCH_SECONDS = 15


def status(
    cluster: Cluster,
    region: Region = None,
    as_json: AsJson = False,
    watch: Annotated[
        bool, typer.Option("--watch", help="Keep refreshing. With --json, print one line each time.")
    ] = False,
) -> None:
    """Show the nodes and their activity, the spend, teardown's last decision and what is due next."""
    from gpuyard.operations.status import cluster_status

    aws, name = find_cluster(cluster, region)
    clock = Clock.from_environment()
    while True:
        report = cluster_status(aws, name, clock.now(), every_resource=True)
        if as_json:
            print_json(dataclasses.asdict(report), one_line=watch)
        else:
            show(status_text(report, clock.now()), replacing=watch)
        if not watch:
            return
        clock.sleep(_WATCH_SECONDS)
