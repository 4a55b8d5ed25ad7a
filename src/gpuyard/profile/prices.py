"""What a profile's nodes, SageMaker instances and Lustre cost an hour. The rules on the cap and the bill use it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from gpuyard.hardware.lustre import DEPLOYMENT_TYPES
from gpuyard.hardware.prices import Lookup, Price, price
from gpuyard.hardware.unit_prices import (
    OWN_PRICE,
    lustre_price,
    node_price,
    sagemaker_list_price,
)

if TYPE_CHECKING:
    from gpuyard.profile import Lustre, Profile, SageMaker


@dataclass(frozen=True)
class NodeCost:
    """Those of a pool's nodes that are bought the same way."""

    pool: str
    instance_type: str
    purchase: str
    nodes: int
    each: Price | None

    @property
    def hourly_usd(self) -> float | None:
        return None if self.each is None else self.each.usd * self.nodes

    @property
    def is_typical_spot(self) -> bool:
        return self.purchase == "spot" and self.each is not None and self.each.as_of != OWN_PRICE


def node_costs(profile: Profile, lookup: Lookup = price) -> list[NodeCost]:
    return [
        NodeCost(
            pool.name,
            pool.instance_type,
            purchase,
            nodes,
            node_price(
                pool.instance_type,
                profile.region,
                pool.usd_per_node_hour,
                lookup,
                purchase,
                in_core=purchase != pool.purchase,
            ),
        )
        for pool in profile.compute
        for purchase, nodes in (
            ("on-demand", pool.on_demand_nodes),
            (pool.purchase, pool.nodes - pool.on_demand_nodes),
        )
        if nodes
    ]


def sagemaker_price(settings: SageMaker, region: str, lookup: Lookup = price) -> Price | None:
    """For an instance-hour as SageMaker bills it; spot bills fewer hours."""
    if settings.usd_per_node_hour:
        return Price(settings.usd_per_node_hour, OWN_PRICE)
    return None if settings.prepaid else sagemaker_list_price(settings.hardware.name, region, lookup)


def lustre_hourly_usd(lustre: Lustre, region: str) -> float | None:
    return lustre_price(DEPLOYMENT_TYPES[lustre.type], lustre.tier, lustre.capacity_gib, region)
