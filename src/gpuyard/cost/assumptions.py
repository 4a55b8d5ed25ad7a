"""The inputs of an estimate that neither the profile nor a price list gives. `--set NAME=VALUE` changes them."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from gpuyard.util.errors import InputError
from gpuyard.util.quantities import parse_quantity
from gpuyard.util.wording import nearest


def _assumed(
    default: float | None,
    about: str,
    low: float = 0,
    high: float = 1e9,
    *,
    compares: bool = False,
    is_percent: bool = False,
) -> Any:
    """Declares an assumption and its allowed range. `compares` marks one that only `--compare` uses."""
    metadata = {"about": about, "range": (low, high), "compares": compares, "is_percent": is_percent}
    return dataclasses.field(default=default, metadata=metadata)


@dataclass(frozen=True)
class Assumptions:
    """The assumed usage for the bill, followed by the assumed rates for the comparison of purchase options."""

    s3_gb: float = _assumed(0, "GB kept in the bucket, old versions included")
    nat_gb_per_day: float = _assumed(0, "GB through the NAT gateway or the interface endpoints while running")
    internet_gb_per_day: float = _assumed(0, "GB sent to the internet while running")
    other_region_gb_per_day: float = _assumed(0, "GB moved between regions while running")
    log_gb_per_day: float = _assumed(0, "GB of output and logs while running")

    utilisation: float = _assumed(
        70, "percent of the time in which committed or owned nodes work", 1, 100, compares=True, is_percent=True
    )
    interruptions_per_node_day: float = _assumed(0.2, "how often spot takes one node back", 0, 24, compares=True)
    checkpoint_minutes: float = _assumed(2, "for how long a checkpoint holds training up", 0.01, 600, compares=True)
    restart_minutes: float = _assumed(15, "from an interruption until training resumes", 0, 1440, compares=True)
    savings_plan_discount: float | None = _assumed(
        None, "percent off on demand, from your offer", 0, 90, compares=True, is_percent=True
    )
    purchase_usd_per_node: float | None = _assumed(
        None, "an owned node with its network, from your quote", 1, 1e8, compares=True
    )
    depreciation_years: float = _assumed(3, "over which an owned node is written off", 0.5, 20, compares=True)
    kw_per_node: float | None = _assumed(
        None, "an owned node's draw; if not given, 1.8 times its GPUs'", 0.05, 200, compares=True
    )
    usd_per_kwh: float = _assumed(0.15, "power, cooling included", 0, 10, compares=True)
    space_usd_per_kw_month: float = _assumed(150, "rack space", 0, 1e4, compares=True)
    staff_usd_per_year: float = _assumed(100_000, "people who keep the owned cluster running", 0, 1e8, compares=True)

    @classmethod
    def read(cls, settings: Sequence[str], *, comparing: bool) -> Assumptions:
        """Parses the `NAME=VALUE` settings of `--set`. Raises `InputError` for an unknown name or a bad value."""
        fields, values = {each.name: each for each in dataclasses.fields(cls)}, {}
        for setting in settings:
            given, _, text = setting.partition("=")
            name = given.strip().replace("-", "_")
            if name not in fields:
                guess = nearest(name, fields)
                fix = f"Did you mean {guess}?" if guess else "The report lists them under Assumptions."
                raise InputError(f"--set: there is no assumption {given!r}. {fix}")
            if fields[name].metadata["compares"] and not comparing:
                raise InputError(f"--set: {name} has no effect without --compare.")
            (low, high), about = fields[name].metadata["range"], fields[name].metadata["about"]
            value = parse_quantity(text.strip().removeprefix("$").removesuffix("%"))
            # A fraction is ambiguous, because the user may mean 30% by 0.3.
            if fields[name].metadata["is_percent"] and value is not None and 0 < value < 1:
                raise InputError(f"--set {name}: this is in percent. Write {value * 100:g} for {value:.0%}.")
            if value is None or not low <= value <= high:
                raise InputError(f"--set {name}: {text!r} is not a number from {low:g} to {high:,.0f} ({about}).")
            values[name] = value
        return cls(**values)

    def listed(self, *, comparing: bool) -> list[tuple[str, float | None, str]]:
        """Returns the name, value and description of each assumption that the report uses."""
        fields = (each for each in dataclasses.fields(self) if comparing or not each.metadata["compares"])
        return [(each.name, getattr(self, each.name), each.metadata["about"]) for each in fields]
