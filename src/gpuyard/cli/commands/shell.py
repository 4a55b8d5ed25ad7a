"""The `shell` command."""

from __future__ import annotations

import os
from typing import Annotated

import typer

from gpuyard.cli.arguments import (
    Cluster,
    Region,
    open_named_cluster,
)
from gpuyard.cli.output import say


def shell(
    cluster: Cluster,
    node: Annotated[str, typer.Option(help="A node's rank in the pool's job, or its instance id.")] = "0",
    pool: Annotated[str | None, typer.Option("--pool", help="The node's pool. Required if several are up.")] = None,
    admin: Annotated[bool, typer.Option("--admin", help="Log in as ssm-user, who may use sudo.")] = False,
    region: Region = None,
) -> None:
    """Open a shell on a node, as the job's user, through Session Manager."""
    from gpuyard.operations.shell import choose_node, session_command

    handle = open_named_cluster(cluster, region)
    instance = choose_node(handle, handle.pools(pool), node)
    command = session_command(instance, handle.id.region, as_admin=admin)
    say(f"Connecting to {instance}.")
    os.execvp(command[0], command)
