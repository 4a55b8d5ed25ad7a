"""Formats preflight checks, prices and deploy plans as text."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING

from gpuyard.cli.output import table
from gpuyard.cli.reports.cost import totals_text
from gpuyard.cost.bill import bill_of
from gpuyard.profile import Profile, SageMaker
from gpuyard.profile.prices import NodeCost, node_costs, sagemaker_price
from gpuyard.util.wording import count

if TYPE_CHECKING:
    from gpuyard.operations.deploy_plan import Plan
    from gpuyard.operations.preflight.result import Check


def checks_table(checks: Sequence[Check]) -> str:
    """Formats preflight checks as a table, with each fix on the line below its check."""
    rows: list[tuple[str, str, str]] = []
    for check in checks:
        rows.append((check.result, check.name, check.detail))
        if check.fix:
            rows.append(("", "", check.fix))
    return table(rows)


def _price_row(cost: NodeCost) -> tuple[str, ...]:
    what = (cost.pool, f"{cost.nodes} x {cost.instance_type}", cost.purchase)
    if cost.each is None:
        return (*what, "price unknown", "set usd_per_node_hour to give yours")
    estimate = "a typical spot price, " if cost.is_typical_spot else ""
    return (*what, f"${cost.hourly_usd:,.2f}/h", f"${cost.each.usd:,.2f} each; {estimate}as of: {cost.each.as_of}")


def price_text(profile: Profile) -> str:
    """Formats the hourly price of a profile's pools and of its SageMaker jobs."""
    costs = node_costs(profile)
    text = table(_price_row(cost) for cost in costs)
    if total := sum(cost.hourly_usd or 0 for cost in costs):
        bound = "at least " if any(cost.each is None for cost in costs) else ""
        text += f"\nWhile they run, the nodes cost {bound}${total:,.2f} an hour."
    return "\n".join(
        filter(None, [text, _training_price_text(profile.sagemaker, profile.region) if profile.sagemaker else ""])
    )


def _training_price_text(settings: SageMaker, region: str) -> str:
    what = f"A job on SageMaker gets {settings.nodes} x {settings.instance_type} ({settings.purchase})"
    if (each := sagemaker_price(settings, region)) is None:
        return f"{what}, whose price is unknown; set sagemaker.usd_per_node_hour to give yours."
    source = (
        f"EC2's price as of {each.as_of}, since SageMaker's is unknown here"
        if each.is_lower_bound
        else f"as of: {each.as_of}"
    )
    spot = ", less what spot saves" if settings.purchase == "spot" else ""
    bound = "at least " if each.is_lower_bound else ""
    return f"{what}, for {bound}${each.usd * settings.nodes:,.2f} an hour{spot} ({source})."


def plan_text(profile: Profile, plan: Plan) -> str:
    """Describes what a deploy will do and what it will cost, for the user to confirm."""
    lines = [price_text(profile), totals_text(bill_of(profile))]
    for pool in profile.compute:
        running = plan.running_pools.get(pool.name)
        if pool.name in plan.starting_pools:
            when = "when its Capacity Block has begun" if pool.purchase == "capacity-block" else "now"
            if when == "now" and profile.storage.lustre:
                when = "as soon as Lustre has imported the list of files from S3"
            lines.append(f"The pool {pool.name} starts {when}.")
        elif not running:
            lines.append(f"The pool {pool.name} stays at zero nodes until `gpuyard up`.")
        else:
            resize = f"; `gpuyard up` takes it to {pool.nodes}" if running != pool.nodes else ""
            lines.append(f"The pool {pool.name} keeps its {count(running, 'node')}{resize}.")
    limits = profile.teardown.model_dump(
        exclude={"keep_warm", "start_timeout", "unknown_after", "budget", "checkpoint_grace", "dry_run"}
    )
    if not profile.compute:
        keys = ["release_after", "monthly_cap_usd"] if profile.storage.lustre else ["monthly_cap_usd"]
        limits = {key: limits[key] for key in keys}
    settings = ", ".join(
        f"{key} {f'{value:,.0f}' if isinstance(value, float) else value}" for key, value in limits.items()
    )
    lines.append(f"Teardown{' (dry run: it only alerts)' if profile.teardown.dry_run else ''}: {settings}.")
    if plan.teardown_problem:
        lines.append(
            f"warning: {plan.teardown_problem}. This deploy does not fix that, but `gpuyard up` prints the fix."
        )
    if not plan.has_subscribers:
        lines.append("warning: nobody is subscribed to this cluster's alerts. Add `alerts: {email: [ADDRESS]}`.")
    prefix = profile.storage.checkpoints.prefix
    for bucket in plan.kept_buckets:
        lines.append("An earlier cluster of this name left a bucket. To reuse its checkpoints, add under `storage`:")
        lines.append(f"  checkpoints: {{bucket: {bucket}{f', prefix: {json.dumps(prefix)}' if prefix else ''}}}")
    return "\n".join(lines)
