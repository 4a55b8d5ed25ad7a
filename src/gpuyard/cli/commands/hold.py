"""The `hold` command."""

from __future__ import annotations

from typing import Annotated

import typer

from gpuyard.cli.arguments import (
    Cluster,
    OnlyPool,
    Region,
    open_named_cluster,
)
from gpuyard.util.durations import DAY, duration_text, parse_duration
from gpuyard.util.errors import InputError

_MAX_HOLD = 30 * DAY


def hold(
    cluster: Cluster,
    length: Annotated[
        str, typer.Option("--for", help="How long, like 4h or 3d. It replaces any earlier hold; 0m removes it.")
    ],
    pool: OnlyPool = None,
    region: Region = None,
) -> None:
    """Keep idle pools up, and a parked cluster from being released, for a while."""
    from gpuyard.operations.hold import hold_pools

    seconds = 0 if length == "0" else parse_duration(length)
    if seconds is None or seconds > _MAX_HOLD:
        raise InputError(
            f"--for: {length!r} is not a length of time up to {duration_text(_MAX_HOLD)}. Write it like 4h."
        )
    hold_pools(open_named_cluster(cluster, region), pool, seconds)
