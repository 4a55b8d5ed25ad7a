"""The `destroy` command."""

from __future__ import annotations

from gpuyard.cli.arguments import (
    AtOnce,
    Cluster,
    ExportAgain,
    Region,
    Waive,
    Yes,
    find_cluster,
)
from gpuyard.cli.terminal import Terminal
from gpuyard.util.clock import Clock


def destroy(
    cluster: Cluster,
    now: AtOnce = False,
    export_again: ExportAgain = False,
    waive: Waive = False,
    region: Region = None,
    yes: Yes = False,
) -> None:
    """Release the cluster, then delete everything else except the checkpoint bucket."""
    from gpuyard.operations.destroy import destroy_cluster
    from gpuyard.operations.release import ReleaseOptions

    aws, name = find_cluster(cluster, region)
    options = ReleaseOptions(waive=waive, export_again=export_again, at_once=now)
    destroy_cluster(aws, name, options, Clock.from_environment(), Terminal(yes))
