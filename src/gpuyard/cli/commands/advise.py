"""The `advise` command."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Annotated, Literal

import typer

from gpuyard.cli.arguments import AsJson, announce_new_profile, checked_hours, checked_quantity, checked_region
from gpuyard.cli.output import print_json, say, show
from gpuyard.cli.reports.advice import advice_text
from gpuyard.cli.reports.starter import starter_text
from gpuyard.cost import advice
from gpuyard.cost.advice import FORMULAS, Task
from gpuyard.hardware.catalog import catalog
from gpuyard.hardware.purchase import MAX_NODES
from gpuyard.operations.init import lustre_gib_for, unique_name, write_starter
from gpuyard.profile.starter import Starter
from gpuyard.util.errors import InputError, OperationError
from gpuyard.util.quantities import quantity_text


def advise(
    params: Annotated[str, typer.Option(help="The model's parameters, like 70B or 7e9.")],
    tokens: Annotated[
        str | None, typer.Option(help="Training tokens, like 1T. By default 20 per parameter, or 1B with LoRA.")
    ] = None,
    method: Annotated[
        Literal["full", "lora"], typer.Option(case_sensitive=False, help="Train all weights, or LoRA.")
    ] = "full",
    deadline: Annotated[str, typer.Option(help="How long the training may take, like 30d.")] = "30d",
    mfu: Annotated[
        str | None, typer.Option(metavar="PERCENT", help="The share of the GPUs' peak FLOPS that you reach.")
    ] = None,
    region: Annotated[str, typer.Option(help="The region whose instance types and prices to use.")] = "us-east-1",
    write: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a profile for the cheapest choice.")] = None,
    name: Annotated[
        str | None, typer.Option(help="With --write, the cluster's name. By default one with a random ending.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Find the nodes that a model fits on, with the time, the cost and a parallelism, cheapest first."""
    if name is not None and write is None:
        raise InputError("--name has no effect without --write. Add --write FILE, or leave it out.")
    parameters = checked_quantity("--params", params, 1e6, 1e15, "70B")
    usual = advice.TOKENS_PER_PARAMETER * parameters if method == "full" else advice.LORA_TOKENS
    task = Task(
        parameters=parameters,
        tokens=usual if tokens is None else checked_quantity("--tokens", tokens, 1e4, 1e15, "1.5T"),
        method=method,
        deadline_hours=checked_hours("--deadline", deadline, bare_number=False),
        region=checked_region(region),
        mfu=None if mfu is None else checked_quantity("--mfu", mfu, 1, 100, "40") / 100,
    )
    if not any(region in hardware.zones for hardware in catalog().types.values()):
        raise InputError(f"--region: gpuyard's snapshot has no GPU type in {region}. Try another, like us-east-1.")
    if not (choices := advice.advise(task)):
        fix = (
            "Try --method lora, or a region with larger GPUs."
            if method == "full"
            else "It is too large for any cluster here."
        )
        raise OperationError(
            f"{quantity_text(parameters)} parameters fit on no {MAX_NODES:,} nodes of any type in {region}. {fix}"
        )
    if as_json:
        print_json(
            {
                "task": dataclasses.asdict(task),
                "choices": [dataclasses.asdict(each) for each in choices],
                "formulas": FORMULAS,
            }
        )
    else:
        show(advice_text(task, choices))
    if not choices[0].meets_deadline:
        raise OperationError(
            f"No cluster of up to {MAX_NODES:,} nodes finishes in time. Give a later --deadline, or fewer --tokens."
        )
    if write:
        # A Capacity Block must be bought before a profile can name it.
        best = next((each for each in choices if each.meets_deadline and each.purchase == "on-demand"), choices[0])
        lustre_gib = lustre_gib_for(advice.checkpoint_gib(task))
        name = unique_name() if name is None else name
        starter = Starter(name, region, best.instance_type, best.nodes, lustre_gib=lustre_gib)
        say(f"\n{starter_text(write_starter(write, starter, best.hours))}")
        announce_new_profile(write)
