"""Formats the result of `gpuyard advise`."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence

from gpuyard.cli.output import table
from gpuyard.cli.reports.cost import Row, date_text
from gpuyard.cost.advice import FORMULAS, Choice, Task
from gpuyard.util.durations import HOUR, duration_text
from gpuyard.util.quantities import quantity_text
from gpuyard.util.wording import dollars


def advice_text(task: Task, choices: Sequence[Choice]) -> str:
    """Formats the choices as a table, followed by the formulas behind the estimate."""
    rows: list[Row] = [("TYPE", "GPU", "NODES", "FITS FROM", "TIME", "COST", "AS OF", "GiB A GPU", "PARALLELISM", "")]
    for each in choices:
        notes = [] if each.meets_deadline else ["too late"]
        if each.purchase != "on-demand":
            notes.append("on a Capacity Block")
        rows.append(
            (
                each.instance_type,
                each.gpu,
                str(each.nodes),
                str(each.fewest_nodes),
                duration_text(each.hours * HOUR),
                dollars(each.usd, digits=0 if (each.usd or 0) >= 100 else 2),
                date_text(each.as_of),
                f"{each.memory_gib_per_gpu:.0f}",
                each.parallelism,
                ", ".join(notes),
            )
        )
    what = f"{quantity_text(task.parameters)} parameters on {quantity_text(task.tokens)} tokens ({task.method})"
    what += f" at {task.mfu:.0%} of peak" if task.mfu else ""
    title = (
        f"{what} in {task.region}, with the fewest nodes that finish within {duration_text(task.deadline_hours * HOUR)}"
    )
    formulas = "\n".join(
        textwrap.fill(formula, 110, initial_indent="  ", subsequent_indent="    ") for formula in FORMULAS
    )
    caveat = "An estimate for a dense transformer. Published runs have taken from 0.9 to 2.6 times as long."
    return f"{title}\n\n{table(rows)}\n\n{caveat}\n{formulas}"
