"""The `schema` command."""

from __future__ import annotations

from gpuyard.cli.output import print_json
from gpuyard.profile.schema import profile_schema


def schema() -> None:
    """Print the profile's JSON Schema, for editors."""
    print_json(profile_schema())
