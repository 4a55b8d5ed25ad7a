"""The `deploy` command."""

from __future__ import annotations

from typing import Annotated

import typer

from gpuyard.cli.arguments import (
    ProfileFile,
    Verbose,
    Yes,
    connect,
    read_profile,
)
from gpuyard.cli.terminal import Terminal
from gpuyard.util.clock import Clock


def deploy(
    file: ProfileFile,
    yes: Yes = False,
    skip_preflight: Annotated[bool, typer.Option("--skip-preflight", help="Skip the preflight checks.")] = False,
    verbose: Verbose = False,
) -> None:
    """Check the account, show the changes and the price, refuse unsafe edits, and deploy with the CDK CLI."""
    from gpuyard.operations.deploy import deploy_profile

    profile = read_profile(file)
    aws, clock = connect(profile.region), Clock.from_environment()
    deploy_profile(aws, profile, clock, Terminal(yes), skip_preflight=skip_preflight)
