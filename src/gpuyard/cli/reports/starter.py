"""Says what `gpuyard init` and `gpuyard advise --write` have put into a new profile, and why."""

from __future__ import annotations

from collections.abc import Iterator

from gpuyard.cli.output import PIPE_WIDTH, table
from gpuyard.hardware.catalog import catalog
from gpuyard.operations.init import LONGEST_MONTH_HOURS, Written
from gpuyard.util.wording import count, dollars


def starter_text(written: Written) -> str:
    return table(_rows(written), width=PIPE_WIDTH)


def _rows(written: Written) -> Iterator[tuple[str, str]]:
    starter, bill = written.starter, written.bill
    yield "Name", f"{starter.name}, in {starter.region}"
    hourly = dollars(bill.hourly_usd("running"), bill.is_lower_bound("running"))
    yield "Nodes", f"{starter.nodes:,} x {starter.instance_type} on demand, {hourly} an hour from the first job on."
    if starter.node_usd:
        yield "Price", f"None is known here, so this uses {starter.node_usd_source}. Put yours in usd_per_node_hour."
    if catalog().types[starter.instance_type].is_scarce:
        advice = "Plan on a Capacity Block or a reservation; the profile says how."
        yield "Capacity", f"{starter.instance_type} is rarely to be had on demand. {advice}"
    if starter.has_lustre:
        kept = "It bills from the deploy on, and is released after 3 parked days."
        yield "Lustre", f"{starter.lustre_gib:,} GiB, which the nodes share. {kept}"
    if written.cap_hours >= LONGEST_MONTH_HOURS:
        effect = "enough to run all month"
    else:
        effect = f"which parks the pool after about {count(int(written.cap_hours / 24), 'day')} of running"
    yield "Cap", f"{dollars(starter.cap_usd, digits=0)} a month, {effect}. Set monthly_cap_usd to your budget."
