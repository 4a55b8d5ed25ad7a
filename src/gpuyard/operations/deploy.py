"""What a deploy would do to a cluster, found out before anything changes, and the deploy itself."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from botocore.exceptions import ClientError

from gpuyard.aws.clients import Aws, error_code
from gpuyard.aws.errors import is_denial
from gpuyard.aws.groups import find_groups
from gpuyard.aws.guardduty import remove_guardduty_resources
from gpuyard.aws.stacks import Stack, find_stack, find_stacks
from gpuyard.cluster.cdk import deploy_assembly
from gpuyard.cluster.deployed import deployed_profiles
from gpuyard.cluster.handle import ClusterHandle, holds_a_cluster
from gpuyard.cluster.parts import Parts
from gpuyard.cluster.readiness import require_bucket, require_new_enough, require_not_stuck, require_replaceable
from gpuyard.cluster.recovery_advice import is_replaceable
from gpuyard.cluster.stack_deletion import delete_stack
from gpuyard.profile import Profile
from gpuyard.profile.unsafe_edits import refusals
from gpuyard.state.records import CLUSTER, PoolState, Release
from gpuyard.state.table import Records
from gpuyard.teardown.cloud import Cloud
from gpuyard.teardown.commands import Commands
from gpuyard.util.clock import Clock
from gpuyard.util.errors import InputError, OperationError, OvertakenError
from gpuyard.util.names import BUCKET_OUTPUT, CLUSTER_TAG, Names, StackKind

# CloudFormation starts a bucket's name with the stack's, and cuts that short where both would be too long.
_SURE_PREFIX_LENGTH = 16


@dataclass(frozen=True)
class Plan:
    starting_pools: list[str]
    # Nodes asked for now, by pool.
    running_pools: dict[str, int]
    kept_buckets: list[str]
    has_subscribers: bool = True
    # Stacks that hold no data and nothing that runs, and that CDK would leave behind or could not update.
    abandoned_stacks: tuple[StackKind, ...] = ()
    # What the base stack was built from, if there is one.
    deployed: Profile | None = None
    # A fault of teardown that this deploy leaves as it is.
    teardown_problem: str | None = None


def plan_deploy(aws: Aws, profile: Profile) -> Plan:
    stacks = find_stacks(aws, profile.name)
    cloud = Cloud(aws, profile.name)
    require_new_enough(stacks.get("teardown"))
    for kind, stack in stacks.items():
        if stack.busy:
            raise OperationError(f"{stack.name} is {stack.status}. Deploy again when that has ended.")
        require_not_stuck(cloud, kind, stacks)
    deployed = {kind: stored.profile for kind, stored in deployed_profiles(aws, stacks).items()}
    groups = find_groups(aws, profile.name) if deployed else []
    running = {group.pool: group.desired for group in groups if group.desired or group.instances}
    records = cloud.control() if deployed else None
    # A job that waits for nodes needs its pool as much as one that runs.
    in_use = {*running, *(each.job.pool for each in (cloud.live_jobs(records) if records else ()))}
    unsettled = (
        (job for job in cloud.training_jobs(records, Clock.from_environment().now()) if not job.is_settled)
        if records
        else ()
    )
    endings = (
        f"gpuyard park {profile.name}" if job.result else f"gpuyard cancel {profile.name} {job.job_name}"
        for job in unsettled
    )
    if refused := refusals(profile, deployed, in_use, next(endings, None)):
        lines = "\n".join(f"  {refusal}" for refusal in refused)
        raise InputError(f"Nothing was changed, because these edits are not safe on {profile.name} as it is:\n{lines}")
    if records:
        _require_no_release(profile.name, records)
    known = records.names(PoolState) if records else []
    starting = [pool.name for pool in profile.compute if pool.start and pool.name not in known]
    had_own_bucket = "base" in deployed and deployed["base"].storage.checkpoints.bucket is None
    makes_bucket = profile.storage.checkpoints.bucket is None and not had_own_bucket
    # An address that leaves the profile loses its subscription with this deploy.
    leaving = deployed["base"].alerts.email if deployed else []
    subscribed = profile.alerts.email or (deployed and set(subscriptions(cloud)) - set(leaving))
    moves = "base" in deployed and deployed["base"].storage.checkpoints.bucket != profile.storage.checkpoints.bucket
    if deployed and not moves:
        require_bucket(Parts(cloud), stacks["base"].outputs[BUCKET_OUTPUT])
    to_delete: dict[StackKind, bool] = {
        # Its role imports the bucket's name, which base could not change under it. It is made again at once.
        "sagemaker": profile.sagemaker is None or moves,
        "compute": not profile.compute,
        "lustre": profile.storage.lustre is None and "lustre" in stacks and stacks["lustre"].empty,
    }
    to_delete["teardown"], teardown_problem = (
        _check_teardown(cloud, stacks, bool(starting)) if records else (False, None)
    )
    to_delete |= {kind: True for kind in stacks if is_replaceable(kind, stacks)}
    kept = kept_buckets(aws, profile.name) if makes_bucket else []
    return Plan(
        starting,
        running,
        kept,
        bool(subscribed),
        tuple(kind for kind in to_delete if to_delete[kind] and kind in stacks),
        deployed.get("base"),
        teardown_problem,
    )


def _require_no_release(cluster: str, records: Records) -> None:
    if (release := records.get_if_readable(Release, CLUSTER)) and release.under_way:
        raise OperationError(f"{cluster} is being released. Deploy again when that has ended.")


def _check_teardown(cloud: Cloud, stacks: Mapping[StackKind, Stack], starts_a_pool: bool) -> tuple[bool, str | None]:
    """Whether to replace the teardown stack, and the fault that is left otherwise."""
    stack = stacks.get("teardown")
    if stack is None or stack.failed or stack.empty or (fault := Parts(cloud).teardown_fault(stack)) is None:
        return False, None
    try:
        require_replaceable(cloud, fault, stacks)
    except OperationError:
        if starts_a_pool:
            raise
        return False, fault.problem
    return True, None


def carry_out(
    aws: Aws, profile: Profile, agreed: Plan, assembly: Path, clock: Clock, say: Callable[[str], None]
) -> None:
    """Deploys what was agreed to, once every check has been repeated with other commands kept away."""
    name, region = profile.name, profile.region
    if is_new := not holds_a_cluster(find_stack(aws, name, "base")):
        # Alone and first, because it holds the table through which commands take turns.
        _require_same(agreed, plan_deploy(aws, profile))
        deploy_assembly(assembly, region, [Names(name).stack("base")])
    operator = ClusterHandle(aws, name, clock, say)

    def check(commands: Commands) -> None:
        _require_no_release(name, commands.records)

    with operator.exclusive("deploy", check):
        plan = plan_deploy(aws, profile)
        _require_same(replace(agreed, deployed=plan.deployed) if is_new else agreed, plan)
        for kind in plan.abandoned_stacks:
            delete_stack(aws, name, kind, clock, say)
        base = find_stack(aws, name, "base") if _replaces_subnet(operator.profile, profile) else None
        if base and (advice := remove_guardduty_resources(aws, base, clock, say)):
            say(f"warning: {advice}")
        deploy_assembly(assembly, region)


def _replaces_subnet(old: Profile, new: Profile) -> bool:
    places = [(each.has_network, each.network.zone, each.network.cidr, each.network.vpc_id) for each in (old, new)]
    return places[0] != places[1]


def _require_same(agreed: Plan, now: Plan) -> None:
    if (agreed.deployed, agreed.starting_pools, agreed.abandoned_stacks) != (
        now.deployed,
        now.starting_pools,
        now.abandoned_stacks,
    ):
        raise OvertakenError(
            "Someone has changed the cluster since this deploy was planned, so it has not been carried out. "
            "Deploy again to see what it would do now."
        )


def subscriptions(cloud: Cloud) -> dict[str, bool]:
    """Whether each subscriber has confirmed. Only advice, so a denial gives none."""
    try:
        pages = cloud.aws.sns.get_paginator("list_subscriptions_by_topic").paginate(TopicArn=cloud.topic_arn)
        return {
            each["Endpoint"]: each["SubscriptionArn"].startswith("arn:") for each in pages.search("Subscriptions[]")
        }
    except ClientError as error:
        if is_denial(error) or error_code(error) == "NotFound":
            return {}
        raise


def kept_buckets(aws: Aws, cluster: str, *, as_advice: bool = True) -> list[str]:
    """The buckets that earlier clusters of this name left, newest first. As advice, a denial gives none."""
    prefix = Names(cluster).stack("base")[:_SURE_PREFIX_LENGTH]
    try:
        pages = aws.s3.get_paginator("list_buckets").paginate(Prefix=prefix, BucketRegion=aws.region)
        buckets = sorted(pages.search("Buckets[]"), key=lambda bucket: bucket["CreationDate"], reverse=True)
    except ClientError as error:
        if not (as_advice and is_denial(error)):
            raise
        return []
    return [bucket["Name"] for bucket in buckets if _is_tagged(aws, bucket["Name"], cluster, as_advice)]


def _is_tagged(aws: Aws, bucket: str, cluster: str, as_advice: bool) -> bool:
    try:
        return {"Key": CLUSTER_TAG, "Value": cluster} in aws.s3.get_bucket_tagging(Bucket=bucket)["TagSet"]
    except ClientError as error:
        if (as_advice and is_denial(error)) or error_code(error) in ("NoSuchTagSet", "NoSuchBucket"):
            return False
        raise
