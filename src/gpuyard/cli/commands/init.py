"""The `init` command."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from gpuyard.cli.arguments import announce_new_profile
from gpuyard.cli.output import say
from gpuyard.cli.reports.starter import starter_text
from gpuyard.operations.init import NAME_STEM, unique_name, write_starter
from gpuyard.profile.starter import Starter


def init(
    context: typer.Context,
    file: Annotated[Path, typer.Argument(metavar="[FILE]", help="The file to create.")] = Path("cluster.yaml"),
    name: Annotated[
        str, typer.Option(help="The cluster's name.", show_default=f"{NAME_STEM}, with a random ending")
    ] = NAME_STEM,
    region: Annotated[str, typer.Option(help="The AWS region.")] = "us-east-1",
    instance_type: Annotated[str, typer.Option(help="The nodes' instance type.")] = "g6.8xlarge",
    nodes: Annotated[int, typer.Option(help="The number of nodes.")] = 2,
    zone: Annotated[
        str | None, typer.Option(help="The Availability Zone. By default the first known to offer the type.")
    ] = None,
) -> None:
    """Write a profile that is safe to deploy, with a name of its own and a monthly cap."""
    if (source := context.get_parameter_source("name")) is None or source.name == "DEFAULT":
        name = unique_name()
    say(starter_text(write_starter(file, Starter(name, region, instance_type, nodes, zone))))
    announce_new_profile(file)
