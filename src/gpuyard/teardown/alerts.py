"""What people are told: what happens, when, what it costs, and the command that prevents it. Pure.

Each pass lists the events that last at that moment. An event is sent when its key first appears, and
again and again if it is one that costs money for as long as it lasts.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass

from gpuyard.aws.groups import LAUNCHES_SUSPENDED, Group
from gpuyard.state.job_records import Result
from gpuyard.state.records import ASKED_FOR, Decision, LustreState, PoolState, Release, Spend, Upcoming
from gpuyard.teardown import first_release
from gpuyard.teardown.decide import Situation
from gpuyard.teardown.observe import LONG_TELEMETRY_GAP
from gpuyard.teardown.policy import Policy, warning_lead
from gpuyard.teardown.proof import UnavailableAssociation
from gpuyard.teardown.spend import cap_time
from gpuyard.util.clock import time_text
from gpuyard.util.durations import DAY, HOUR, MINUTE, duration_text
from gpuyard.util.names import ClusterId

CAP_PERCENTAGES = (50, 80, 100)
REPEAT_AFTER = 6 * HOUR
# Large nodes take some minutes to shut down.
_LINGERING_AFTER = 20 * MINUTE
_LATE_START_AFTER = 30 * MINUTE
# The commands need the stacks of a profile.
REMEDY_IN_OWN_APP = (
    "work on the nodes, change AutoTeardown's `limits`, or set the Auto Scaling group's desired capacity"
)
LOST_WITH_LUSTRE = "Whatever was written to /fsx outside /fsx/checkpoints and /fsx/work is lost, /fsx/scratch included."
# Is shown on no node's terminals.
NO_POOL = ""
_LONGEST_PROBLEM = 2000
_RAISE = "raise `{}` in the profile and run `gpuyard deploy PROFILE`"


@dataclass(frozen=True)
class Alert:
    key: str
    what: str
    when: str
    cost: str
    remedy: str
    # None is for the nodes of every pool.
    pool: str | None = None
    # In seconds. None sends it once.
    repeat_after: float | None = None
    # The key under which the first release's Lambda records this event, where that differs from `key`.
    first_release_key: str | None = None

    @property
    def text(self) -> str:
        return f"{self.what}\nWhen: {self.when}\nCost: {self.cost}\nTo act: {self.remedy}"


def hourly_text(usd: float | None) -> str:
    return "an unknown amount" if usd is None else f"${usd:,.2f} an hour"


@dataclass(frozen=True)
class Alerts:
    policy: Policy
    region: str
    now: float

    def command(self, verb: str, *arguments: str) -> str:
        return ClusterId(self.policy.cluster, self.region).command(verb, *arguments)

    def time(self, moment: float) -> str:
        return f"{time_text(moment)}, in {duration_text(moment - self.now)}" if moment > self.now else time_text(moment)

    def _is_to_be(self) -> str:
        return "would be (dry run)" if self.policy.dry_run else "will be"

    def _pool_alert(
        self, it: Situation, key: str, what: str, when: float, remedy: str, repeat_after: float | None = None
    ) -> Alert:
        pool, price = it.settings.name, hourly_text(it.settings.hourly_usd(it.facts.desired or it.settings.nodes))
        cost = f"its nodes cost {price} while they run" + (", paid in advance" if it.prepaid else "")
        text = f"The pool {pool} {what}."
        return Alert(f"pool/{pool}/{key}", text, self.time(when), cost, remedy, pool, repeat_after)

    def of_pool(self, it: Situation, decision: Decision, group: Group) -> Iterator[Alert]:
        """`it` has the pool's state as the pass has left it."""
        settings, state, only = it.settings, it.state, ("--pool", it.settings.name)
        alert = functools.partial(self._pool_alert, it)
        # A pool that is rebuilt after a release is still parked for its old reason, which is no news.
        by_teardown = state.cause not in (*ASKED_FOR, "deploy", "block-start") and state.since >= settings.created_at
        if state.mode == "parked" and by_teardown:
            yield alert(f"parked/{state.since}", f"was parked: {state.reason}", state.since, self._resume(state, only))
        elif state.stop:
            what = f"is being parked, so save your work now: {state.reason}"
            if state.cause not in ASKED_FOR:
                yield alert(f"stopping/{state.stop.id}", what, state.stop.deadline, self._resume(state, only))
        elif decision.action in ("stop", "park", "wake") and self.policy.dry_run:
            verb = "woken" if decision.action == "wake" else "parked"
            remedy = f"{self.command('up' if decision.action == 'wake' else 'park', *only)}, or switch `dry_run` off"
            yield alert(
                f"dry-run/{decision.cause}", f"would be {verb} now (dry run): {decision.reason}", self.now, remedy, DAY
            )
        elif decision.action == "alert" and decision.cause:
            remedy = f"give it work, or look at {self.command('status')}"
            yield alert(decision.cause, f"is prepaid and not in use: {decision.reason}", self.now, remedy, DAY)
        elif state.mode == "up":
            yield from self._of_kept_pool(it, decision, only)
        if (delayed_since := it.start_delayed_since) and self.now >= delayed_since + _LATE_START_AFTER:
            what, remedy = f"has not started, because {it.start_obstacle}", f"look at {self.command('status')}"
            yield alert("delayed", what, delayed_since, remedy, REPEAT_AFTER)
        if state.mode == "parked" and group.instances and self.now >= state.since + _LINGERING_AFTER:
            what = f"is parked, but {group.instances[0].id} is still there, {group.instances[0].lifecycle}"
            remedy = f"terminate it in EC2, and look for suspended processes or lifecycle hooks on {group.name}"
            yield alert("lingering", what, state.since, remedy, REPEAT_AFTER)
        if state.mode == "up":
            yield from self._of_capacity(it, group, only)
            for upcoming in decision.upcoming:
                if warning := self._warning(upcoming, only):
                    yield alert(
                        f"before/{upcoming.cause}", f"{self._is_to_be()} parked: {warning[0]}", upcoming.at, warning[1]
                    )

    def _of_kept_pool(self, it: Situation, decision: Decision, only: tuple[str, ...]) -> Iterator[Alert]:
        """A pool that shows no work is never left to bill without someone being told again."""
        remedy = f"look at {self.command('status')}; {self.command('park', *only)} stops it"
        # Where a hold or keep_warm is what keeps it, that it cannot be read is less urgent.
        delay = LONG_TELEMETRY_GAP if decision.action == "alert" else self.policy.unknown_after or REPEAT_AFTER
        if it.missing_telemetry and not it.facts.work and self.now >= it.blind_since + delay:
            why = decision.reason if decision.action == "alert" else f"{it.missing_telemetry}; {decision.reason}"
            yield self._pool_alert(
                it, "unknown", f"is kept, and may be idle: {why}", it.blind_since, remedy, REPEAT_AFTER
            )
        elif not it.facts.work and self.now >= max(it.idle_since + DAY, it.state.hold_until):
            what = f"has done no work for {duration_text(self.now - it.idle_since)}, and is kept: {decision.reason}"
            yield self._pool_alert(it, "kept", what, it.idle_since, remedy, DAY)

    def _of_capacity(self, it: Situation, group: Group, only: tuple[str, ...]) -> Iterator[Alert]:
        if it.settings.prepaid and not it.prepaid:
            what = f"has lost its reservation {it.settings.reservation_id}, so its nodes now bill on demand"
            remedy = f"{self.command('park', *only)}, then give it another reservation_id or purchase, and deploy"
            yield self._pool_alert(it, "reservation", f"{what}, and the cap and idle_after apply", self.now, remedy)
        if "Launch" in group.suspended and group.nodes < group.desired:
            remedy = f"{self.command('up', *only)} resumes them"
            yield self._pool_alert(it, "suspended", f"gets no nodes: {LAUNCHES_SUSPENDED}", self.now, remedy, DAY)

    def of_deleted_group(self, pool: str) -> Alert:
        what = f"The Auto Scaling group of the pool {pool} has been deleted."
        remedy = f"{self.command('release')} and then {self.command('up')} build it again"
        return Alert(f"pool/{pool}/deleted", what, self.time(self.now), "the pool costs nothing", remedy, NO_POOL)

    def _warning(self, upcoming: Upcoming, only: tuple[str, ...]) -> tuple[str, str] | None:
        policy, hold = self.policy, f"{self.command('hold', *only, '--for', '4h')} keeps it"
        lead, why, remedy = {
            "idle": (warning_lead(policy.idle_after), "it is idle", f"{hold}, as does any work on it"),
            "shortage": (warning_lead(policy.start_timeout), "it is short of healthy nodes", hold),
            "uptime": (warning_lead(policy.max_uptime, HOUR), "it reaches max_uptime", _RAISE.format("max_uptime")),
            "cap": (HOUR, "the cluster reaches its monthly cap", _RAISE.format("monthly_cap_usd")),
            "block-end": (HOUR, "its Capacity Block ends", "save a checkpoint, or extend the block in EC2"),
        }[upcoming.cause]
        return (why, remedy) if upcoming.at - self.now <= lead else None

    def _resume(self, state: PoolState, only: tuple[str, ...]) -> str:
        up = f"{self.command('up', *only)} brings it back"
        if state.cause == "cap":
            return f"{_RAISE.format('monthly_cap_usd')}; then {up}"
        if state.cause == "shortage":
            return f"{up}. If a part of the pool was deleted, first run {self.command('release')}"
        return "put the next block's id in the profile, and deploy" if state.cause == "block-end" else up

    def of_job_result(self, key: str, job_id: str, name: str, result: Result | None, cost: str) -> Iterator[Alert]:
        """The alert about a job's end, for any backend. `key` is the prefix of all the job's alerts."""
        if result and result.outcome != "cancelled" and self.now < result.at + DAY:
            verb = "was stopped" if result.outcome == "stopped" else f"has {result.outcome}"
            again = "" if result.outcome == "succeeded" else f"; `gpuyard run` with `--name {name}` resumes it"
            what, remedy = (
                f"The job {name} {verb}: {result.reason.rstrip('.')}.",
                f"look at {self.command('logs', job_id)}",
            )
            yield Alert(f"{key}ended", what, self.time(result.at), cost, remedy + again, NO_POOL)

    def of_spend(self, spend: Spend) -> Iterator[Alert]:
        cap = self.policy.monthly_cap_usd
        reached = [percentage for percentage in CAP_PERCENTAGES if cap and spend.usd >= cap * percentage / 100]
        if not reached:
            return
        at, stopping = cap_time(spend, cap), "cancel" if spend.training_hourly_usd else "park"
        yield Alert(
            f"cap/{spend.month}/{cap}/{reached[-1]}",
            f"{reached[-1]}% of the monthly cap is spent. At 100%, whatever is not prepaid {self._is_to_be()} stopped.",
            "now" if reached[-1] == 100 else self.time(at) if at else "not in this month, at the present rate",
            f"${spend.usd:,.2f} of ${cap:,.2f} so far, and {hourly_text(spend.hourly_usd)} at present",
            f"{_RAISE.format('monthly_cap_usd')}, or spend less with {self.command(stopping)}",
        )

    def of_release(
        self, release: Release | None, due: float | None, lustre: LustreState | None, is_gone: bool
    ) -> Iterator[Alert]:
        cost = f"Lustre costs {hourly_text(lustre.hourly_usd)} while it exists" if lustre else "no Lustre is billing"
        if release and release.problem and not is_gone:
            what = f"The cluster could not be released, and all its data is kept: {release.problem}."
            remedy = (
                f"fix the cause and run {self.command('release')}. See `--export-again` and `--lose-unexported-files`"
            )
            yield Alert(
                f"release/problem/{release.problem_kind}",
                what,
                self.time(release.phase_since),
                cost,
                remedy,
                repeat_after=DAY,
                first_release_key=first_release.release_problem_key(release.problem),
            )
        elif release and release.phase == "done" and not release.by_hand and is_gone:
            what = (
                "The cluster was released. Checkpoints and work are in S3; all else that was written to /fsx is gone."
            )
            remedy = f"{self.command('up')} brings it back"
            yield Alert(f"release/done/{release.started_at}", what, self.time(release.phase_since), cost, remedy)
        elif due is not None and due - self.now <= warning_lead(self.policy.release_after, 12 * HOUR):
            what = f"The cluster {self._is_to_be()} released: Lustre goes once it is exported. {LOST_WITH_LUSTRE}"
            remedy = f"{self.command('hold', '--for', '3d')} keeps it"
            yield Alert("release/before", what, self.time(due), cost, remedy)

    def of_unavailable_association(self, problem: UnavailableAssociation) -> Alert:
        key = first_release.UNAVAILABLE_ASSOCIATION_KEY.format(folder=problem.folder, state=problem.lifecycle.lower())
        return self._of_export(key, str(problem))

    def of_export_switched_on(self, folder: str) -> Alert:
        key = first_release.EXPORT_SWITCHED_ON_KEY.format(folder=folder)
        return self._of_export(key, f"automatic export of /fsx/{folder} was off, and is switched on again")

    def _of_export(self, key: str, problem: str) -> Alert:
        what = f"Checkpoints may not be reaching S3: {problem}."
        remedy = "look at the file system's data repository associations in FSx"
        return Alert(key, what, self.time(self.now), "what is not exported goes with the file system", remedy)

    def of_import(self, problem: str, lustre: LustreState) -> Alert:
        what = f"Files are missing on /fsx, so no pool starts. {problem}."
        remedy = f"fix the cause and run {self.command('up')}, or add `--accept-partial-import` to start without them"
        cost = f"Lustre costs {hourly_text(lustre.hourly_usd)} while it exists"
        return Alert(f"import/{lustre.file_system_id}", what, self.time(self.now), cost, remedy, None, DAY)

    def of_failing_pass(self, problem: str) -> Alert:
        what = f"Teardown is failing: {problem[:_LONGEST_PROBLEM]}"
        remedy = f"look at {self.command('status')}; {self.command('park', '--now')} terminates the nodes in any case"
        remedy = remedy if self.policy.has_stacks else REMEDY_IN_OWN_APP
        return Alert("failing", what, self.time(self.now), "whatever runs may go on billing", remedy)

    def of_damage(self, subject: str, problem: str) -> Alert:
        what = f"Teardown cannot judge {subject}, and leaves it as it is. {problem}"
        remedy = f"{self.command('up')} and {self.command('park')} write a pool's records anew; delete any other"
        return Alert(f"damage/{subject}", what, self.time(self.now), "whatever runs goes on billing", remedy)
