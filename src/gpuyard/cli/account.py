"""The commands that need an account. Each imports what it uses, to keep boto3 out of the offline ones."""

from __future__ import annotations

import dataclasses
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from gpuyard.cli.arguments import (
    AsJson,
    Cluster,
    ProfileFile,
    Region,
    Yes,
    connect,
    find_cluster,
    read_profile,
)
from gpuyard.cli.output import confirm, print_json, say, show
from gpuyard.cli.reports import cluster as reports
from gpuyard.cluster.cdk import find_cli, synthesize
from gpuyard.util.clock import Clock
from gpuyard.util.errors import OperationError

_WATCH_SECONDS = 15


def preflight(file: ProfileFile, as_json: AsJson = False) -> None:
    """Check the account: bootstrap, network, reservations, buckets, datasets, keys, image, quotas and billing."""
    from gpuyard.operations.preflight.checks import Preflight, require_account

    profile = read_profile(file)
    aws = connect(profile.region)
    checks = Preflight(aws, profile, require_account(aws, profile), [pool.name for pool in profile.compute]).run()
    failed = any(check.result == "failed" for check in checks)
    if as_json:
        print_json({"failed": failed, "checks": [dataclasses.asdict(check) for check in checks]})
    else:
        show(reports.checks_table(checks))
    if failed:
        raise typer.Exit(OperationError.exit_status)


def deploy(
    file: ProfileFile,
    yes: Yes = False,
    skip_preflight: Annotated[bool, typer.Option("--skip-preflight", help="Leave out the account's checks.")] = False,
) -> None:
    """Check the account, show the price, refuse unsafe edits, and deploy with the CDK CLI."""
    from gpuyard.aws.stacks import find_stack
    from gpuyard.cluster.handle import ClusterHandle, holds_a_cluster
    from gpuyard.operations.deploy import carry_out, plan_deploy, subscriptions
    from gpuyard.operations.preflight.checks import Preflight, require_account
    from gpuyard.teardown.cloud import Cloud

    profile = read_profile(file)
    aws = connect(profile.region)
    account = require_account(aws, profile)
    clock = Clock.from_environment()
    if holds_a_cluster(find_stack(aws, profile.name, "base")):
        operator = ClusterHandle(aws, profile.name, clock, say)
        operator.restore_state()
        operator.warn_of_deleted_resources()
    plan = plan_deploy(aws, profile)
    with tempfile.TemporaryDirectory(prefix="gpuyard-") as assembly:
        if not skip_preflight:
            checks = Preflight(aws, profile, account, plan.starting_pools).run()
            say(reports.checks_table(checks))
            if any(check.result == "failed" for check in checks):
                raise OperationError("Preflight failed, so nothing was changed.")
        # Before the question, so that an edit made while it waits cannot slip past the checks.
        synthesize(file, Path(assembly))
        # Raises without a usable CDK CLI, before a stack is deleted that only the CLI could create again.
        find_cli(Path(assembly))
        say(f"\n{reports.plan_text(profile, plan)}\n")
        confirm(f"Deploy {profile.name} to {account} in {profile.region}?", yes=yes)
        carry_out(aws, profile, plan, Path(assembly), clock, say)
    if unconfirmed := [
        address for address, confirmed in subscriptions(Cloud(aws, profile.name)).items() if not confirmed
    ]:
        say(f"warning: {', '.join(unconfirmed)} will get no alert until the link in AWS's email is followed.")
    say(f"Deployed. Follow the nodes with: gpuyard status {profile.name} --region {profile.region}")


def status(
    cluster: Cluster,
    region: Region = None,
    as_json: AsJson = False,
    watch: Annotated[bool, typer.Option("--watch", help="Go on showing it; with --json, one line each time.")] = False,
) -> None:
    """Show the nodes and their activity, the spend, teardown's last decision and what is due next."""
    from gpuyard.operations.status import cluster_status

    aws, name = find_cluster(cluster, region)
    clock = Clock.from_environment()
    while True:
        report = cluster_status(aws, name, clock.now(), every_resource=True)
        if as_json:
            print_json(dataclasses.asdict(report), one_line=watch)
        else:
            show(reports.status_text(report, clock.now()), replacing=watch)
        if not watch:
            return
        clock.sleep(_WATCH_SECONDS)


COMMANDS: tuple[Callable[..., None], ...] = (preflight, deploy, status)
