"""The `up` command."""

from __future__ import annotations

from typing import Annotated

import typer

from gpuyard.cli.arguments import (
    Cluster,
    OnlyPool,
    Region,
    Verbose,
    Yes,
    open_named_cluster,
    read_edited_profile,
)
from gpuyard.cli.terminal import Terminal


def up(
    cluster: Cluster,
    pool: OnlyPool = None,
    accept_partial_import: Annotated[
        bool, typer.Option("--accept-partial-import", help="Start even if Lustre could not import some files from S3.")
    ] = False,
    region: Region = None,
    yes: Yes = False,
    verbose: Verbose = False,
) -> None:
    """Start pools, or resize them to the profile's number of nodes. A released cluster is rebuilt first."""
    from gpuyard.operations.up import bring_up

    edited = read_edited_profile(cluster)
    handle = open_named_cluster(cluster, region)
    bring_up(handle, pool, edited, Terminal(yes), accept_partial_import=accept_partial_import)
