"""Works out how a cluster's hourly price changes from one profile to another."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

from gpuyard.cost.bill import Bill, State


@dataclass(frozen=True)
class PriceChange:
    """A cluster's price for an hour in one state, before and after a deploy. A new cluster has no price before."""

    state: State
    before_usd: float | None
    before_is_lower_bound: bool
    after_usd: float
    after_is_lower_bound: bool
    # This is None if something changes whose price is not known.
    change_usd: float | None


def price_changes(before: Bill | None, after: Bill) -> list[PriceChange]:
    """Compares two bills, in each state that the cluster can be in afterwards."""
    old = before or Bill([], ())
    changes = []
    for state in after.states:
        # Without pools, a cluster that runs a job on SageMaker is simply running.
        has_only_sagemaker = state not in old.states and not any(item.pool for item in old.items)
        old_state: State = "running" if has_only_sagemaker else state
        old_usd, new_usd = old.hourly_usd(old_state), after.hourly_usd(state)
        is_known = _unpriced(old, old_state) == _unpriced(after, state)
        changes.append(
            PriceChange(
                state=state,
                before_usd=round(old_usd, 4) if before else None,
                before_is_lower_bound=old.is_lower_bound(old_state),
                after_usd=round(new_usd, 4),
                after_is_lower_bound=after.is_lower_bound(state),
                change_usd=round(new_usd - old_usd, 4) if is_known else None,
            )
        )
    return changes


def _unpriced(bill: Bill, state: State) -> Counter[tuple[str, float]]:
    """Returns the items whose price is not known in full. They cancel out if both bills have the same ones."""
    return Counter((item.what, item.quantity) for item in bill.items if state in item.states and item.is_lower_bound)
