"""Puts a job on a pool, or cancels it. Both under the cluster's lease, like everything else that starts or parks."""

from __future__ import annotations

import secrets
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace

from gpuyard.cluster.handle import ClusterHandle
from gpuyard.cluster.readiness import require_bucket
from gpuyard.hardware.images import PRESETS
from gpuyard.jobs.access_checks import require_network, require_secrets
from gpuyard.jobs.handover import imported_since
from gpuyard.jobs.package import Archive, pack
from gpuyard.jobs.request import Request
from gpuyard.profile import Pool, Profile
from gpuyard.state.job_records import CANCELLED, Cancel, Job, JobSpec, PastJob, Storage
from gpuyard.state.records import CLUSTER, PoolState, Spend
from gpuyard.state.table import Records
from gpuyard.teardown.commands import Commands
from gpuyard.teardown.decide import block_stop_time
from gpuyard.teardown.spend import cap_time
from gpuyard.util.clock import time_text
from gpuyard.util.durations import DAY, duration_text
from gpuyard.util.errors import InputError, OvertakenError
from gpuyard.util.names import CODE_FOLDER
from gpuyard.util.wording import listing

_WARNS_WITHIN = DAY


def choose_pool(operator: ClusterHandle, name: str | None) -> Pool:
    names = operator.pools(name)
    if not names:
        raise InputError(f"{operator.profile.name} has no pools, only SageMaker. Add `compute` to its profile.")
    if len(names) > 1:
        raise InputError(f"{operator.profile.name} has several pools. Give --pool {listing(names)}.")
    return next(pool for pool in operator.profile.compute if pool.name == names[0])


def code_key(profile: Profile, archive: Archive) -> str:
    return f"{profile.checkpoint_prefix}/{CODE_FOLDER}/{archive.digest}.tar.gz"


def _cancel_advice(operator: ClusterHandle, name: str) -> str:
    return f"Wait for it, or run: gpuyard cancel {operator.profile.name} {name} --region {operator.cloud.region}"


def require_name_free(operator: ClusterHandle, records: Records, name: str) -> None:
    if place := operator.cloud.live_job_names(records, operator.clock.now(), name).get(name):
        raise InputError(f"A job {name} is on {place}, and uses those checkpoints. {_cancel_advice(operator, name)}")


def _limit_warning(limit: str, due: float | None, now: float) -> Iterator[str]:
    if due is not None and due - now < _WARNS_WITHIN:
        yield f"{limit} will stop this job in about {duration_text(due - now)}, at {time_text(due)}"


def cap_warning(operator: ClusterHandle, more_hourly_usd: float) -> Iterator[str]:
    now, policy = operator.clock.now(), operator.policy
    spend = operator.cloud.table.get_if_readable(Spend, CLUSTER) or Spend(CLUSTER, "", 0, 0, now)
    due = cap_time(replace(spend, hourly_usd=spend.hourly_usd + more_hourly_usd), policy.monthly_cap_usd)
    return _limit_warning("the monthly cap", None if policy.dry_run else due, now)


def upload(operator: ClusterHandle, request: Request) -> JobSpec:
    profile, archive = operator.profile, pack(request.folder)
    settings = profile.storage
    storage = Storage(
        operator.bucket,
        profile.checkpoint_prefix,
        lustre=settings.lustre is not None,
        deletions=settings.checkpoints.bucket is None,
        datasets={name: dataset.uri for name, dataset in settings.datasets.items()},
    )
    key = code_key(profile, archive)
    operator.cloud.aws.s3.put_object(Bucket=storage.bucket, Key=key, Body=archive.data)
    environment_key = None if request.image else archive.environment_key
    return JobSpec(
        request.name,
        request.command,
        key,
        storage,
        request.env,
        request.secrets,
        request.image,
        environment_key,
        request.park,
        request.stall_timeout,
        imported_since(operator, request.name),
    )


@dataclass
class Submission:
    operator: ClusterHandle
    pool: Pool
    request: Request

    def check(self) -> bool:
        """Raises for whatever would refuse the job. Returns whether the pool would have to be woken."""
        self.operator.restore_state()
        require_bucket(self.operator.parts, self.operator.bucket)
        operator, records = self.operator, self.operator.cloud.control()
        self._require_free(records)
        require_network(operator.cloud.aws, operator.profile, self.request)
        require_secrets(operator.cloud.aws, operator.profile.name, self.request, has_policies=bool(self.pool.policies))
        operator.require_room([self.pool.name])
        state = records.get_if_readable(PoolState, self.pool.name)
        return state is None or state.mode != "up"

    def _require_free(self, records: Records) -> None:
        for job in (each.job for each in self.operator.cloud.live_jobs(records) if each.job.pool == self.pool.name):
            advice = _cancel_advice(self.operator, job.spec.name)
            raise InputError(f"The pool {job.pool} is busy with the job {job.spec.name}. {advice}")
        require_name_free(self.operator, records, self.request.name)

    def warnings(self) -> Iterator[str]:
        pool, request = self.pool, self.request
        if pool.ami in PRESETS and not (pool.setup or request.image or request.requirements is not None):
            yield f"the image {pool.ami} has no PyTorch. Put torch in a requirements.txt, or give an --image"
        operator, policy, now = self.operator, self.operator.policy, self.operator.clock.now()
        state = operator.cloud.table.get_if_readable(PoolState, pool.name)
        up_since = state.up_since if state and state.mode == "up" else None
        if policy.max_uptime is not None and not policy.dry_run:
            yield from _limit_warning("max_uptime", (up_since or now) + policy.max_uptime, now)
        if pool.purchase == "capacity-block":
            block = operator.cloud.block(str(pool.reservation_id))
            yield from _limit_warning("the end of its Capacity Block", block_stop_time(block, policy), now)
        if not pool.prepaid:
            yield from cap_warning(operator, 0 if up_since else operator.hourly_usd(pool) or 0)

    def submit(self, *, may_start_pool: bool = True) -> Job:
        """`may_start_pool` says whether the person has agreed to the price of starting it."""
        return self.place(upload(self.operator, self.request), may_start_pool=may_start_pool)

    def place(self, spec: JobSpec, *, may_start_pool: bool) -> Job:
        """Records a job whose code is uploaded, once the cluster is ready for it."""

        def check(commands: Commands) -> None:
            self._require_free(commands.records)
            self.operator.require_startable(commands, [self.pool.name])
            group = commands.groups.get(self.pool.name)
            if not may_start_pool and not (group and group.desired):
                raise OvertakenError(
                    f"The pool {self.pool.name} was parked meanwhile, so nothing was started. Repeat this command to "
                    "see the price of starting it."
                )

        if (earlier := self.operator.cloud.table.get_if_readable(Job, self.pool.name)) and earlier.result is None:
            # No pass has seen its end yet, and none could send its alert once this job has taken its place.
            self.operator.one_pass()
        return self.operator.when_ready("run", lambda commands: self._record(commands, spec), check)

    def _record(self, commands: Commands, spec: JobSpec) -> Job:
        records, pool = commands.records, self.pool.name
        if earlier := records.get_if_readable(Job, pool):
            ended = replace(earlier, name=earlier.id, result=commands.cloud.snapshot(earlier).result)
            commands.cloud.table.put(PastJob(**{each.name: getattr(ended, each.name) for each in fields(Job)}))
        # A pool that is up keeps the size that it was given.
        nodes = (pool in commands.groups and commands.groups[pool].desired) or self.pool.nodes
        # The pool first: a pass that finds a job on a parked pool takes it to have been stopped.
        commands.up({pool: nodes})
        reports = commands.cloud.reports().by_instance
        for node in (each.id for each in commands.groups[pool].instances if each.lifecycle == "InService"):
            # They would count against this job's limit, and might fail it before it had begun.
            if node in reports and reports[node].status == "failed":
                commands.lease.require()
                commands.cloud.replace_node(node)
        identifier = f"{spec.name}.{secrets.token_hex(3)}"
        job = Job(pool, identifier, pool, spec, nodes, commands.policy.checkpoint_grace, commands.now)
        commands.lease.require()
        records.save(job)
        return job


def cancel(commands: Commands, job_id: str, *, at_once: bool) -> None:
    for snapshot in (each for each in commands.cloud.live_jobs(commands.records) if each.job.id == job_id):
        job, earlier = snapshot.job, snapshot.job.cancel
        state = commands.records.get_if_readable(PoolState, job.pool)
        # With no node left to carry the cancel out, the job ends here.
        group = commands.groups.get(job.pool)
        no_nodes = group is None or not group.instances or (state and state.mode == "parked")
        if snapshot.progress.phase == "waiting" or no_nodes:
            commands.records.save(snapshot.ended("cancelled", CANCELLED, commands.now).job)
        elif at_once or earlier is None:
            commands.records.save(replace(job, cancel=Cancel(commands.now, 0 if at_once else job.grace)))
