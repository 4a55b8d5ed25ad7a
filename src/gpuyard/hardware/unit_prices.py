"""The hourly price of one node, one SageMaker instance or one Lustre file system, from the price table."""

from __future__ import annotations

from dataclasses import replace

from gpuyard.hardware.prices import Lookup, Price, price
from gpuyard.hardware.sagemaker import TYPE_PREFIX

HOURS_A_MONTH = 730
_PRICE_KINDS = {
    "on-demand": "on_demand",
    "reservation": "on_demand",
    "spot": "spot_median",
    "capacity-block": "capacity_block",
}


def profile_price(usd: float) -> Price:
    """Returns a price that the user gave in the profile. Reports show that origin in place of a date."""
    return Price(usd, "your profile", is_from_profile=True)


def node_price(
    instance_type: str, region: str, *, own_usd: float | None, lookup: Lookup, purchase: str, in_core: bool
) -> Price | None:
    """Returns one node's hourly price, or None if it is unknown.

    `own_usd` is the profile's price, if it gives one. `in_core` asks for one of a spot pool's on-demand nodes.
    """
    own = profile_price(own_usd) if own_usd else None
    # The user's price for spot says little about the on-demand nodes, so for those it is only a fallback.
    if in_core:
        return lookup("ec2", instance_type, region, "on_demand") or own
    return own or lookup("ec2", instance_type, region, _PRICE_KINDS[purchase])


def node_prices_usd(instance_type: str, purchase: str, region: str, own_usd: float | None) -> list[float | None]:
    """Returns two hourly prices: of a node that is bought as `purchase`, and of a spot pool's on-demand node."""
    prices = (
        node_price(instance_type, region, own_usd=own_usd, lookup=price, purchase=purchase, in_core=in_core)
        for in_core in (False, True)
    )
    return [each.usd if each else None for each in prices]


def sagemaker_list_price(instance_type: str, region: str, lookup: Lookup) -> Price | None:
    """Returns SageMaker's hourly price for an instance type, which is named without `ml.`.

    If that price is unknown, the result is EC2's on-demand price as a lower bound, since SageMaker never costs less.
    """
    if listed := lookup("sagemaker", TYPE_PREFIX + instance_type, region, "on_demand"):
        return listed
    on_ec2 = lookup("ec2", instance_type, region, "on_demand")
    return on_ec2 and replace(on_ec2, is_lower_bound=True)


def lustre_item(deployment_type: str, tier: int | None) -> str:
    """Returns the price table's name for a kind of file system, such as PERSISTENT_2-250."""
    return f"{deployment_type}-{tier}" if tier else deployment_type


def lustre_price(deployment_type: str, tier: int | None, capacity_gib: int, region: str) -> float | None:
    """Returns a file system's hourly cost in dollars, or None if it is unknown."""
    each = price("fsx_lustre", lustre_item(deployment_type, tier), region)
    return round(each.usd * capacity_gib / HOURS_A_MONTH, 6) if each else None
