"""Works out what a deploy would do to a cluster and whether its edits are safe, before anything is changed."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from gpuyard.aws.buckets import kept_buckets
from gpuyard.aws.clients import Aws
from gpuyard.aws.stacks import Stack
from gpuyard.backends.schedulers import SCHEDULERS
from gpuyard.cluster.deployed import deployed_profiles
from gpuyard.cluster.parts import Parts
from gpuyard.cluster.readiness import require_bucket, require_new_enough, require_not_stuck, require_replaceable
from gpuyard.cluster.recovery_advice import is_replaceable
from gpuyard.profile import Profile
from gpuyard.profile.unsafe_edits import refusals
from gpuyard.state.records import CLUSTER, PoolState, Release
from gpuyard.state.table import Records
from gpuyard.teardown.clients import ClusterClients
from gpuyard.teardown.scheduler import read_workload
from gpuyard.teardown.workload import Workload
from gpuyard.util.clock import Clock
from gpuyard.util.errors import InputError, OperationError
from gpuyard.util.names import BUCKET_OUTPUT, StackKind


@dataclass(frozen=True)
class Plan:
    """What a deploy would do."""

    starting_pools: list[str]
    # The desired capacity of each pool that has nodes or has requested some.
    running_pools: dict[str, int]
    kept_buckets: list[str]
    has_subscribers: bool = True
    # Stacks to delete first, because CDK would leave them behind or could not update them. They hold no data, and
    # nothing runs in them.
    abandoned_stacks: tuple[StackKind, ...] = ()
    # The profile that the base stack was deployed from, if the stack exists.
    deployed: Profile | None = None
    # A fault of the teardown Lambda that this deploy will not fix.
    teardown_problem: str | None = None


def plan_deploy(aws: Aws, profile: Profile) -> Plan:
    """Finds out what a deploy would do, and raises if it is not safe. It changes nothing."""
    clients = ClusterClients.of(aws, profile.name)
    parts = Parts(aws, clients.id, clients.table, clients.topic)
    stacks = clients.stacks.find_all()
    require_new_enough(stacks.get("teardown"))
    for kind, stack in stacks.items():
        if stack.busy:
            raise OperationError(f"{stack.name} is {stack.status}. Deploy again when that has ended.")
        require_not_stuck(clients.stacks, kind, stacks)
    deployed = {kind: stored.profile for kind, stored in deployed_profiles(aws, stacks).items()}
    groups = clients.groups.find_all() if deployed else []
    running = {group.pool: group.desired for group in groups if group.desired or group.instances}
    records = clients.table.control() if deployed else None
    workload = Workload()
    if records:
        workload = read_workload(SCHEDULERS, clients, records, Clock.from_environment().now()).checked_for_command()
    # A job that waits for nodes needs its pool as much as one that runs.
    in_use = {*running, *(job.pool for job in workload.jobs if job.pool)}
    if refused := refusals(profile, deployed, in_use, command_that_ends_sagemaker_job(profile.name, workload)):
        lines = "\n".join(f"  {refusal}" for refusal in refused)
        raise InputError(f"Nothing was changed, because these edits are not safe on {profile.name} as it is:\n{lines}")
    if records:
        require_no_release(profile.name, records)
    known = records.names(PoolState) if records else []
    starting = [pool.name for pool in profile.compute if pool.start and pool.name not in known]
    had_own_bucket = "base" in deployed and deployed["base"].storage.checkpoints.bucket is None
    creates_bucket = profile.storage.checkpoints.bucket is None and not had_own_bucket
    # An address that is removed from the profile loses its subscription in this deploy.
    deployed_emails = deployed["base"].alerts.email if deployed else []
    subscribed = profile.alerts.email or (deployed and set(clients.topic.subscriptions()) - set(deployed_emails))
    changes_bucket = (
        "base" in deployed and deployed["base"].storage.checkpoints.bucket != profile.storage.checkpoints.bucket
    )
    if deployed and not changes_bucket:
        require_bucket(parts, stacks["base"].outputs[BUCKET_OUTPUT])
    to_delete: dict[StackKind, bool] = {
        # The SageMaker role imports the bucket's name, and base cannot change an export that is in use. The deploy
        # recreates the stack.
        "sagemaker": profile.sagemaker is None or changes_bucket,
        "compute": not profile.compute,
        "lustre": profile.storage.lustre is None and "lustre" in stacks and stacks["lustre"].empty,
    }
    to_delete["teardown"], teardown_problem = (
        _check_teardown(parts, stacks, bool(starting)) if records else (False, None)
    )
    to_delete |= {kind: True for kind in stacks if is_replaceable(kind, stacks)}
    kept = kept_buckets(aws, profile.name) if creates_bucket else []
    return Plan(
        starting_pools=starting,
        running_pools=running,
        kept_buckets=kept,
        has_subscribers=bool(subscribed),
        abandoned_stacks=tuple(kind for kind in to_delete if to_delete[kind] and kind in stacks),
        deployed=deployed.get("base"),
        teardown_problem=teardown_problem,
    )


def require_no_release(cluster: str, records: Records) -> None:
    """Raises if a release is in progress."""
    if (release := records.get_if_readable(Release, CLUSTER)) and release.under_way:
        raise OperationError(f"{cluster} is being released. Deploy again when that has ended.")


def _check_teardown(parts: Parts, stacks: Mapping[StackKind, Stack], starts_a_pool: bool) -> tuple[bool, str | None]:
    """Returns whether to replace the teardown stack, and the fault that remains if it is not replaced."""
    stack = stacks.get("teardown")
    if stack is None or stack.failed or stack.empty or (fault := parts.teardown_fault(stack)) is None:
        return False, None
    try:
        require_replaceable(parts.cluster, fault, stacks)
    except OperationError:
        if starts_a_pool:
            raise
        return False, fault.problem
    return True, None


def command_that_ends_sagemaker_job(cluster: str, workload: Workload) -> str | None:
    """Returns the command that ends a SageMaker job or its warm pool, or None if there is neither."""
    if job := next((job for job in workload.jobs if job.pool is None), None):
        return f"gpuyard cancel {cluster} {job.name}"
    return f"gpuyard park {cluster}" if workload.warm_job_ids else None
