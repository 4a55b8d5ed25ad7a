"""The `preflight` command."""

from __future__ import annotations

import dataclasses

import typer

from gpuyard.cli.arguments import (
    AsJson,
    ProfileFile,
    connect,
    read_profile,
    warning_of_edits,
)
from gpuyard.cli.output import print_json, show
from gpuyard.cli.reports.plan import checks_table
from gpuyard.util.errors import OperationError


def preflight(file: ProfileFile, as_json: AsJson = False) -> None:
    """Check the account: bootstrap, network, reservations, buckets, datasets, keys, image, quotas and billing."""
    from gpuyard.operations.preflight.checks import Preflight, require_account

    profile = read_profile(file)
    aws = connect(profile.region)
    with warning_of_edits(aws, profile.name, file):
        checks = Preflight(aws, profile, require_account(aws, profile), [pool.name for pool in profile.compute]).run()
    failed = any(check.result == "failed" for check in checks)
    if as_json:
        print_json({"failed": failed, "checks": [dataclasses.asdict(check) for check in checks]})
    else:
        show(checks_table(checks))
    if failed:
        raise typer.Exit(OperationError.exit_status)
