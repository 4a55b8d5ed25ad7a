"""Turns a pool's group and its nodes' reports into facts, and moves the pool's clocks on. Pure."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from gpuyard.aws.groups import Group
from gpuyard.state.cluster_table import Reports
from gpuyard.state.records import HEARTBEAT_SECONDS, NodeReport, PoolState
from gpuyard.util.durations import HOUR, MINUTE, duration_text

SILENT_AFTER = 4 * HEARTBEAT_SECONDS
# A node that spot has taken is silent for a shorter while too, before its group knows.
LONG_TELEMETRY_GAP = 5 * MINUTE
_REPLACED_WITHIN = 3 * HEARTBEAT_SECONDS
# A first boot's setup is work for as long as a node lets it run.
_SETUP_COUNTS_FOR = 2 * HOUR + 30 * MINUTE


@dataclass(frozen=True)
class PoolFacts:
    desired: int
    ready: int = 0
    # Each says which node, and why.
    work: str | None = None
    missing_telemetry: str | None = None
    boot_failure: str | None = None
    # A node that has never reported.
    unheard: str | None = None
    # The nodes that may have work, and have not answered the stop request.
    unsaved: int = 0
    # The nodes of which it is not known whether they are at work.
    unreadable: tuple[str, ...] = ()


def reconcile(name: str, state: PoolState | None, group: Group, now: float) -> PoolState:
    """The group's size is the truth: whoever changed it, the state follows, and nothing is undone."""
    state = state or PoolState(name, "parked", now, "it had no record", "hand")
    if group.desired == 0:
        if state.mode == "up":
            return state.parked(now, "hand", "its group was set to zero by hand")
        return state if state.mode == "parked" else state.parked(now, state.cause or "hand", state.reason)
    if state.mode == "parked":
        return state.started(now, "its group was sized by hand")
    if state.mode == "parking":
        # A pass ended before it could park. Work may have begun since, so the rules are asked again.
        return replace(state, mode="stopping") if state.stop else replace(state, mode="up", cause=None)
    return state


def observe_pool(state: PoolState, group: Group, reports: Reports, now: float) -> tuple[PoolState, PoolFacts]:
    if state.mode == "parked":
        return state, PoolFacts(group.desired)
    listed = dict.fromkeys(instance.id for instance in group.instances if not instance.leaving)
    heard = {node: state.heard[node] for node in listed if node in state.heard}
    fresh = {}
    for node, report in reports.by_instance.items():
        timely = abs(now - report.at) <= SILENT_AFTER
        # Also a node that the group's answer left out: its work is work all the same.
        if report.pool == state.name and (timely or node in listed):
            heard[node] = state.heard[node] if _already_heard(state, report) else [report.at, now]
            # The last report of a node whose clock ran ahead would otherwise turn timely long after it was made.
            if timely and now - heard[node][1] <= _REPLACED_WITHIN:
                fresh[node] = report
    unseen = [problem for node in listed if node not in fresh and (problem := _unseen(node, state, reports, now))]
    unknown = [f"{node}: {r.why or 'its sensors have no answer yet'}" for node, r in fresh.items() if _unsure(r)]
    missing_telemetry = next(iter(unseen + unknown), None if reports.readable else "the nodes' reports cannot be read")
    ready = sum(fresh[node].status == "ready" for node in listed if node in fresh)
    work, active_at = _work(state, fresh, now)

    state = replace(
        state,
        active_at=active_at,
        whole_at=state.whole_at or (now if ready >= group.desired else None),
        short_since=None if ready + len(unseen) >= group.desired else state.short_since or now,
        blind_since=(state.blind_since or now) if missing_telemetry else None,
        sighted_at=now
        if not missing_telemetry and now - (state.blind_since or now) >= LONG_TELEMETRY_GAP
        else state.sighted_at,
        heard=heard,
    )
    stop_id = state.stop.id if state.stop else None
    unready = sorted(
        (report for report in fresh.values() if report.status != "ready"), key=lambda r: r.status != "failed"
    )
    boot_failure = f"{unready[0].name} is {unready[0].status}: {unready[0].detail}" if unready else None
    unheard = next((node for node in listed if node not in heard and node not in reports.damaged), None)
    unsaved = len(unseen) + (not reports.readable) + sum(report.stopped_for != stop_id for report in fresh.values())
    unreadable = tuple(node for node in listed | dict.fromkeys(fresh) if node not in fresh or _unsure(fresh[node]))
    return state, PoolFacts(group.desired, ready, work, missing_telemetry, boot_failure, unheard, unsaved, unreadable)


def _already_heard(state: PoolState, report: NodeReport) -> bool:
    return state.heard.get(report.name, [])[:1] == [report.at]


def _unsure(report: NodeReport) -> bool:
    """Not a failed node, whose missing GPU is the very reason to park it. Its other sensors still show work."""
    return report.activity == "unknown" and report.status == "ready"


def _unseen(node: str, state: PoolState, reports: Reports, now: float) -> str | None:
    """Why nothing is known of a node that has booted. None for one that has never reported."""
    if node in reports.damaged:
        return f"{node}: its report is damaged"
    if report := reports.by_instance.get(node):
        if report.at > now:
            return f"{node}: its clock is {duration_text(report.at - now)} ahead"
        return f"{node}: silent for {duration_text(now - report.at)}, or its clock is behind"
    return f"{node}: its report is gone" if reports.readable and node in state.heard else None


def _work(state: PoolState, fresh: Mapping[str, NodeReport], now: float) -> tuple[str | None, float | None]:
    # A replacement's setup is not work, or spot could keep an idle pool up for ever.
    growing = state.short_since is not None and state.short_since <= state.grown_at
    first_boot = (state.whole_at is None or growing) and now < max(state.up_since, state.grown_at) + _SETUP_COUNTS_FOR
    work, moments = None, [state.active_at] if state.active_at else []
    for node, report in fresh.items():
        if report.activity == "setup" and first_boot:
            work = f"{node}: running setup"
            moments.append(now)
        elif report.activity == "active":
            work = f"{node}: {report.why}"
        # Each report counts once, so that the last one of a node that has died does not go on counting.
        if report.idle_seconds is not None and not _already_heard(state, report):
            moments.append(now - max(report.idle_seconds, 0))
    return work, max(moments, default=None)
