"""The commands that start, stop and delete what is deployed."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated

import typer

from gpuyard.cli.arguments import (
    AsJson,
    Cluster,
    Region,
    Yes,
    connect,
    find_cluster,
    find_operator,
    profile_file,
    read_profile,
)
from gpuyard.cli.output import confirm, print_json, say, show
from gpuyard.cli.reports import cluster as reports
from gpuyard.util.clock import Clock, time_text
from gpuyard.util.durations import DAY, duration_text, parse_duration
from gpuyard.util.errors import DeclinedError, InputError, OperationError, OvertakenError
from gpuyard.util.names import BUCKET_OUTPUT
from gpuyard.util.wording import listing

if TYPE_CHECKING:
    from gpuyard.cluster.handle import ClusterHandle

_LONGEST_HOLD = 30 * DAY

OnlyPool = Annotated[str | None, typer.Option("--pool", help="Only this pool. By default all.")]
AtOnce = Annotated[bool, typer.Option("--now", help="Do not wait for working nodes to save their work.")]
Waive = Annotated[
    bool, typer.Option("--lose-unexported-files", help="Delete Lustre without proof that its files are in S3.")
]
ExportAgain = Annotated[
    bool,
    typer.Option(
        "--export-again", help="Set aside the export failures logged so far; a new export must still succeed."
    ),
]


def up(
    cluster: Cluster,
    pool: OnlyPool = None,
    accept_partial_import: Annotated[
        bool, typer.Option("--accept-partial-import", help="Start although Lustre could not import some files from S3.")
    ] = False,
    region: Region = None,
    yes: Yes = False,
) -> None:
    """Start pools, or give them a changed number of nodes. Rebuilds a released cluster first."""
    file = profile_file(cluster)
    edited = {each.name: each.nodes for each in read_profile(file).compute} if file else {}
    operator = find_operator(cluster, region)
    names = operator.pools(pool)
    if not names and not operator.profile.storage.lustre:
        raise InputError(
            f"{operator.profile.name} has no pools. `gpuyard run` starts SageMaker's instances for each job."
        )
    operator.restore_state()
    operator.warn_of_deleted_resources()
    operator.require_room(names)
    pools = [
        p.model_copy(update={"nodes": edited.get(p.name, p.nodes)}) for p in operator.profile.compute if p.name in names
    ]
    say(reports.price_text(operator.profile.model_copy(update={"compute": pools, "sagemaker": None})))
    sizes = {each.name: each.nodes for each in pools}
    groups = operator.cloud.groups()
    for group in groups:
        if group.desired > sizes.get(group.pool, group.desired):
            say(f"This terminates {group.desired - sizes[group.pool]} of {group.pool}'s nodes at once, busy or not.")
    confirm(f"Start {listing(names, 'and') or 'Lustre'}?", yes=yes)
    shown = {group.pool: group.desired for group in groups}
    say("\n".join(operator.up(sizes, shown, accept_partial_import=accept_partial_import)) or "Lustre is up.")


def park(cluster: Cluster, pool: OnlyPool = None, now: AtOnce = False, region: Region = None, yes: Yes = False) -> None:
    """Take pools to zero nodes, once they have saved their work. Lustre stays. --now needs only Auto Scaling."""
    from botocore.exceptions import BotoCoreError, ClientError

    from gpuyard.aws.errors import describe_problem
    from gpuyard.cluster.handle import ClusterHandle
    from gpuyard.operations.park import chosen_groups, park_groups

    aws, name = find_cluster(cluster, region)
    grace, agreed = "at once", yes

    def ask(pools: list[str]) -> None:
        nonlocal agreed
        confirm(
            f"Terminate the nodes of {listing(pools, 'and')} {grace}? What is on their own disks is lost.", yes=agreed
        )
        agreed = True

    try:
        operator = ClusterHandle(aws, name, Clock.from_environment(), say)
        names = operator.pools(pool)
        jobs = [each.job for each in operator.cloud.live_jobs(operator.cloud.control()) if each.job.pool in names]
        for job in jobs:
            say(f"This stops the job {job.spec.name}. `gpuyard run` with --name {job.spec.name} resumes it.")
        grace = grace if now else f"within {duration_text(operator.policy.checkpoint_grace)}"
        if names:
            ask(names)
        operator.park(names, at_once=now, everything=pool is None, known_jobs=None if yes else [job.id for job in jobs])
    except (InputError, DeclinedError, OvertakenError):
        raise
    except (OperationError, BotoCoreError, ClientError) as error:
        if not now or not (groups := chosen_groups(aws, name, pool)):
            raise
        say(f"warning: {error if isinstance(error, OperationError) else describe_problem(error)}")
        say("Going through Auto Scaling alone. Any job on these pools is stopped.")
        ask(names := [group.pool for group in groups])
        park_groups(aws, groups)
        say(f"Parked {listing(names, 'and')}.")
        return
    if names:
        say(f"Parked {listing(names, 'and')}.")
    if operator.profile.sagemaker and pool is None:
        say("Any warm pool on SageMaker is ended. Jobs there go on; `gpuyard cancel` stops one.")


def hold(
    cluster: Cluster,
    length: Annotated[
        str, typer.Option("--for", help="How long, like 4h or 3d. It replaces any earlier hold; 0m lifts it.")
    ],
    pool: OnlyPool = None,
    region: Region = None,
) -> None:
    """Keep idle pools up, and a parked cluster from being released, for a while."""
    seconds = 0 if length == "0" else parse_duration(length)
    if seconds is None or seconds > _LONGEST_HOLD:
        raise InputError(
            f"--for: {length!r} is not a length of time up to {duration_text(_LONGEST_HOLD)}. Write it like 4h."
        )
    operator = find_operator(cluster, region)
    if not operator.pools(pool):
        raise InputError(f"{operator.profile.name} has no pool to hold. To keep Lustre, raise teardown.release_after.")
    for name, state in operator.hold(operator.pools(pool), seconds).items():
        if not seconds:
            say(f"{name} is no longer held.")
        elif state.mode == "up":
            say(f"{name} is held until {time_text(state.hold_until)}. The cap and max_uptime still apply.")
        else:
            say(f"{name} is held until {time_text(state.hold_until)}, but is {state.mode}; `gpuyard up` starts it.")


def _say_what_lustre_loses(waive: bool) -> None:
    from gpuyard.teardown.alerts import LOST_WITH_LUSTRE

    loss = (
        "Whatever Lustre has not exported is lost"
        if waive
        else "Lustre goes once checkpoints and work are proved to be in S3"
    )
    say(f"{loss}. {LOST_WITH_LUSTRE}")


def _refuse_under_a_job(operator: ClusterHandle) -> None:
    """Before the question, so that nobody is asked to agree to what would then be refused."""
    from gpuyard.teardown.commands import require_no_live_job

    operator.restore_state()
    require_no_live_job(operator.cloud, operator.cloud.control(), operator.clock.now())


def release(
    cluster: Cluster,
    now: AtOnce = False,
    export_again: ExportAgain = False,
    waive: Waive = False,
    region: Region = None,
    yes: Yes = False,
) -> None:
    """Park, then delete compute and Lustre, on proof of export. `up` rebuilds them."""
    operator = find_operator(cluster, region)
    _refuse_under_a_job(operator)
    if operator.cloud.stack("lustre"):
        _say_what_lustre_loses(waive)
    confirm(f"Terminate the nodes of {operator.profile.name}, and release it?", yes=yes)
    say("If you stop this command, the release goes on by itself.")
    operator.release(waive=waive, export_again=export_again, at_once=now)
    say(f"Released {operator.profile.name}.")


def destroy(
    cluster: Cluster,
    now: AtOnce = False,
    export_again: ExportAgain = False,
    waive: Waive = False,
    region: Region = None,
    yes: Yes = False,
) -> None:
    """Release, then delete everything else but the checkpoint bucket."""
    from gpuyard.aws.stacks import find_stacks
    from gpuyard.cluster.handle import ClusterHandle, holds_a_cluster
    from gpuyard.operations.destroy import destroy_cluster

    aws, name = find_cluster(cluster, region)
    stacks = find_stacks(aws, name)
    if not stacks:
        say(f"There is no cluster {name} in {aws.region}, so there is nothing to delete.")
        return
    if holds_a_cluster(stacks.get("base")):
        _refuse_under_a_job(ClusterHandle(aws, name, Clock.from_environment(), say))
    say(f"This terminates the nodes and deletes {listing((stack.name for stack in stacks.values()), 'and')}.")
    if "lustre" in stacks:
        _say_what_lustre_loses(waive)
    confirm(f"Destroy {name} in {aws.region}?", yes=yes)
    destroy_cluster(aws, name, Clock.from_environment(), say, waive=waive, export_again=export_again, at_once=now)
    bucket = stacks["base"].outputs.get(BUCKET_OUTPUT) if "base" in stacks else None
    say(f"Destroyed {name}." + (f" The bucket s3://{bucket} is kept, with all that it holds." if bucket else ""))


def sweep(
    region: Region = None,
    apply: Annotated[
        bool, typer.Option("--apply", help="Act on the verdicts. What is not a cluster is never touched.")
    ] = False,
    as_json: AsJson = False,
    yes: Yes = False,
) -> None:
    """List the region's clusters with cost and verdict, and idle GPUs and file systems beside them."""
    from gpuyard.operations.sweep import judge, sweep_region

    aws, clock = connect(region), Clock.from_environment()
    report = sweep_region(aws, clock)
    if apply:
        due = [cluster.name for cluster in report.clusters if cluster.would_act]
        if due and not yes:
            say(reports.sweep_text(report))
            confirm(f"Act on {listing(due, 'and')}?", yes=False)
        # With --yes on all, so that a cron job also keeps the clocks and the spend of a cluster whose function is down.
        clusters = [
            judge(aws, each.name, clock, act=True) if yes or each.name in due else each for each in report.clusters
        ]
        report = dataclasses.replace(report, applied=True, clusters=clusters)
    if as_json:
        print_json(dataclasses.asdict(report))
    else:
        show(reports.sweep_text(report))
    if report.errors or any(cluster.errors for cluster in report.clusters):
        raise typer.Exit(OperationError.exit_status)


COMMANDS: tuple[Callable[..., None], ...] = (up, park, hold, release, destroy, sweep)
