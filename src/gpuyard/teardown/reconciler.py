"""One pass over a cluster: observe, decide, act, and record the reason."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from gpuyard.aws import metrics
from gpuyard.aws.groups import Group
from gpuyard.aws.stacks import Stack
from gpuyard.backends.ec2.scheduler import JobKeeper, waiting_job
from gpuyard.backends.sagemaker import scheduler as training_jobs
from gpuyard.backends.sagemaker.records import TrainingJob
from gpuyard.state.job_records import Job, JobSnapshot
from gpuyard.state.lease import Lease
from gpuyard.state.operation import current_operation
from gpuyard.state.records import (
    CLUSTER,
    Decision,
    LustreState,
    PoolSettings,
    PoolState,
    Release,
    Spend,
    StopRequest,
    SubstitutePoolState,
)
from gpuyard.state.table import UnreadableRecordError
from gpuyard.teardown import notify
from gpuyard.teardown.alerts import REMEDY_IN_OWN_APP, Alert, Alerts
from gpuyard.teardown.cloud import Cloud
from gpuyard.teardown.decide import Situation, decide
from gpuyard.teardown.imports import ImportStatus
from gpuyard.teardown.lustre_watch import LustreWatch
from gpuyard.teardown.observe import Reports, observe_pool, reconcile
from gpuyard.teardown.policy import Policy
from gpuyard.teardown.release import COPY_TIMEOUT, Releaser
from gpuyard.teardown.release_schedule import reason_to_cancel_release, release_due
from gpuyard.teardown.spend import accrue, cap_time, running_rate
from gpuyard.util.clock import Clock
from gpuyard.util.errors import OperationError
from gpuyard.util.names import CLUSTER_TAG, POOL_TAG, StackKind

_RELEASED_STACKS: tuple[StackKind, ...] = ("compute", "lustre")


@dataclass
class Outcome:
    decisions: dict[str, Decision] = field(default_factory=dict)
    spend: Spend | None = None
    release: Release | None = None
    release_due: float | None = None
    errors: list[str] = field(default_factory=list)
    training_jobs: list[TrainingJob] = field(default_factory=list)


def ask_to_stop(state: PoolState, decision: Decision, deadline: float) -> PoolState:
    request = StopRequest(f"{decision.at:.3f}", deadline, decision.reason)
    return replace(
        state, mode="stopping", since=decision.at, cause=decision.cause, reason=decision.reason, stop=request
    )


class Reconciler:
    """Without a lease it only judges, and changes nothing."""

    def __init__(self, cloud: Cloud, policy: Policy, clock: Clock, lease: Lease | None) -> None:
        self.cloud, self.policy, self.lease = cloud, policy, lease
        self.outcome = Outcome()
        self.records = cloud.control()
        self.groups = cloud.groups()
        self.stacks: dict[StackKind, Stack] | None = None
        self.reports = Reports(readable=False)
        self._alerts: list[Alert] = []
        self._unjudged_alerts: list[str] = []
        self._states: dict[str, PoolState] = {}
        with self._apart("the stacks"):
            kinds = _RELEASED_STACKS if policy.has_stacks else ()
            self.stacks = {kind: stack for kind in kinds if (stack := cloud.stack(kind))}
        # Last, so that the reports are as fresh as they can be when they are judged.
        with self._apart("the nodes' reports", "pool/"):
            self.reports = cloud.reports()
        self.now = clock.now()
        self._texts = Alerts(policy, cloud.region, self.now)
        self._operation = current_operation(self.records, (lease.clock if lease else Clock()).now())
        self._watch = LustreWatch(cloud, self.records, self.now, (self.stacks or {}).get("lustre"))
        self._import: ImportStatus | None = None

    @contextlib.contextmanager
    def _apart(self, subject: str, *alert_prefixes: str) -> Iterator[None]:
        """Whatever goes wrong with one subject, the others are still handled."""
        try:
            yield
        except Exception as error:
            logging.getLogger(__name__).debug("cannot handle %s", subject, exc_info=True)
            self.outcome.errors.append(f"{subject}: {error or repr(error)}")
            # These events may only seem to be over, and would be sent again when they are seen again.
            self._unjudged_alerts += [*alert_prefixes, "release/"]
            if isinstance(error, UnreadableRecordError):
                self._alerts.append(self._texts.of_damage(subject, str(error)))

    def run(self) -> Outcome:
        for name in self.records.names(TrainingJob):
            with self._apart(f"the SageMaker job {name}", f"training/{name}/"):
                if job := self.records.get(TrainingJob, name):
                    self.outcome.training_jobs.append(self.cloud.observed(job, self.now))
        with self._apart("the month's spend", "cap/"):
            self._count_spend()
        for job in self.outcome.training_jobs if self.lease else ():
            with self._apart(f"the SageMaker job {job.name}", f"training/{job.name}/"):
                self._keep_training_job(job)
        with self._apart("the file system's import", "import/"):
            self._import = self._watch.follow_import(save=self.lease is not None)
            if self._import and self._import.problem:
                self._alerts.append(self._texts.of_import(self._import.problem, self._import.lustre))
        for name in sorted({*self.records.names(PoolSettings), *(group.pool for group in self.groups)}):
            with self._apart(f"the pool {name}", f"pool/{name}/", f"job/{name}/"):
                self._handle_pool(name)
        if self.lease:
            with self._apart("the jobs of deleted pools"):
                self._end_jobs_without_a_pool(self.lease)
            with self._apart("the file system"):
                if self._lustre():
                    self._watch.follow_writers(self.groups, self._states.values())
            with self._apart("the file system's links", "link/"):
                self._alerts += map(self._texts.of_link, self._watch.keep_exports_on(self.lease, self.groups))
        with self._apart("the release"):
            self._handle_release()
        if self.lease:
            self._tell()
        return self.outcome

    def _lustre(self) -> LustreState | None:
        gone = self.stacks is not None and "lustre" not in self.stacks
        return None if gone else self.records.get_if_readable(LustreState, CLUSTER)

    def _count_spend(self) -> None:
        cap, nodes = self.policy.monthly_cap_usd, {group.pool: group.nodes for group in self.groups}
        hourly, unpriced = running_rate(self.policy, self.records, nodes, self._lustre())
        if cap is not None:
            self.outcome.errors += (
                f"the cap cannot count the pool {pool}: give it usd_per_node_hour" for pool in unpriced
            )
        earlier, on_record = self.records.get(Spend, CLUSTER), self.records.names(TrainingJob)
        spend = training_jobs.with_training(
            accrue(earlier, hourly, self.now), earlier, self.outcome.training_jobs, on_record
        )
        spend = replace(spend, cap_reached=cap is not None and spend.usd >= cap and not self.policy.dry_run)
        self.outcome.spend = spend
        self._alerts += self._texts.of_spend(spend)
        if self.lease:
            self.records.save(spend)

    def _keep_training_job(self, job: TrainingJob) -> None:
        cap_reached = self.outcome.spend is not None and self.outcome.spend.cap_reached
        job = training_jobs.keep(self.cloud, self.records, job, self.policy.monthly_cap_usd if cap_reached else None)
        self._alerts += self._texts.of_training_job(job)

    def _handle_pool(self, name: str) -> None:
        settings = self.records.get(PoolSettings, name)
        group = next((group for group in self.groups if settings and group.name == settings.group), None)
        if settings is None or group is None:
            self._handle_incomplete_pool(name, settings)
            return
        state = reconcile(name, self._pool_state(name), group, self.now)
        state, facts = observe_pool(state, group, self.reports, self.now)
        situation = Situation(self.now, self.policy, settings, state, facts, surely_no_job=False)
        import_failed = bool(self._import and self._import.problem)
        situation = replace(situation, start_obstacle=self._start_obstacle(), import_failed=import_failed)
        snapshot = None
        with self._apart(f"the job of {name}", f"job/{name}/"):
            snapshot = self._snapshot(name)
            situation = replace(
                situation, job=waiting_job(snapshot, state), surely_no_job=snapshot is None or not snapshot.is_live
            )
        if spend := self.outcome.spend:
            situation = replace(situation, cap_at=cap_time(spend, self.policy.monthly_cap_usd))
        situation = self._with_metrics(self._with_reservation(situation))
        decision = decide(situation)
        if decision.cause == "shortage":
            with self._apart(f"the launches of {name}"):
                decision = decide(replace(situation, launch_failure=self.cloud.launch_failure(group)))
        self.outcome.decisions[name] = decision
        self._states[name] = self._act(self.lease, situation, decision, group) if self.lease else situation.state
        # A substitute does not know why the pool was parked, and so whether its job should wait or end.
        if self.lease and snapshot and not isinstance(state, SubstitutePoolState):
            with self._apart(f"the job of {name}", f"job/{name}/"):
                keeper = JobKeeper(self.cloud, self.records, self.lease, self.now, snapshot)
                self._tend_job(keeper, settings, decision, group)
        self._alerts += self._texts.of_pool(replace(situation, state=self._states[name]), decision, group)

    def _handle_incomplete_pool(self, name: str, settings: PoolSettings | None) -> None:
        """Handles a pool that lacks its settings or its group."""
        compute = (self.stacks or {}).get("compute")
        is_deleted = compute.failed if compute else self.policy.has_stacks and self.stacks is not None
        # CloudFormation deletes a pool's settings before its group, so a deletion that fails can leave nodes behind.
        has_nodes = any(group.pool == name and (group.desired or group.instances) for group in self.groups)
        if (compute and compute.busy) or (is_deleted and not has_nodes):
            return
        if settings is None:
            raise OperationError("its settings are missing. `gpuyard up` and `gpuyard park` write them again")
        if self.cloud.group_exists(settings.group):
            raise OperationError(
                f"its Auto Scaling group {settings.group} cannot be found by its tags. Give it the tags "
                f"{CLUSTER_TAG}={self.policy.cluster} and {POOL_TAG}={name} again"
            )
        state = self.records.get(PoolState, name)
        if self.lease and state and (state.mode != "parked" or state.cause == "block-start"):
            self.records.save(state.parked(self.now, "hand", "its Auto Scaling group was deleted"))
        self._alerts.append(self._texts.of_deleted_group(name))

    def _pool_state(self, name: str) -> PoolState | None:
        """The pool's record, or a substitute for one that cannot be read."""
        unused = SubstitutePoolState(name, "parked", 0, "its record could not be read", "hand")
        substitute = self.records.get_if_readable(SubstitutePoolState, name) or unused
        with self._apart(f"the pool {name}", f"pool/{name}/", f"job/{name}/"):
            state = self.records.get(PoolState, name)
            if self.lease and substitute != unused:
                # So that its clocks start afresh if the record is ever damaged again.
                with self._apart(f"the substitute record of {name}"):
                    self.records.save(unused)
            return state
        return substitute

    def _snapshot(self, pool: str) -> JobSnapshot | None:
        job = self.records.get(Job, pool)
        return self.cloud.snapshot(job) if job else None

    def _start_obstacle(self) -> str | None:
        if self.lease and not self.cloud.unattended:
            # That the Lambda runs is the proof that something will park the pool again.
            return "only the teardown Lambda starts a pool unasked"
        if self._operation:
            return f"`gpuyard {self._operation.command}` is changing the cluster"
        if self.stacks is None:
            return "the stacks cannot be read"
        for stack in self.stacks.values():
            if stack.busy or stack.never_completed or stack.status == "DELETE_FAILED":
                return f"{stack.name} is {stack.status}"
        if self._import:
            return self._import.obstacle
        lustre = self._lustre()
        return (
            "it is not known whether Lustre has finished its import" if lustre and not lustre.imported_links else None
        )

    def _with_reservation(self, situation: Situation) -> Situation:
        settings, state = situation.settings, situation.state
        if settings.prepaid and (state.mode == "up" or state.cause == "block-start"):
            with self._apart(f"the reservation of {settings.name}", f"pool/{settings.name}/"):
                found = self.cloud.block(str(settings.reservation_id))
                is_block = settings.purchase == "capacity-block"
                return replace(situation, block=found) if is_block else replace(situation, reservation=found)
        return situation

    def _with_metrics(self, situation: Situation) -> Situation:
        """Asks EC2 about the nodes that cannot be read, once nothing else keeps their pool."""
        settings, state = situation.settings, situation.state
        if not situation.metrics_may_decide:
            return replace(situation, state=replace(state, idle_by_metrics_since=None))
        doubt: str | None = "EC2's metrics cannot be read"
        with self._apart(f"EC2's metrics of {settings.name}"):
            periods = metrics.required_periods(self.policy.unknown_after or 0, self.now)
            loads = self.cloud.loads(settings.instance_type, situation.facts.unreadable, periods.start, self.now)
            doubt = metrics.doubt_of_idleness(loads, periods)
        since = None if doubt else state.idle_by_metrics_since or self.now
        return replace(situation, state=replace(state, idle_by_metrics_since=since), metrics_doubt=doubt)

    def _tend_job(self, keeper: JobKeeper, settings: PoolSettings, decision: Decision, group: Group) -> None:
        state = self._states[settings.name]
        keeper.tend(settings, state, decision, group, self.reports)
        if not keeper.snapshot.is_live:
            if keeper.is_to_park(state):
                reason = f"the job {keeper.job.spec.name} has ended, and was run with --park"
                deadline = self.now + self.policy.checkpoint_grace
                state = ask_to_stop(state, Decision("stop", reason, None, "job", self.now), deadline)
                self.records.save(state)
                self._states[settings.name] = state
            keeper.note_parking()
        self._alerts += self._texts.of_job(keeper.snapshot, settings, group)

    def _end_jobs_without_a_pool(self, lease: Lease) -> None:
        """Or they would hold up a release, and refuse every new job, for ever."""
        compute = (self.stacks or {}).get("compute")
        if self.stacks is None or (compute and compute.busy):
            return
        for pool in sorted({*self.records.names(Job)} - {group.pool for group in self.groups}):
            with self._apart(f"the job of {pool}", f"job/{pool}/"):
                snapshot, settings = self._snapshot(pool), self.records.get(PoolSettings, pool)
                if snapshot and not (snapshot.is_live and settings and self.cloud.group_exists(settings.group)):
                    JobKeeper(self.cloud, self.records, lease, self.now, snapshot).pool_is_gone()

    def _act(self, lease: Lease, situation: Situation, decision: Decision, group: Group) -> PoolState:
        state, action = situation.state, decision.action
        release = self.records.get(Release, CLUSTER) if action == "wake" else None
        # A dry run holds back teardown's own ideas, not what a person has asked for.
        asked_for = state.mode == "stopping" or state.awaits_import
        if (self.policy.dry_run and not asked_for) or (release and release.under_way):
            action = "keep"
        if action == "stop" and not self.policy.checkpoint_grace:
            action = "park"
        if action == "stop":
            reclaimed_at = situation.block.reclaimed_at if situation.block else float("inf")
            state = ask_to_stop(state, decision, min(self.now + self.policy.checkpoint_grace, reclaimed_at))
        elif action == "park":
            self.records.save(replace(state, mode="parking", cause=decision.cause, reason=decision.reason))
            lease.require()
            self.cloud.resize(group, 0)
            state = state.parked(self.now, decision.cause or "hand", decision.reason)
        elif action == "wake":
            # The group first: if this pass ends here the next sees a running pool, and the wake is not lost.
            lease.require()
            self.cloud.resize(group, situation.job.nodes if situation.job else situation.settings.nodes)
            state = state.started(self.now, decision.reason)
        elif state.mode == "parked" and decision.cause == "block-end":
            # It waits no longer, and so no longer holds up a release.
            state = state.parked(self.now, decision.cause, decision.reason)
        elif state.awaits_import and situation.first_start_called_off:
            state = state.parked(self.now, "deploy", f"it was never started: {situation.first_start_called_off}")
        self.records.save(state := replace(state, decision=decision))
        if state.mode == "parked" and any(instance.protected for instance in group.instances):
            lease.require()
            self.cloud.unprotect(group)
        return state

    def _handle_release(self) -> None:
        release = self.outcome.release = self.records.get(Release, CLUSTER)
        # After any trouble in this pass, what is known of the cluster is too little to begin deleting it.
        if self.stacks and not self.outcome.errors and not (release and release.under_way):
            due = self.outcome.release_due = release_due(self.policy, self.records, self.groups, self.stacks)
            # An import that never ends must not keep the file system billing untold. The release reports it.
            importing = self._import and self._import.waiting_for and self.now < (due or 0) + COPY_TIMEOUT
            building = self._operation or importing
            if self.lease and due is not None and self.now >= due and not (self.policy.dry_run or building):
                # The last problem stands until it is overcome, so that each new try does not raise it again.
                last = self._unless_outdated(release)
                release = Release(CLUSTER, "compute", self.now, self.now, problem=last.problem if last else "")
                self.records.save(release)
        try:
            if self.lease and release and release.under_way:
                reason_to_cancel = reason_to_cancel_release(release, self.records, self.groups, self.now)
                Releaser(
                    self.cloud,
                    self.records,
                    self.lease,
                    self.reports,
                    self.now,
                    release,
                    self.policy.checkpoint_grace,
                    reason_to_cancel,
                ).advance()
        finally:
            release = self.outcome.release = self.records.get(Release, CLUSTER)
            lustre = self._lustre()
            # Someone who is waiting for `up` to build a file system is not to be told that it will be released.
            is_being_built = self._operation and (lustre is None or lustre.writer_seen_at is None)
            due = None if is_being_built or (release and release.under_way) else self.outcome.release_due
            if not any(group.desired for group in self.groups):
                self._alerts += self._texts.of_release(self._unless_outdated(release), due, lustre, self.stacks == {})

    def _unless_outdated(self, release: Release | None) -> Release | None:
        """A release that ended before the cluster last ran says nothing about it now."""
        ran_since = release and any(state.since > release.phase_since for state in self._states.values())
        return None if release and ran_since and not release.under_way else release

    def _tell(self) -> None:
        if not self.policy.has_stacks:
            self._alerts = [replace(alert, remedy=REMEDY_IN_OWN_APP) for alert in self._alerts]
        for name, state in self._states.items():
            with self._apart(f"the notice to {name}"):
                nodes = sum(group.desired for group in self.groups if group.pool == name)
                notify.update_notice(self.records, state, self._alerts, nodes)
        # A released pool's job is not looked at, and its end would be news again once the pool is rebuilt.
        self._unjudged_alerts += (f"job/{pool}/" for pool in self.records.names(Job) if pool not in self._states)
        ledger = notify.Ledger(self.records, self._alerts, self._unjudged_alerts, self.now)
        for alert in list(self._alerts):
            if ledger.is_due(alert):
                with self._apart("an alert"):
                    self.cloud.publish(alert.what, alert.text)
                    ledger.note_sent(alert)
        with self._apart("the record of alerts"):
            ledger.save()
