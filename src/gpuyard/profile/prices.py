"""Hourly prices of a profile's nodes, SageMaker instances and Lustre, for the bill and the monthly cap's rules."""

from __future__ import annotations

from dataclasses import dataclass

from gpuyard.hardware.lustre import DEPLOYMENT_TYPES
from gpuyard.hardware.prices import Lookup, Price, price
from gpuyard.hardware.unit_prices import lustre_price, node_price, profile_price, sagemaker_list_price
from gpuyard.profile.model import Lustre, Profile
from gpuyard.profile.sagemaker_model import SageMaker


@dataclass(frozen=True)
class NodeCost:
    """The cost of the nodes in one pool that are bought the same way. `each` is None if the price is unknown."""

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
        """Whether the price is a typical spot price, and so only an estimate, rather than the user's own."""
        return self.purchase == "spot" and self.each is not None and not self.each.is_from_profile


def node_costs(profile: Profile, lookup: Lookup = price) -> list[NodeCost]:
    """Returns the cost of each pool. A spot pool's on-demand nodes have an entry of their own."""
    return [
        NodeCost(
            pool=pool.name,
            instance_type=pool.instance_type,
            purchase=purchase,
            nodes=nodes,
            each=node_price(
                pool.instance_type,
                profile.region,
                own_usd=pool.usd_per_node_hour,
                lookup=lookup,
                purchase=purchase,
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
    """Returns the price of one billable instance-hour, if known. Spot has the same price, but bills fewer hours."""
    if settings.usd_per_node_hour:
        return profile_price(settings.usd_per_node_hour)
    return None if settings.prepaid else sagemaker_list_price(settings.hardware.name, region, lookup)


def lustre_hourly_usd(lustre: Lustre, region: str) -> float | None:
    """Returns what the file system costs an hour, or None if the region's price is unknown."""
    return lustre_price(DEPLOYMENT_TYPES[lustre.type], lustre.tier, lustre.capacity_gib, region)
