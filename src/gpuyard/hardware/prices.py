"""The bundled price table. A price that it lacks is unknown, never guessed."""

from __future__ import annotations

import csv
import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Price:
    usd: float
    as_of: str
    # The price of something that is known to cost no more.
    is_lower_bound: bool = False


# By service, item, region and kind.
Lookup = Callable[[str, str, str, str], Price | None]


@functools.cache
def _table() -> dict[tuple[str, str, str, str], Price]:
    with Path(__file__).with_name("prices.csv").open(encoding="utf-8", newline="") as file:
        return {
            (row["service"], row["item"], row["region"], row["kind"]): Price(float(row["usd"]), row["as_of"])
            for row in csv.DictReader(file)
        }


def price(service: str, item: str, region: str, kind: str = "on_demand") -> Price | None:
    return _table().get((service, item, region, kind))
