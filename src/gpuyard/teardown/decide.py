"""What to do with a pool, and why. Pure: plain data and a time in, a decision out."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from gpuyard.aws.reservations import Reservation
from gpuyard.state.records import ASKED_FOR, Cause, Decision, PoolSettings, PoolState, SubstitutePoolState, Upcoming
from gpuyard.teardown.observe import PoolFacts
from gpuyard.teardown.policy import DEFAULT_START_TIMEOUT, Policy, warning_lead
from gpuyard.teardown.workload import Demand
from gpuyard.util.clock import time_text
from gpuyard.util.durations import DAY, MINUTE, duration_text

# One pass to ask the nodes, one to park them, and a minute for them to shut down.
_BLOCK_MARGIN = 3 * MINUTE


@dataclass(frozen=True)
class Situation:
    now: float
    policy: Policy
    settings: PoolSettings
    state: PoolState
    facts: PoolFacts
    block: Reservation | None = None
    # When spending reaches the cap at the present rate; in the past if it has.
    cap_at: float | None = None
    # What EC2 answered to a launch that failed.
    launch_failure: str | None = None
    # What the pool's jobs need, if it has any that have not ended.
    demand: Demand | None = None
    # False if the pool's job cannot be read, or is being cancelled.
    surely_no_job: bool = True
    # The reservation of a pool that is bought that way, while the pool is up.
    reservation: Reservation | None = None
    # Why EC2's metrics do not show the unreadable nodes idle, once they have been asked.
    metrics_doubt: str | None = None
    # Why no pool may be woken at present.
    start_obstacle: str | None = None
    import_failed: bool = False

    @property
    def prepaid(self) -> bool:
        """Nodes that outlive their reservation bill like any others."""
        return self.settings.prepaid and not any(each and each.ended for each in (self.reservation, self.block))

    @property
    def capped(self) -> bool:
        return self.cap_at is not None and self.now >= self.cap_at

    @property
    def retry_at(self) -> float | None:
        """When a pool that was parked for lack of nodes is woken again for the jobs that wait for it."""
        if self.demand is None or self.demand.retry_after is None:
            return None
        return self.state.since + self.demand.retry_after

    @property
    def first_start_called_off(self) -> str | None:
        """Why a pool that waits for Lustre's import waits no longer. Its start would come when nobody expects it."""
        if self.import_failed:
            return "Lustre's import failed"
        if self.capped and not self.prepaid:
            return "the monthly cap was reached"
        return "a day has passed since its deploy" if self.now >= self.state.since + DAY else None

    @property
    def start_delayed_since(self) -> float | None:
        """Since when a parked pool would have been woken, if it were not for `start_obstacle`."""
        if self.state.mode != "parked" or not self.start_obstacle or _while_parked(self).action != "wake":
            return None
        return max(self.state.since, self.block.starts_at if self.block else 0, self.retry_at or 0)

    @property
    def metrics_may_decide(self) -> bool:
        """Whether nothing but the unreadable nodes keeps the pool, and they have done so for `unknown_after`."""
        policy, state = self.policy, self.state
        if not self.missing_telemetry or policy.unknown_after is None or policy.idle_after is None or self.prepaid:
            return False
        return (
            state.mode == "up"
            and self.surely_no_job
            and not (held(self) or in_use(self))
            and self.now >= self.blind_since + policy.unknown_after
            and self.now >= self.idle_since + policy.idle_after
        )

    @property
    def blind_since(self) -> float:
        return self.state.blind_since or self.boot_ends_at

    @property
    def unreadable_due(self) -> float | None:
        """When a pool that EC2's metrics show idle is stopped."""
        since = self.state.idle_by_metrics_since
        return None if since is None else since + warning_lead(self.policy.unknown_after)

    @property
    def idle_since(self) -> float:
        return max(self.state.active_at or 0, self.state.whole_at or self.boot_ends_at)

    @property
    def boot_ends_at(self) -> float:
        return self.state.up_since + (self.policy.start_timeout or DEFAULT_START_TIMEOUT)

    @property
    def missing_telemetry(self) -> str | None:
        # With rule 3 off, nothing else stands between a pool that cannot reach the table and being called idle.
        never_heard = self.policy.start_timeout is None and self.state.whole_at is None and self.facts.unheard
        return self.facts.missing_telemetry or (f"{self.facts.unheard} has never reported" if never_heard else None)

    @property
    def idle_due(self) -> float | None:
        limit = self.policy.idle_after
        if limit is not None and self.demand and self.demand.stall_timeout:
            limit += self.demand.stall_timeout
        # No warning goes out during a blind spell, so one is due after it.
        return None if limit is None else max(self.idle_since + limit, self.state.sighted_at + warning_lead(limit))

    @property
    def shortage_due(self) -> float | None:
        timeout = self.policy.start_timeout
        if self.state.short_since is None or timeout is None:
            return None
        # A pause in someone's work on the nodes that are there is not yet "no work".
        quiet = min(timeout, self.policy.idle_after or timeout)
        return max(
            self.state.short_since + timeout,
            (self.state.active_at or 0) + quiet,
            self.state.sighted_at + warning_lead(quiet),
        )

    def limits(self) -> Iterator[Upcoming]:
        if self.block and self.block.ends_at != float("inf"):
            yield Upcoming("block-end", block_stop_time(self.block, self.policy))
        if self.cap_at is not None and not self.prepaid:
            yield Upcoming("cap", self.cap_at)
        if self.policy.max_uptime is not None:
            yield Upcoming("uptime", self.state.up_since + self.policy.max_uptime)


def block_stop_time(block: Reservation, policy: Policy) -> float:
    return block.reclaimed_at - policy.checkpoint_grace - _BLOCK_MARGIN


def decide(situation: Situation) -> Decision:
    if situation.state.mode == "parked":
        decision = _while_parked(situation)
        if situation.start_delayed_since is not None:
            decision = Decision("keep", f"about to start, but {situation.start_obstacle}")
    elif situation.state.mode == "stopping":
        decision = _while_stopping(situation)
    else:
        decision = next(filter(None, (rule(situation) for rule in RULES)), None) or _not_yet(situation)
        if decision.action in ("keep", "alert"):
            decision = replace(decision, upcoming=sorted(_upcoming(situation), key=lambda upcoming: upcoming.at))
    return replace(decision, at=situation.now)


def limit_reached(it: Situation) -> Decision | None:
    for limit in it.limits():
        if it.now >= limit.at:
            return Decision("stop", _limit_reason(it, limit.cause), 1, limit.cause)
    return None


def _limit_reason(it: Situation, cause: Cause) -> str:
    if cause == "cap":
        return f"the monthly cap of ${it.policy.monthly_cap_usd:,.0f} is reached"
    if cause == "uptime":
        return f"max_uptime of {duration_text(it.policy.max_uptime or 0)} is reached"
    return f"EC2 reclaims its Capacity Block at {time_text(it.block.reclaimed_at if it.block else it.now)}"


def held(it: Situation) -> Decision | None:
    if isinstance(it.state, SubstitutePoolState):
        return Decision("keep", "its record cannot be read and may have a hold, so only rule 1 applies", 2)
    if it.now < it.state.hold_until:
        return Decision("keep", f"held until {time_text(it.state.hold_until)}", 2)
    return None


def short_of_nodes(it: Situation) -> Decision | None:
    due, facts = it.shortage_due, it.facts
    if due is None or it.now < due or facts.work or facts.missing_telemetry:
        return None
    answers = "; ".join(filter(None, (it.launch_failure, facts.boot_failure))) or "the others have not reported"
    waited = duration_text(it.now - (it.state.short_since or it.now))
    return _park_unless_prepaid(
        it, f"only {facts.ready} of {facts.desired} nodes are ready after {waited}: {answers}", 3, "shortage"
    )


def in_use(it: Situation) -> Decision | None:
    if it.facts.work:
        return Decision("keep", f"active on {it.facts.work}", 4)
    if it.state.whole_at is None and it.now < it.boot_ends_at:
        return Decision("keep", f"still booting: {it.facts.ready} of {it.facts.desired} nodes are ready", 4)
    if it.policy.keep_warm and (end := it.policy.keep_warm.end_of_span(it.now)):
        return Decision("keep", f"inside keep_warm until {time_text(end)}", 4)
    return None


def unknown(it: Situation) -> Decision | None:
    if not it.missing_telemetry:
        return None
    if it.unreadable_due is not None and it.now >= it.unreadable_due:
        length = duration_text(it.now - it.blind_since)
        return Decision(
            "stop", f"unreadable for {length}, and idle by EC2's metrics: {it.missing_telemetry}", 5, "idle"
        )
    return Decision(
        "alert", "; ".join(filter(None, (f"no data is never idle: {it.missing_telemetry}", it.metrics_doubt))), 5
    )


def idle(it: Situation) -> Decision | None:
    if it.idle_due is None or it.now < it.idle_due:
        return None
    reason = f"idle for {duration_text(it.now - it.idle_since)}"
    if it.demand and it.facts.ready < it.demand.nodes:
        # The job is not to be stopped for waiting, whichever of the two clocks runs out first.
        return _park_unless_prepaid(
            it, f"{reason} with {it.facts.ready} of {it.demand.nodes} nodes ready", 6, "shortage"
        )
    return _park_unless_prepaid(it, reason, 6, "idle")


# The first that applies wins.
RULES: tuple[Callable[[Situation], Decision | None], ...] = (limit_reached, held, short_of_nodes, in_use, unknown, idle)


def _park_unless_prepaid(it: Situation, reason: str, rule: int, cause: Cause) -> Decision:
    return Decision("alert" if it.prepaid else "park", reason, rule, cause)


def _not_yet(it: Situation) -> Decision:
    limit = "never" if it.policy.idle_after is None else duration_text(it.policy.idle_after)
    return Decision("keep", f"idle for {duration_text(it.now - it.idle_since)}, and idle_after is {limit}")


def _upcoming(it: Situation) -> Iterator[Upcoming]:
    yield from it.limits()
    if it.unreadable_due is not None:
        yield Upcoming("idle", it.unreadable_due)
    if it.prepaid or it.facts.work or it.missing_telemetry or isinstance(it.state, SubstitutePoolState):
        return
    not_before = max(it.now, it.state.hold_until)
    if it.shortage_due is not None:
        yield Upcoming("shortage", max(it.shortage_due, not_before))
    if it.idle_due is not None:
        due: float | None = max(it.idle_due, not_before)
        if due and it.policy.keep_warm:
            due = it.policy.keep_warm.first_moment_outside(due)
        if due:
            yield Upcoming("idle", due)


def _while_stopping(it: Situation) -> Decision:
    state = it.state
    cause = state.cause or "hand"
    rule = None if cause in ASKED_FOR else 5 if cause == "idle" else 1
    if state.stop is None or it.facts.unsaved == 0 or it.now >= state.stop.deadline:
        return Decision("park", state.reason, rule, cause)
    reason = f"{state.reason}; waiting for {it.facts.unsaved} of the nodes to save their work"
    return Decision("keep", reason, rule, cause, upcoming=[Upcoming(cause, state.stop.deadline)])


def _while_parked(it: Situation) -> Decision:
    if it.state.awaits_import and not it.first_start_called_off:
        return Decision("wake", "first deployed")
    if it.state.cause == "shortage" and it.retry_at is not None and not it.capped:
        if it.now >= it.retry_at:
            return Decision("wake", "a job waits for it")
        return Decision("keep", f"parked: {it.state.reason}", upcoming=[Upcoming("retry", it.retry_at)])
    if it.state.cause != "block-start" or it.block is None:
        return Decision("keep", f"parked: {it.state.reason}")
    if it.block.state == "active" and it.now < block_stop_time(it.block, it.policy):
        return Decision("wake", "its Capacity Block has begun")
    if it.block.ahead:
        return Decision("keep", f"parked: {it.state.reason}", upcoming=[Upcoming("block-start", it.block.starts_at)])
    return Decision("alert", f"its Capacity Block is {it.block.state} and cannot be used", cause="block-end")
