"""Reads a cloud assembly, the folder that the CDK app writes and the CDK CLI deploys."""

from __future__ import annotations

import json
from pathlib import Path


def stacks_in(assembly: Path) -> dict[str, list[str]]:
    """Returns the names of an assembly's stacks, each with the stacks that it directly depends on."""
    artifacts = json.loads((assembly / "manifest.json").read_bytes())["artifacts"]
    stacks = {name: each for name, each in artifacts.items() if each["type"] == "aws:cloudformation:stack"}
    return {name: [other for other in each.get("dependencies", []) if other in stacks] for name, each in stacks.items()}


def template_file(assembly: Path, stack: str) -> Path:
    return assembly / f"{stack}.template.json"


def count_resources(assembly: Path, stack: str) -> int:
    return len(json.loads(template_file(assembly, stack).read_bytes())["Resources"])
