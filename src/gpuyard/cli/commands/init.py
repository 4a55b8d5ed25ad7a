"""The `init` command."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from gpuyard.cli.arguments import announce_new_profile
from gpuyard.operations.init import write_starter


def init(
    file: Annotated[Path, typer.Argument(metavar="[FILE]", help="The file to create.")] = Path("cluster.yaml"),
    name: Annotated[str, typer.Option(help="The cluster's name.")] = "training",
    region: Annotated[str, typer.Option(help="The AWS region.")] = "us-east-1",
    instance_type: Annotated[str, typer.Option(help="The nodes' instance type.")] = "g6.8xlarge",
    nodes: Annotated[int, typer.Option(help="The number of nodes.")] = 2,
    zone: Annotated[
        str | None, typer.Option(help="The Availability Zone. By default the first known to offer the type.")
    ] = None,
) -> None:
    """Write a profile to start from."""
    write_starter(file, name=name, region=region, instance_type=instance_type, nodes=nodes, zone=zone)
    announce_new_profile(file)
