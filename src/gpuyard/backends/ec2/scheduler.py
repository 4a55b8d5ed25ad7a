"""Teardown's side of jobs on pools.

The nodes run and restart a job by themselves. This does what needs more permissions than a node has, or has to happen
while the pool has no nodes: it asks for the pool, looks up the topology, replaces nodes, and ends a job that is stuck.
"""

from __future__ import annotations

from dataclasses import replace

from gpuyard.backends.ec2.alerts import job_alerts
from gpuyard.state.job_records import CANCELLED, Job, JobSnapshot, Outcome, PoolTopology
from gpuyard.state.records import TEMPORARY_CAUSES, PoolSettings, PoolState
from gpuyard.state.table import Records
from gpuyard.teardown.clients import ClusterClients
from gpuyard.teardown.scheduler import HandledPool, Isolation, PassContext, Scheduler
from gpuyard.teardown.workload import Demand, LiveJob, Unknown, Workload
from gpuyard.util.durations import DAY, HOUR, MINUTE, duration_text
from gpuyard.util.wording import count

MOST_WAKES = 16
_FIRST_PAUSE, _LONGEST_PAUSE = 10 * MINUTE, 4 * HOUR
_SILENT_TOO_LONG = 10 * MINUTE
# How long after its grace period a cancel is recorded as done, if no node is left to carry it out.
_CANCEL_TIMEOUT = 30 * MINUTE


def replacement_limit(nodes: int) -> int:
    """How many of a job's nodes may be replaced within 24 hours."""
    return max(3, nodes // 10)


def has_topology(instance_type: str) -> bool:
    """Whether EC2 tells where instances of this type are in the network."""
    return not instance_type.startswith(("g5.", "g6.", "p5.4xlarge"))


def _wakes(snapshot: JobSnapshot) -> int:
    """How often the pool has been woken for the job's current attempt."""
    return snapshot.job.wakes if snapshot.job.woken_for == snapshot.progress.attempt else 0


def _demand(snapshot: JobSnapshot) -> Demand:
    wakes, job = _wakes(snapshot), snapshot.job
    return Demand(
        job.nodes,
        retry_after=min(_FIRST_PAUSE * 2**wakes, _LONGEST_PAUSE) if wakes < MOST_WAKES else None,
        stall_timeout=None if snapshot.progress.phase == "waiting" else job.spec.stall_timeout,
    )


class Ec2Scheduler(Scheduler):
    """Follows the one job that each pool can have."""

    alert_prefix = "job/"
    uses_pools = True

    def __init__(self, clients: ClusterClients, records: Records, now: float) -> None:
        super().__init__(clients, records, now)
        # Each pool's latest job, if it could be read.
        self._jobs: dict[str, JobSnapshot] = {}

    def observe(self, job_name: str | None = None) -> Workload:
        unknown = []
        for pool in self.records.names(Job):
            job = None
            try:
                if job := self.records.get(Job, pool):
                    self._jobs[pool] = self.clients.table.job_snapshot(job)
            except Exception as error:
                subject, prefix = f"the job of {pool}", f"job/{pool}/"
                unknown.append(Unknown(subject, error, prefix, pools=(pool,), blocks_commands=job is not None))
        live = {pool: snapshot for pool, snapshot in self._jobs.items() if snapshot.is_live}
        return Workload(
            jobs=[
                LiveJob(each.job.id, each.job.spec.name, each.job.nodes, place=f"the pool {pool}", pool=pool)
                for pool, each in live.items()
            ],
            demand={pool: _demand(each) for pool, each in live.items() if not each.job.cancel},
            last_ended_at=max((each.result.at for each in self._jobs.values() if each.result), default=None),
            unknown=unknown,
        )

    def drain(self, pool: HandledPool, context: PassContext) -> None:
        """Ends the job of a parked pool, unless it is to wait. The nodes stop their ranks on the pool's own notice."""
        state, group = pool.state, pool.group
        if state.mode != "parked" or (snapshot := self._continuing_job(state)) is None:
            return
        if state.cause not in TEMPORARY_CAUSES:
            self._end(state.name, "stopped", f"the pool was parked: {state.reason}")
        elif _wakes(snapshot) >= MOST_WAKES:
            nodes = count(snapshot.job.nodes, "ready node")
            self._end(state.name, "stopped", f"the pool did not reach {nodes} in {MOST_WAKES} tries: {state.reason}")
        elif group.desired and group.nodes >= group.desired:
            # EC2 gave every node, so it is not capacity that is lacking, and each wake would bill the entire pool.
            # The key `all at TIME` is stored in `Job.replaced`, so it must never be reworded.
            self._count_failures(state.name, {f"all at {state.since:.0f}": state.reason}, whole_pool=True)

    def resume(self, pool: HandledPool, context: PassContext) -> None:
        if (snapshot := self._continuing_job(pool.state)) is None:
            return
        if pool.decision.action == "wake":
            self._save(replace(snapshot.job, wakes=_wakes(snapshot) + 1, woken_for=snapshot.progress.attempt))
        else:
            self._record_topology(pool)
            self._replace_bad_nodes(pool, context)

    def reconcile(self, context: PassContext) -> None:
        for name in list(self._jobs):
            with context.log.isolating(f"the job of {name}", f"job/{name}/"):
                if name in context.pools:
                    self._reconcile_job(context.pools[name], context)
                    continue
                # The job's end would otherwise be news again once its pool has been rebuilt.
                context.log.unchecked_prefixes.append(f"job/{name}/")
                if context.existing_pools is not None and name not in context.existing_pools:
                    self._end_job_of_deleted_pool(name)

    def stop_billing(self, reached_cap_usd: float | None, isolating: Isolation) -> None:
        """These jobs bill only through their pools, which teardown parks itself."""

    def _save(self, job: Job) -> None:
        snapshot = self._jobs[job.name]
        if job != snapshot.job:
            self.records.save(job)
            self._jobs[job.name] = replace(snapshot, job=job)

    def _end(self, pool: str, outcome: Outcome, reason: str) -> None:
        self._save(self._jobs[pool].ended(outcome, reason, self.now).job)

    def _cancel_is_done(self, job: Job, state: PoolState) -> bool:
        """Whether a cancel counts as carried out although no node has reported that."""
        cancel = job.cancel
        return cancel is not None and (state.mode == "parked" or self.now >= cancel.at + cancel.grace + _CANCEL_TIMEOUT)

    def _continuing_job(self, state: PoolState) -> JobSnapshot | None:
        """The pool's job, unless it has ended or `reconcile` is about to end it as cancelled."""
        snapshot = self._jobs.get(state.name)
        return snapshot if snapshot and snapshot.is_live and not self._cancel_is_done(snapshot.job, state) else None

    def _reconcile_job(self, pool: HandledPool, context: PassContext) -> None:
        name, state = pool.settings.name, pool.state
        snapshot = self._jobs[name]
        self._save(replace(snapshot.job, result=snapshot.result))
        if snapshot.is_live and self._cancel_is_done(snapshot.job, state):
            self._end(name, "cancelled", CANCELLED)
        job = self._jobs[name].job
        if job.result and job.spec.park and not job.parked:
            if state.mode == "up" and self.now >= state.hold_until:
                context.stop_pool(name, f"the job {job.spec.name} has ended, and was run with --park")
            # --park applies only once: a pool that was held, or is started again later, is wanted.
            self._save(replace(job, parked=True))
        context.log.alerts += job_alerts(context.log.texts, self._jobs[name], pool.settings, pool.group)

    def _end_job_of_deleted_pool(self, pool: str) -> None:
        """Such a job would otherwise hold up a release, and refuse every new job, for ever."""
        snapshot, settings = self._jobs[pool], self.records.get(PoolSettings, pool)
        if snapshot.is_live and settings and self.clients.groups.exists(settings.group):
            # The group has only lost its tags.
            return
        result = snapshot.result or snapshot.ended("stopped", "its pool was deleted", self.now).result
        self._save(replace(snapshot.job, result=result, parked=True))

    def _record_topology(self, pool: HandledPool) -> None:
        name = pool.settings.name
        earlier = self.records.get_if_readable(PoolTopology, name)
        known = earlier.paths if earlier else {}
        paths = {each.id: known.get(each.id, []) for each in pool.group.instances if not each.leaving}
        missing = [node for node, path in paths.items() if not path]
        found = self.clients.instances.topology(missing) if has_topology(pool.settings.instance_type) else None
        paths |= {node: (found or {}).get(node, []) for node in missing}
        if (topology := PoolTopology(name, paths, has_topology=found is not None)) != earlier:
            self.records.save(topology)

    def _replace_bad_nodes(self, pool: HandledPool, context: PassContext) -> None:
        name, bad = pool.settings.name, {}
        for node in (each.id for each in pool.group.instances if each.lifecycle == "InService"):
            report = context.reports.by_instance.get(node)
            silence = self.now - pool.state.heard.get(node, [0, self.now])[1]
            if report and report.status == "failed":
                bad[node] = f"{node}: {report.detail}"
            elif report and silence >= _SILENT_TOO_LONG and self._jobs[name].progress.phase == "waiting":
                bad[node] = f"{node}: silent for {duration_text(silence)}"
        if bad and self._count_failures(name, bad, whole_pool=False):
            for node in bad:
                context.lease.require()
                self.clients.groups.replace_node(node)

    def _count_failures(self, pool: str, failures: dict[str, str], *, whole_pool: bool) -> bool:
        """Counts failures against the job's daily limit, and returns whether it is kept. Beyond it, the job fails.

        `failures` gives the reason for each instance id, or for one failed start of the whole pool.
        """
        job = self._jobs[pool].job
        earlier = {key: at for key, at in job.replaced.items() if at > self.now - DAY}
        recent = dict.fromkeys(failures, self.now) | earlier
        if len(recent) <= replacement_limit(job.nodes):
            self._save(replace(job, replaced=recent))
            return True
        # A spare node that fails is no reason to end an attempt that is running.
        if whole_pool or self._jobs[pool].progress.phase == "waiting":
            nodes, example = count(len(recent), "node"), min(failures.values())
            self._end(pool, "failed", f"{nodes} failed within a day, so no more are replaced. {example}")
        return False
