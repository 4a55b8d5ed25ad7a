"""The `release` command."""

from __future__ import annotations

from gpuyard.cli.arguments import (
    AtOnce,
    Cluster,
    ExportAgain,
    Region,
    Waive,
    Yes,
    open_named_cluster,
)
from gpuyard.cli.terminal import Terminal


def release(
    cluster: Cluster,
    now: AtOnce = False,
    export_again: ExportAgain = False,
    waive: Waive = False,
    region: Region = None,
    yes: Yes = False,
) -> None:
    """Park the cluster, verify that Lustre's files are in S3, and delete compute and Lustre. `up` rebuilds them."""
    from gpuyard.operations.release import ReleaseOptions, release_cluster

    options = ReleaseOptions(waive=waive, export_again=export_again, at_once=now)
    release_cluster(open_named_cluster(cluster, region), options, Terminal(yes))
