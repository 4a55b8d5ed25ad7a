"""A cluster's state in one report. The field names are the JSON that `gpuyard status --json` prints."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from gpuyard.aws.clients import Aws
from gpuyard.aws.groups import Group, Instance
from gpuyard.aws.stacks import Stack, find_stacks
from gpuyard.cluster.deleted_resources import deleted_resources
from gpuyard.cluster.deployed import stored_profile
from gpuyard.cost.bill import teardown_policy
from gpuyard.jobs.status import JobStatus, job_status, training_job_status
from gpuyard.operations.damage import part_problems, stack_problems
from gpuyard.profile import Pool, Profile, SageMaker
from gpuyard.state.job_records import Job
from gpuyard.state.records import CLUSTER, Decision, LustreState, PoolState, Release, Spend
from gpuyard.state.table import MissingTableError, R, Records, UnreadableRecordError
from gpuyard.teardown.cloud import Cloud
from gpuyard.teardown.observe import SILENT_AFTER, Reports
from gpuyard.teardown.policy import Policy
from gpuyard.teardown.release_schedule import release_due
from gpuyard.teardown.spend import accrue, running_rate
from gpuyard.util.clock import iso_time, time_text
from gpuyard.util.durations import MINUTE
from gpuyard.util.names import BUCKET_OUTPUT, FILE_SYSTEM_OUTPUT, StackKind

State = Literal["absent", "starting", "running", "parking", "parked", "releasing", "released", "failed"]
# A cluster is in the first of these that any of its pools is in.
_POOL_STATES: tuple[State, ...] = ("failed", "starting", "running", "parking", "parked", "released")
_TEARDOWN_LATE_AFTER = 5 * MINUTE


@dataclass(frozen=True)
class NodeStatus:
    id: str
    status: Literal["launching", "booting", "ready", "failed", "unknown", "terminating"]
    detail: str = ""
    warnings: list[str] = field(default_factory=list)
    activity: Literal["active", "setup", "idle", "unknown"] = "unknown"
    why: str = ""
    last_active: str | None = None


@dataclass(frozen=True)
class LastDecision:
    action: str
    rule: int | None
    reason: str
    at: str


@dataclass(frozen=True)
class NextAction:
    action: Literal["park", "wake", "release"]
    cause: str
    at: str


@dataclass(frozen=True)
class PoolStatus:
    name: str
    state: State
    instance_type: str
    purchase: str
    nodes: int
    desired: int
    ready: int
    reason: str
    hold_until: str | None
    decision: LastDecision | None
    next_action: NextAction | None
    instances: list[NodeStatus]
    # Its latest, which may have ended.
    job: JobStatus | None


@dataclass(frozen=True)
class SageMakerStatus:
    instance_type: str
    purchase: str
    nodes: int
    # Those that have not ended, or else the latest.
    jobs: list[JobStatus]
    # By the id of the job that left each.
    warm_pools: list[str]


@dataclass(frozen=True)
class SpendStatus:
    month: str
    usd: float
    hourly_usd: float
    cap_usd: float | None
    # The rate once every pool has the nodes that it has asked for, and no others.
    settled_hourly_usd: float = 0


@dataclass(frozen=True)
class ClusterStatus:
    name: str
    region: str
    state: State
    pools: list[PoolStatus] = field(default_factory=list)
    stacks: dict[str, str] = field(default_factory=dict)
    checkpoints: str | None = None
    file_system_id: str | None = None
    spend: SpendStatus | None = None
    dry_run: bool = False
    # What a release that is under way waits for.
    releasing: str | None = None
    next_action: NextAction | None = None
    problems: list[str] = field(default_factory=list)
    sagemaker: SageMakerStatus | None = None


def cluster_status(aws: Aws, name: str, now: float, *, every_resource: bool = False) -> ClusterStatus:
    """With `every_resource` it also looks for deleted resources, which takes a call for each."""
    stacks = find_stacks(aws, name)
    if not stacks:
        return ClusterStatus(name, aws.region, "absent")
    cloud, statuses = Cloud(aws, name), {stack.name: stack.status for stack in stacks.values()}
    problems = list(stack_problems(cloud, stacks))
    base = stacks.get("base")
    if base is None or not base.was_complete:
        return ClusterStatus(name, aws.region, _cluster_state(stacks, [], None), stacks=statuses, problems=problems)
    profile = stored_profile(aws, base).profile
    policy = teardown_policy(profile)
    try:
        view = _View(cloud, cloud.control(), cloud.reports(), now, problems)
    except MissingTableError as error:
        problems.append(str(error))
        view = _View(cloud, Records(cloud.table, {}), Reports(), now, problems)
    groups = {group.pool: group for group in cloud.groups()}
    pools = [view.pool(pool, groups.get(pool.name)) for pool in profile.compute]
    release, spend = view.record(Release, CLUSTER), view.record(Spend, CLUSTER)
    if release and release.problem and {"lustre", "compute"} & set(stacks):
        problems.append(f"the last release: {release.problem}")
    problems += part_problems(cloud, stacks, view.control, groups, policy)
    problems += deleted_resources(cloud, stacks) if every_resource else []
    if "teardown" in stacks and spend and now - spend.at > _TEARDOWN_LATE_AFTER:
        problems.append(
            f"teardown has not run since {time_text(spend.at)}; see the log group {cloud.names.function_logs}"
        )
    training = view.training(profile.sagemaker) if profile.sagemaker else None
    states = [pool.state for pool in pools] + ([_training_state(training, profile, stacks)] if training else [])
    releasing = (release.waiting_for or release.phase) if release and release.under_way else None
    actions = [pool.next_action for pool in pools] + [None if releasing else view.release(policy, groups, stacks)]
    return ClusterStatus(
        name,
        aws.region,
        _cluster_state(stacks, states, release),
        pools,
        statuses,
        f"s3://{base.outputs[BUCKET_OUTPUT]}/{profile.checkpoint_prefix}/",
        stacks["lustre"].outputs.get(FILE_SYSTEM_OUTPUT) if "lustre" in stacks else None,
        view.spend(policy, spend, groups, "lustre" in stacks),
        policy.dry_run,
        releasing,
        min(filter(None, actions), key=lambda action: action.at, default=None),
        list(dict.fromkeys(problems)),
        training,
    )


def _training_state(training: SageMakerStatus, profile: Profile, stacks: Mapping[StackKind, Stack]) -> State:
    if training.warm_pools or any(job.is_live for job in training.jobs):
        return "running"
    # With nothing running it leaves the word to the pools, or to Lustre.
    return "released" if profile.compute or (profile.storage.lustre and "lustre" not in stacks) else "parked"


def _cluster_state(stacks: Mapping[StackKind, Stack], parts: list[State], release: Release | None) -> State:
    statuses = {stack.status for stack in stacks.values()}
    if any(stack.failed for stack in stacks.values()) or "ROLLBACK_IN_PROGRESS" in statuses:
        return "failed"
    if "DELETE_IN_PROGRESS" in statuses or (release and release.under_way):
        return "releasing"
    if statuses & {"CREATE_IN_PROGRESS", "REVIEW_IN_PROGRESS"}:
        return "starting"
    state: State = next((state for state in _POOL_STATES if state in parts), "failed")
    # A file system that still bills is not released.
    return "parked" if state == "released" and "lustre" in stacks else state


@dataclass(frozen=True)
class _View:
    cloud: Cloud
    control: Records
    reports: Reports
    now: float
    problems: list[str]

    def record(self, kind: type[R], name: str) -> R | None:
        try:
            return self.control.get(kind, name)
        except UnreadableRecordError as error:
            self.problems.append(str(error))
            return None

    def release(
        self, policy: Policy, groups: Mapping[str, Group], stacks: Mapping[StackKind, Stack]
    ) -> NextAction | None:
        releasable: dict[StackKind, Stack] = {
            kind: stack for kind, stack in stacks.items() if kind in ("compute", "lustre")
        }
        try:
            due = release_due(policy, self.control, list(groups.values()), releasable) if releasable else None
        except UnreadableRecordError as error:
            self.problems.append(str(error))
            return None
        return None if due is None else NextAction("release", "release_after", iso_time(due))

    def spend(self, policy: Policy, last: Spend | None, groups: Mapping[str, Group], has_lustre: bool) -> SpendStatus:
        """The rates are those of this moment. The sum is the last pass's, which is what the cap goes by."""
        lustre = self.control.get_if_readable(LustreState, CLUSTER) if has_lustre else None
        jobs = self.cloud.training_jobs(self.control, self.now, lambda job: not job.is_settled)
        present, settled = (
            running_rate(policy, self.control, nodes, lustre)[0] + sum(job.hourly_usd for job in jobs)
            for nodes in (
                {pool: g.nodes for pool, g in groups.items()},
                {pool: g.desired for pool, g in groups.items()},
            )
        )
        month = accrue(last, present, self.now).month
        usd = last.usd if last and last.month == month else 0
        return SpendStatus(month, round(usd, 2), round(present, 2), policy.monthly_cap_usd, round(settled, 2))

    def training(self, settings: SageMaker) -> SageMakerStatus:
        records = sorted(self.cloud.training_jobs(self.control, self.now), key=lambda job: job.submitted_at)
        jobs = [training_job_status(job) for job in [job for job in records if job.result is None] or records[-1:]]
        warm_pools = [job.name for job in records if job.is_warm]
        return SageMakerStatus(settings.instance_type, settings.purchase, settings.nodes, jobs, warm_pools)

    def pool(self, pool: Pool, group: Group | None) -> PoolStatus:
        record = self.record(PoolState, pool.name)
        nodes = [self._node(instance) for instance in (group.instances if group else [])]
        state, reason = self._pool_state(group, record, nodes)
        decision = record.decision if record and group else None
        return PoolStatus(
            pool.name,
            state,
            pool.instance_type,
            pool.purchase,
            pool.nodes,
            group.desired if group else 0,
            sum(node.status == "ready" for node in nodes),
            reason,
            iso_time(record.hold_until) if record and record.hold_until > self.now else None,
            LastDecision(decision.action, decision.rule, decision.reason, iso_time(decision.at)) if decision else None,
            _next_action(decision),
            nodes,
            self._job(pool.name, record),
        )

    def _job(self, pool: str, state: PoolState | None) -> JobStatus | None:
        try:
            job = self.control.get(Job, pool)
            return job_status(self.cloud.snapshot(job), state, self.now) if job else None
        except UnreadableRecordError as error:
            self.problems.append(str(error))
            return None

    def _pool_state(self, group: Group | None, record: PoolState | None, nodes: list[NodeStatus]) -> tuple[State, str]:
        if group is None:
            return "released", ""
        if record and record.awaits_import and not group.desired:
            return "starting", record.reason
        if group.desired == 0 or (record and record.stop):
            return "parking" if nodes else "parked", record.reason if record and record.mode != "up" else ""
        # A node that has gone silent is more likely at work than starting.
        if sum(node.status in ("ready", "unknown") for node in nodes) >= group.desired:
            return "running", ""
        if failed := next((node for node in nodes if node.status == "failed"), None):
            return "failed", f"{failed.id}: {failed.detail}"
        # An instance whose launch is about to be cancelled is listed for a while too.
        in_service = sum(each.lifecycle == "InService" for each in group.instances)
        return "starting", (self.cloud.launch_failure(group) or "") if in_service < group.desired else ""

    def _node(self, instance: Instance) -> NodeStatus:
        if instance.leaving:
            return NodeStatus(instance.id, "terminating")
        if instance.id in self.reports.damaged:
            return NodeStatus(instance.id, "unknown", "its report is damaged")
        if (report := self.reports.by_instance.get(instance.id)) is None:
            return NodeStatus(instance.id, "launching")
        if abs(self.now - report.at) > SILENT_AFTER:
            return NodeStatus(instance.id, "unknown", f"its last report is dated {time_text(report.at)}")
        last_active = None if report.idle_seconds is None else iso_time(report.at - report.idle_seconds)
        return NodeStatus(
            instance.id, report.status, report.detail, report.warnings, report.activity, report.why, last_active
        )


def _next_action(decision: Decision | None) -> NextAction | None:
    if decision is None or not decision.upcoming:
        return None
    first = decision.upcoming[0]
    return NextAction("wake" if first.cause in ("block-start", "retry") else "park", first.cause, iso_time(first.at))
