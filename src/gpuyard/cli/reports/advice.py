"""Formats the result of `gpuyard advise`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from gpuyard.cli.output import table, wrap
from gpuyard.cli.reports.cost import date_text
from gpuyard.cost.advice import FORMULAS, Choice, Task
from gpuyard.util.durations import HOUR, duration_text
from gpuyard.util.quantities import quantity_text
from gpuyard.util.wording import dollars, listing


def advice_text(task: Task, choices: Sequence[Choice]) -> str:
    """Formats the choices as two tables, followed by notes and the formulas behind the estimate."""
    what = f"{quantity_text(task.parameters)} parameters on {quantity_text(task.tokens)} tokens ({task.method})"
    what += f" at {task.mfu:.0%} of peak" if task.mfu else ""
    title = (
        f"{what} in {task.region}, with the fewest nodes that finish within {duration_text(task.deadline_hours * HOUR)}"
    )
    costs = table(map(_cost_row, choices), header=("TYPE", "GPU", "NODES", "TIME", "COST", "NOTE"), right=(2, 3, 4))
    layouts = table(
        map(_layout_row, choices),
        header=("TYPE", "FITS FROM", "GIB A GPU", "PARALLELISM", "PRICE AS OF"),
        right=(1, 2),
    )
    caveat = "An estimate for a dense transformer. Published runs have taken from 0.9 to 2.6 times as long."
    formulas = table((formula.split(": ", 1) for formula in FORMULAS), indent="  ")
    return "\n\n".join([wrap(title), costs, *map(wrap, _notes(choices)), layouts, f"{wrap(caveat)}\n{formulas}"])


def _cost_row(choice: Choice) -> tuple[object, ...]:
    notes = [] if choice.meets_deadline else ["too late"]
    if choice.purchase != "on-demand":
        notes.append("block price")
    elif choice.scarce:
        notes.append("scarce")
    cost = dollars(choice.usd, digits=0 if (choice.usd or 0) >= 100 else 2)
    return choice.instance_type, choice.gpu, choice.nodes, duration_text(choice.hours * HOUR), cost, ", ".join(notes)


def _layout_row(choice: Choice) -> tuple[object, ...]:
    memory = f"{choice.memory_gib_per_gpu:.0f}"
    return choice.instance_type, choice.fewest_nodes, memory, choice.parallelism, date_text(choice.as_of)


def _notes(choices: Sequence[Choice]) -> Iterator[str]:
    if scarce := [each.instance_type.partition(".")[0] for each in choices if each.scarce]:
        note = (
            f"{listing(scarce, 'and')} {'are' if len(scarce) > 1 else 'is'} rarely to be had on demand, least of all "
            "several nodes at once. Plan on a Capacity Block or a reservation."
        )
        has_blocks = any(each.purchase != "on-demand" for each in choices)
        yield note + (" A block price is shown where no on-demand price is known." if has_blocks else "")
