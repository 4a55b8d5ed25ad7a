"""Counts a cluster's own running cost, by UTC month. Pure."""

from __future__ import annotations

from collections.abc import Mapping
from datetime import datetime, timezone

from gpuyard.state.records import CLUSTER, LustreState, PoolSettings, Spend
from gpuyard.state.table import Records
from gpuyard.teardown.policy import Policy
from gpuyard.util.durations import DAY, HOUR, MINUTE

_LONGEST_ORDINARY_GAP = 5 * MINUTE


def month_start(moment: float) -> datetime:
    return datetime.fromtimestamp(moment, timezone.utc).replace(day=1, hour=0, minute=0, second=0, microsecond=0)


def running_rate(
    policy: Policy, records: Records, nodes: Mapping[str, int], lustre: LustreState | None
) -> tuple[float, list[str]]:
    """What all but SageMaker costs an hour with this many nodes in each pool, and the pools that have no price."""
    hourly = policy.base_hourly_usd + (policy.compute_hourly_usd if nodes else 0)
    hourly += (lustre.hourly_usd or 0) if lustre else 0
    unpriced = []
    for pool, count in nodes.items():
        settings = records.get_if_readable(PoolSettings, pool)
        cost = settings.hourly_usd(count) if settings else 0
        hourly += (cost or 0) + policy.node_hourly_usd.get(pool, 0) * count
        hourly += policy.pool_hourly_usd.get(pool, 0) if count else 0
        if cost is None:
            unpriced.append(pool)
    return hourly, unpriced


def accrue(spend: Spend | None, hourly_usd: float, now: float) -> Spend:
    if spend and now <= spend.at:
        # This clock is behind that of the last pass. Going back with it could count an hour twice, or lose a month.
        return spend
    start = month_start(now)
    month = f"{start.year}-{start.month:02}"
    if spend is None:
        return Spend(CLUSTER, month, 0, hourly_usd, now)
    # Nobody saw when the rate changed during an outage, and counting too much would stop a run.
    rate = spend.hourly_usd - spend.training_hourly_usd
    rate = rate if now - spend.at <= _LONGEST_ORDINARY_GAP else min(rate, hourly_usd)
    earlier = spend.usd if spend.month == month else 0
    usd = earlier + rate * (now - max(spend.at, start.timestamp())) / HOUR
    return Spend(CLUSTER, month, usd, hourly_usd, now, unknown_fields=spend.unknown_fields)


def cap_time(spend: Spend, cap_usd: float | None) -> float | None:
    """When the cap is reached at the present rate, if that is in this month."""
    if cap_usd is None:
        return None
    if spend.usd >= cap_usd:
        return spend.at - _LONGEST_ORDINARY_GAP
    if not spend.hourly_usd:
        return None
    # A second on, so that the forecast is never mistaken for the fact.
    reached_at = spend.at + 1 + (cap_usd - spend.usd) / spend.hourly_usd * HOUR
    month_ends_at = month_start(month_start(spend.at).timestamp() + 32 * DAY).timestamp()
    return reached_at if reached_at < month_ends_at else None
