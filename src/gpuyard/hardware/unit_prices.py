"""What one node, one SageMaker instance or one Lustre file system costs an hour, from the price table."""

from __future__ import annotations

from dataclasses import replace

from gpuyard.hardware.prices import Lookup, Price, price
from gpuyard.hardware.sagemaker import TYPE_PREFIX

HOURS_A_MONTH = 730
# In place of a date.
OWN_PRICE = "your profile"
_PRICE_KINDS = {
    "on-demand": "on_demand",
    "reservation": "on_demand",
    "spot": "spot_median",
    "capacity-block": "capacity_block",
}


def node_price(
    instance_type: str, region: str, own_usd: float | None, lookup: Lookup, purchase: str, *, in_core: bool
) -> Price | None:
    own = Price(own_usd, OWN_PRICE) if own_usd else None
    # What the user pays for spot says little about the pool's on-demand core.
    if in_core:
        return lookup("ec2", instance_type, region, "on_demand") or own
    return own or lookup("ec2", instance_type, region, _PRICE_KINDS[purchase])


def node_prices_usd(instance_type: str, purchase: str, region: str, own_usd: float | None) -> list[float | None]:
    """As the pool is bought, and in an on-demand core."""
    prices = (node_price(instance_type, region, own_usd, price, purchase, in_core=core) for core in (False, True))
    return [each.usd if each else None for each in prices]


def sagemaker_list_price(instance_type: str, region: str, lookup: Lookup) -> Price | None:
    """For EC2's name of the type. Where its own is unknown, it never costs less than EC2 on demand."""
    if own := lookup("sagemaker", TYPE_PREFIX + instance_type, region, "on_demand"):
        return own
    on_ec2 = lookup("ec2", instance_type, region, "on_demand")
    return on_ec2 and replace(on_ec2, is_lower_bound=True)


def lustre_item(deployment_type: str, tier: int | None) -> str:
    return f"{deployment_type}-{tier}" if tier else deployment_type


def lustre_price(deployment_type: str, tier: int | None, capacity_gib: int, region: str) -> float | None:
    each = price("fsx_lustre", lustre_item(deployment_type, tier), region)
    return round(each.usd * capacity_gib / HOURS_A_MONTH, 6) if each else None
