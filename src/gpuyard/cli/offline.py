"""The commands that need no account."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from gpuyard.cli.arguments import AsJson, ProfileFile, read_profile
from gpuyard.cli.output import print_json, say, show
from gpuyard.cluster.cdk import synthesize
from gpuyard.profile import Profile, ProfileError
from gpuyard.profile.findings import printable
from gpuyard.profile.loader import load_with_warnings
from gpuyard.profile.schema import profile_schema
from gpuyard.profile.starter import starter_profile
from gpuyard.util.errors import InputError


def init(
    file: Annotated[Path, typer.Argument(metavar="[FILE]", help="Where to write it.")] = Path("cluster.yaml"),
    name: Annotated[str, typer.Option(help="The cluster's name.")] = "training",
    region: Annotated[str, typer.Option(help="The AWS region.")] = "us-east-1",
    instance_type: Annotated[str, typer.Option(help="The nodes' type.")] = "g6.8xlarge",
    nodes: Annotated[int, typer.Option(help="How many nodes.")] = 2,
    zone: Annotated[str | None, typer.Option(help="By default the first zone known to offer the type.")] = None,
) -> None:
    """Write a profile to start from."""
    write_starter(file, name=name, region=region, instance_type=instance_type, nodes=nodes, zone=zone)


def write_starter(file: Path, *, name: str, region: str, instance_type: str, nodes: int, zone: str | None) -> None:
    text = starter_profile(name=name, region=region, instance_type=instance_type, nodes=nodes, zone=zone)
    with tempfile.TemporaryDirectory() as folder:
        draft = Path(folder, "draft.yaml")
        draft.write_text(text, encoding="utf-8")
        try:
            load_with_warnings(draft)
        except ProfileError as error:
            # The zone is chosen from the type and the region, so its absence says nothing while those are wrong.
            findings = [f for f in error.findings if f.rule != "one-network"] or error.findings
            lines = (f"--{str(f.path[-1]).replace('_', '-')}: {f.problem}. {f.fix}" for f in findings)
            raise InputError("\n".join(lines)) from None
    try:
        with file.open("x", encoding="utf-8") as stream:
            stream.write(text)
    except OSError as error:
        raise InputError(f"Cannot write {file}: {error.strerror}. Name another file.") from None
    read_profile(file)
    say(f"Wrote {file}. Try it without an account: gpuyard sandbox -- gpuyard deploy {file}")


def validate(
    files: Annotated[list[Path], typer.Argument(metavar="PROFILE...", help="YAML or JSON profiles.")],
    as_json: AsJson = False,
) -> None:
    """Check profiles, and report everything that is wrong."""
    reports = []
    for file in files:
        profile = None
        try:
            loaded = load_with_warnings(file)
            profile, findings = loaded.profile, loaded.warnings
        except ProfileError as error:
            findings = error.findings
        reports.append({"file": str(file), "valid": profile is not None, "findings": [f.to_json() for f in findings]})
        if not as_json:
            for finding in findings:
                say(str(finding))
            if profile:
                show(f"{printable(str(file))}: valid. {_summary(profile)}")
    if as_json:
        print_json({"profiles": reports})
    if not all(report["valid"] for report in reports):
        raise typer.Exit(InputError.exit_status)


def _summary(profile: Profile) -> str:
    parts = [f"{pool.nodes} x {pool.instance_type} ({pool.purchase})" for pool in profile.compute]
    if training := profile.sagemaker:
        parts.append(f"{training.nodes} x {training.instance_type} on SageMaker ({training.purchase})")
    if lustre := profile.storage.lustre:
        parts.append(f"{lustre.capacity_gib} GiB of {lustre.type} Lustre")
    return f"{profile.name} in {profile.region}: {', '.join(parts)}"


def schema() -> None:
    """Print the profile's JSON Schema, for editors."""
    print_json(profile_schema())


def synth(
    file: ProfileFile,
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder for the cloud assembly.")] = Path("cdk.out"),
) -> None:
    """Write the CloudFormation templates. Needs no credentials and no network."""
    read_profile(file)
    for stack in synthesize(file, out):
        show(str(out / f"{stack}.template.json"))


COMMANDS: tuple[Callable[..., None], ...] = (init, validate, schema, synth)
