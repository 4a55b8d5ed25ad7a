"""The `sweep` command."""

from __future__ import annotations

import dataclasses
from typing import Annotated

import typer

from gpuyard.cli.arguments import (
    AsJson,
    Region,
    Yes,
    connect,
)
from gpuyard.cli.output import confirm, print_json, say, show
from gpuyard.cli.reports.cluster import sweep_text
from gpuyard.util.clock import Clock
from gpuyard.util.errors import OperationError
from gpuyard.util.wording import listing


def sweep(
    region: Region = None,
    apply: Annotated[
        bool, typer.Option("--apply", help="Act on the verdicts. Resources outside clusters are never changed.")
    ] = False,
    as_json: AsJson = False,
    yes: Yes = False,
) -> None:
    """List the region's clusters with their cost and teardown's verdict, and any other idle GPUs and file systems."""
    from gpuyard.operations.sweep import apply_sweep, sweep_region

    aws, clock = connect(region), Clock.from_environment()
    found = sweep_region(aws, clock)

    def ask(clusters: list[str]) -> None:
        say(sweep_text(found))
        confirm(f"Act on {listing(clusters, 'and')}?", yes=False)

    report = apply_sweep(aws, found, clock, ask, assume_yes=yes) if apply else found
    if as_json:
        print_json(dataclasses.asdict(report))
    else:
        show(sweep_text(report))
    if report.errors or any(cluster.errors for cluster in report.clusters):
        raise typer.Exit(OperationError.exit_status)
