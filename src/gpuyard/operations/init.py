"""`gpuyard init` and `gpuyard advise --write`: write a profile that is safe to deploy."""

from __future__ import annotations

import math
import secrets
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from gpuyard.cost.bill import Bill, bill_of
from gpuyard.hardware.catalog import catalog
from gpuyard.hardware.lustre import SMALLEST_GIB, STEP_GIB
from gpuyard.hardware.prices import price
from gpuyard.hardware.regions import BUDGET_REGIONS
from gpuyard.profile import ProfileError
from gpuyard.profile.loader import Loaded, load_with_warnings
from gpuyard.profile.starter import Starter, starter_profile
from gpuyard.util.errors import InputError

NAME_STEM = "training"
LONGEST_MONTH_HOURS = 31 * 24
_USUAL_CAP_HOURS, _FEWEST_CAP_HOURS = 7 * 24, 2 * 24
# Published runs have taken well over their estimates, and a cap that stops a run just short of its end is no help.
_CAP_MARGIN = 2
# Lustre keeps states to fall back to only while it has room for three more saves, beside the two that a script keeps.
_CHECKPOINTS_ON_LUSTRE = 5


@dataclass(frozen=True)
class Written:
    """A new profile's values, its bill, and for how many hours of a month its cap lets the nodes run."""

    starter: Starter
    bill: Bill
    cap_hours: float


def unique_name() -> str:
    """Returns a name that no other profile has. Deploying a profile changes any cluster that has its name."""
    return f"{NAME_STEM}-{secrets.token_hex(3)}"


def lustre_gib_for(checkpoint_gib: float) -> int:
    """Returns the smallest size that FSx builds, and that has room for a job's checkpoints of this size."""
    needed = checkpoint_gib * _CHECKPOINTS_ON_LUSTRE
    return SMALLEST_GIB if needed <= SMALLEST_GIB else STEP_GIB * math.ceil(needed / STEP_GIB)


def write_starter(file: Path, starter: Starter, run_hours: float | None = None) -> Written:
    """Adds a cap and what the region requires to the values, and writes them to a new file.

    The cap has room for a run of `run_hours`, or else for a week. If the values give no valid profile, the error names
    the options at fault.
    """
    if any(finding.rule == "lustre-in-region" for finding in _load(starter).warnings):
        starter = replace(starter, lustre_type="scratch")
    starter = replace(_with_node_price(starter), has_budget=starter.region in BUDGET_REGIONS)
    bill = bill_of(_load(starter).profile)
    hours = _USUAL_CAP_HOURS if run_hours is None else max(run_hours * _CAP_MARGIN, _FEWEST_CAP_HOURS)
    # What bills while the pool is parked does so all month, and only the rest of the cap is left for the nodes.
    fixed_usd = bill.hourly_usd("parked") * LONGEST_MONTH_HOURS
    nodes_usd = bill.hourly_usd("running") - bill.hourly_usd("parked")
    cap_usd = _rounded_up(fixed_usd + nodes_usd * min(hours, LONGEST_MONTH_HOURS))
    starter = replace(starter, cap_usd=cap_usd)
    _load(starter)
    try:
        with file.open("x", encoding="utf-8") as stream:
            stream.write(starter_profile(starter))
    except OSError as error:
        raise InputError(f"Cannot write {file}: {error.strerror}. Name another file.") from None
    return Written(starter, bill, (cap_usd - fixed_usd) / nodes_usd)


def _with_node_price(starter: Starter) -> Starter:
    """Gives a type that has no price in the region its highest price elsewhere, since no cap is valid without one."""
    if price("ec2", starter.instance_type, starter.region):
        return starter
    for kind, words in (("on_demand", "its price in"), ("capacity_block", "a Capacity Block's price in")):
        known = {region: price("ec2", starter.instance_type, region, kind) for region in catalog().regions}
        if prices := [(each.usd, region) for region, each in known.items() if each]:
            usd, region = max(prices)
            return replace(starter, node_usd=round(usd, 2), node_usd_source=f"{words} {region}")
    raise InputError(f"--instance-type: no price is known for {starter.instance_type}, so no cap can be set.")


def _rounded_up(usd: float) -> int:
    """Rounds up to two significant digits."""
    step = int(10 ** max(math.floor(math.log10(usd)) - 1, 0))
    return step * math.ceil(usd / step)


def _load(starter: Starter) -> Loaded:
    with tempfile.TemporaryDirectory() as folder:
        draft = Path(folder, "draft.yaml")
        draft.write_text(starter_profile(starter), encoding="utf-8")
        try:
            return load_with_warnings(draft)
        except ProfileError as error:
            # The zone is derived from the type and the region, so a missing zone is not reported if those are wrong.
            others = [each for each in error.findings if each.rule != "one-network"]
            lines = (f"--{str(f.path[-1]).replace('_', '-')}: {f.problem}. {f.fix}" for f in others or error.findings)
            raise InputError("\n".join(lines)) from None
