"""The `park` command."""

from __future__ import annotations

from gpuyard.cli.arguments import (
    AtOnce,
    Cluster,
    OnlyPool,
    Region,
    Yes,
    find_cluster,
)
from gpuyard.cli.terminal import Terminal
from gpuyard.util.clock import Clock


def park(cluster: Cluster, pool: OnlyPool = None, now: AtOnce = False, region: Region = None, yes: Yes = False) -> None:
    """Take pools to zero nodes, once they have saved their work. Lustre stays. --now needs only Auto Scaling."""
    from gpuyard.operations.park import park_cluster

    aws, name = find_cluster(cluster, region)
    park_cluster(aws, name, pool, Clock.from_environment(), Terminal(yes), at_once=now)
