"""The `synth` command."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from gpuyard.cli.arguments import ProfileFile, read_profile
from gpuyard.cli.output import show
from gpuyard.cluster.cdk import synthesize


def synth(
    file: ProfileFile,
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder for the cloud assembly.")] = Path("cdk.out"),
) -> None:
    """Write the CloudFormation templates. Needs no credentials and no network."""
    read_profile(file)
    for stack in synthesize(file, out):
        show(str(out / f"{stack}.template.json"))
