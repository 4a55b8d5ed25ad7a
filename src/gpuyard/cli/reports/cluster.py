"""Formats a cluster's status and a sweep as text."""

from __future__ import annotations

from typing import TYPE_CHECKING

from gpuyard.cli.output import table
from gpuyard.cli.reports.jobs import checkpoint_text, job_line
from gpuyard.util.clock import from_iso_time, time_text
from gpuyard.util.durations import duration_text

if TYPE_CHECKING:
    from gpuyard.operations.status_report import ClusterStatus, NextAction, NodeStatus, SpendStatus
    from gpuyard.operations.sweep import Sweep

_NODES_SHOWN = 12


def _next_text(action: NextAction, now: float) -> str:
    due = from_iso_time(action.at)
    when = f"in {duration_text(due - now)}" if due > now else "now"
    return f"{action.action} ({action.cause}) {when}, at {time_text(due)}"


def _node_row(node: NodeStatus, now: float) -> tuple[str, str, str]:
    notes = [node.detail, *node.warnings]
    if node.status in ("ready", "failed") and node.activity != "idle":
        notes.insert(0, f"{node.activity}: {node.why}")
    elif node.status in ("ready", "failed"):
        notes.insert(
            0,
            f"idle for {duration_text(now - from_iso_time(node.last_active))} (last: {node.why})"
            if node.last_active
            else "idle",
        )
    return node.id, node.status, "; ".join(filter(None, notes))


def _spend_text(spend: SpendStatus) -> str:
    cap = f" of ${spend.cap_usd:,.2f}" if spend.cap_usd else ""
    text = f"${spend.usd:,.2f}{cap} in {spend.month}; ${spend.hourly_usd:,.2f} an hour at present"
    if spend.settled_hourly_usd != spend.hourly_usd:
        text += f", and ${spend.settled_hourly_usd:,.2f} once the pools have reached their size"
    return text


def status_text(status: ClusterStatus, now: float) -> str:
    """Formats the report of `gpuyard status`. Failed nodes are listed first, and healthy ones last."""
    lines = [f"{status.name} in {status.region} is {status.state}."]
    for pool in status.pools:
        nodes = f"{pool.ready} of {pool.desired} ready" if pool.desired else f"{pool.nodes} when up"
        lines += ["", f"Pool {pool.name}: {pool.state}. {pool.instance_type}, {pool.purchase}, {nodes}"]
        decision = pool.decision if pool.state != "parked" else None
        facts: list[tuple[str, object]] = [
            ("Why", pool.reason),
            ("Job", pool.job and job_line(pool.job)),
            ("Checkpoint in S3", pool.job and checkpoint_text(pool.job, now)),
            ("Held until", pool.hold_until and time_text(from_iso_time(pool.hold_until))),
            (
                "Decision",
                decision
                and f"{decision.action}: {decision.reason} ({duration_text(now - from_iso_time(decision.at))} ago)",
            ),
            ("Next", pool.next_action and _next_text(pool.next_action, now)),
        ]
        shown = sorted(
            pool.instances, key=lambda node: (node.status == "ready" and not node.warnings, node.status != "failed")
        )
        rows = [_node_row(node, now) for node in shown[:_NODES_SHOWN]]
        lines += filter(None, [table((fact for fact in facts if fact[1]), "  "), table(rows, "  ")])
        if len(shown) > _NODES_SHOWN:
            lines.append(f"  and {len(shown) - _NODES_SHOWN} more; --json lists all")
    if training := status.sagemaker:
        facts = [
            *(
                fact
                for job in training.jobs
                for fact in (("Job", job_line(job)), ("Checkpoint in S3", checkpoint_text(job, now)))
                if fact[1]
            ),
            *(("Warm pool", name) for name in training.warm_pools),
        ]
        lines += ["", f"SageMaker: {training.nodes} x {training.instance_type} for each job, {training.purchase}"]
        lines += filter(None, [table(facts, "  ")])
    spend, action = status.spend, status.next_action
    facts = [
        ("Spend", spend and _spend_text(spend)),
        ("Releasing", status.releasing),
        ("Next", _next_text(action, now) if action and action.action == "release" else None),
        ("Dry run", "teardown only alerts" if status.dry_run else None),
        ("Checkpoints", status.checkpoints),
        ("Lustre", status.file_system_id),
        *(("Problem", problem) for problem in status.problems),
    ]
    if known := table(fact for fact in facts if fact[1]):
        lines += ["", known]
    return "\n".join(lines)


def _dollars(usd: float | None) -> str:
    return "unknown" if usd is None else f"${usd:,.2f}"


def sweep_text(sweep: Sweep) -> str:
    """Formats the report of `gpuyard sweep`."""
    rows = [("CLUSTER", "AN HOUR", "THIS MONTH", "POOL", "DONE" if sweep.applied else "VERDICT", "")]
    for cluster in sweep.clusters:
        head = (cluster.name, _dollars(cluster.hourly_usd), _dollars(cluster.month_usd))
        dry = " (dry run)" if cluster.dry_run else ""
        lines = [(each.pool or "", f"{each.action}{dry}", each.reason) for each in cluster.verdicts]
        for index, line in enumerate([*lines, *(("", "error", error) for error in cluster.errors)]):
            rows.append((*(head if index == 0 else ("", "", "")), *line))
    parts = [table(rows) if sweep.clusters else f"There is no cluster in {sweep.region}."]
    if sweep.strays:
        strays = [(s.id, s.name, s.description, _dollars(s.hourly_usd), s.verdict) for s in sweep.strays]
        parts.append(
            f"Not managed by gpuyard, so never stopped:\n{table([('ID', 'NAME', 'WHAT', 'AN HOUR', ''), *strays])}"
        )
    return "\n\n".join([*parts, *(f"error: {error}" for error in sweep.errors)])
