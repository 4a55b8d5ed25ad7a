"""The `cancel` command."""

from __future__ import annotations

from typing import Annotated

import typer

from gpuyard.cli.arguments import (
    Cluster,
    Region,
    WhichJob,
    Yes,
    open_named_cluster,
)
from gpuyard.cli.output import say
from gpuyard.cli.reports.jobs import ending_text
from gpuyard.cli.terminal import Terminal


def cancel(
    cluster: Cluster,
    job: WhichJob = None,
    now: Annotated[bool, typer.Option("--now", help="Kill the ranks, with no time to write a checkpoint.")] = False,
    region: Region = None,
    yes: Yes = False,
) -> None:
    """Signal a job to write a checkpoint and end. The pool stays up until it is idle."""
    from gpuyard.operations.cancel import cancel_job

    if ended := cancel_job(open_named_cluster(cluster, region), job, Terminal(yes), at_once=now):
        say(ending_text(ended))
