"""The purchase options for nodes, and the settings that each requires or forbids."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Literal

from gpuyard.hardware.validation import ValidationProblem

Purchase = Literal["on-demand", "spot", "reservation", "capacity-block"]
PREPAID = ("reservation", "capacity-block")
# Every pool's Auto Scaling group has this as its MaxSize.
MAX_NODES = 1000
BLOCK_MOST_NODES, BLOCK_MOST_DAYS = 64, 182
_BLOCK_DAYS_BY_DAY = 14


def block_days(hours: float) -> int:
    """Returns the days of the shortest Capacity Block for a run. Blocks come in days up to 14, and then in weeks."""
    days = math.ceil(hours / 24)
    return days if days <= _BLOCK_DAYS_BY_DAY else 7 * math.ceil(days / 7)


def purchase_problems(
    purchase: Purchase, reservation_id: str | None, placement_group: object, on_demand_nodes: float
) -> Iterator[ValidationProblem]:
    """Yields each of a pool's settings that contradicts its purchase option."""
    if purchase in PREPAID and not reservation_id:
        yield ValidationProblem(
            "reservation_id", f"purchase: {purchase} needs the reservation's id", "Add reservation_id."
        )
    if purchase not in PREPAID and reservation_id:
        problem = f"{purchase} nodes cannot be launched into the reservation {reservation_id}"
        yield ValidationProblem(
            "reservation_id", problem, "Remove it, or set purchase to reservation or capacity-block."
        )
    if purchase == "capacity-block" and placement_group:
        problem = "EC2 allows no placement group with a Capacity Block, whose nodes are close together already"
        yield ValidationProblem("placement_group", problem, "Remove it.")
    if purchase != "spot" and on_demand_nodes:
        problem = f"an on-demand core has no effect with purchase: {purchase}"
        yield ValidationProblem("on_demand_nodes", problem, "Remove it, or set purchase to spot.")
