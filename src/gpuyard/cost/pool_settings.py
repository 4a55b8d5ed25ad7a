"""Builds the record by which the monthly cap counts a pool's nodes."""

from __future__ import annotations

from gpuyard.hardware.unit_prices import node_prices_usd
from gpuyard.profile import Pool
from gpuyard.state.records import PoolSettings


def pool_settings(pool: Pool, region: str, group: str, now: float) -> PoolSettings:
    node_usd, core_usd = node_prices_usd(pool.instance_type, pool.purchase, region, pool.usd_per_node_hour)
    bought = (pool.purchase, pool.reservation_id, pool.on_demand_nodes)
    return PoolSettings(pool.name, group, pool.instance_type, pool.nodes, *bought, node_usd, core_usd, now)
